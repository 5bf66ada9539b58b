"""The trainer: it runs one stage of one pipeline, and only ever dials out."""
