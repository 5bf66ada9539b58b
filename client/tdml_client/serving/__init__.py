"""The owner's side of a service: its gateway, and its links to the replicas."""
