"""Tries every `torch.nn` module and many `transformers` architectures against eager PyTorch."""
