"""Map jobs."""
