"""From a user's PyTorch model to a graph. Only the client runs this."""
