"""Differential privacy for the rows of a federated member."""
