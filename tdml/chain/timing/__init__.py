"""The chain's time, its block time, and when it is polled."""
