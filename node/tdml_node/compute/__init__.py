"""Computing in a seat: all that a trainer does, and a server in gradient mode."""
