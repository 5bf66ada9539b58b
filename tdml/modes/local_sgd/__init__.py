"""Local SGD: each pipeline trains alone for a round, and the best updates are averaged."""
