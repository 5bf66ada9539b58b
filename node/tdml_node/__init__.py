"""The TDML daemons and the `tdml-node` command."""
