"""The chain's records: terms, commitments, job state and settlement. It needs no PyTorch."""
