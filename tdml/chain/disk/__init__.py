"""Keeping what has been read of the chain, so that the next start goes on from it."""
