"""Kernels that numba compiles, if it is installed. Each does in one pass what takes several."""
