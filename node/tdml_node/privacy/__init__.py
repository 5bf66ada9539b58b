"""A federated member's privacy budget: what its rows have spent, and what it may still do."""

DEFAULT_DELTA = 1e-5
