"""Working in a seat of a service: answering batches, and committing to windows."""
