"""Faster forms of the kernels, which give the same bits as the definition."""
