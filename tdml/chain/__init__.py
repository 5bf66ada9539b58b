"""Talking to the chain: connections, transactions, events and typed contract calls."""
