"""Gradient mode: trainers push gradients and pull weights, and servers own the optimizer."""
