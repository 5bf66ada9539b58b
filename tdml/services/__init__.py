"""TDML's own calls between nodes, and a job's blobs as its validator serves them."""
