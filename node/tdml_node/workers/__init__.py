"""The child processes that do a node's arithmetic."""
