"""Serving: replicas answer an owner's batches, window after window."""
