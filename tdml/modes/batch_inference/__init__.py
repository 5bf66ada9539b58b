"""Map jobs: every row goes through the model once, forwards only."""
