"""The operator's read-only REST API and dashboard, over an index of the chain's events."""

from tdml_node.api.server import serve

__all__ = ["serve"]
