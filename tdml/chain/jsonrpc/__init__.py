"""Talking to RPC nodes: their URLs, errors, limits and subscriptions."""
