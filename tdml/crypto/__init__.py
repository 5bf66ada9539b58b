"""Keystores, the keys that a node derives from its wallet, and encryption."""
