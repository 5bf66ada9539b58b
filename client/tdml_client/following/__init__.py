"""What a `Run` does for a submitted job: waiting, reporting, scoring and collecting."""
