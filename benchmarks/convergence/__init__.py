"""How well a job trains, against the plain loop that it replaces."""
