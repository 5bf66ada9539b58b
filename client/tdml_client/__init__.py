"""The TDML SDK."""
