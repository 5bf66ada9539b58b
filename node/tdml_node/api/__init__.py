"""The operator's read-only REST API and dashboard, over an index of the chain's events.

To fuzz it: `pipx run schemathesis run URL/openapi.json --exclude-path /v1/stream`.
"""

from tdml_node.api.server import serve

__all__ = ["serve"]
