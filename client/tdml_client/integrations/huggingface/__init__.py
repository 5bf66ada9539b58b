"""`Job.from_trainer`."""
