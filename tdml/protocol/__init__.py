"""The rules that the daemons and `tdml verify` share: terms, commitments and job state."""
