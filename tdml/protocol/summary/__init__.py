"""A job for people to read, from the chain alone. The dashboard and `tdml status` both show it."""
