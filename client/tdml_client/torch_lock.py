"""Lets one thread of the client at a time use what PyTorch shares across a process."""

import threading

TORCH_LOCK = threading.RLock()
"""Export patches PyTorch and the model, and a graph's random nodes reseed the one generator."""
