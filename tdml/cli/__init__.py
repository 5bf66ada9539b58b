"""What the `tdml` and `tdml-node` commands share. Nothing else in the library imports click."""
