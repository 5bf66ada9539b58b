"""The model as data: a graph of ATen calls, and the checks on one from a stranger."""
