"""Before a round runs: pricing a job, checking it, and hiring for it."""
