"""A daemon's log, metrics and health check."""
