"""`Job.from_lightning`."""
