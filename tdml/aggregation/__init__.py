"""Robust aggregation rules, and the detection of divergent updates."""
