"""What every daemon has: a folder, a registration, and duties that follow from the chain."""
