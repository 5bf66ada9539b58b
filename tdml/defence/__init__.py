"""Scoring, divergence and aggregation rules: tensors in, results out."""
