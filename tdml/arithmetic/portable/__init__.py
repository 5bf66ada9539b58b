"""Arithmetic that gives the same bits on every machine.

- `definition` has the kernels, in pure PyTorch. Each step in them is one IEEE operation, or exact.
- `operators` builds a graph's operators and their gradients from those kernels.
- `backends` has faster forms of some kernels. None changes a bit, so each machine picks its own.
"""
