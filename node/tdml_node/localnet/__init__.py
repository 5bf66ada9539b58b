"""A whole network as processes on one machine."""
