"""After a round runs: scores, audits and verdicts, and their review on appeal."""
