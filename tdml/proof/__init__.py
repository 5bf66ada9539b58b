"""Proof of training: traces, the draw of segments to audit, and exact replay."""
