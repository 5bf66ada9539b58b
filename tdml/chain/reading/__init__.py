"""Reading the contracts' logs, and making sure that none is missing."""
