"""What a graph costs to run, and where to cut it into stages."""
