"""A durable single-node Ethereum chain for one machine: py-evm on SQLite, behind JSON-RPC."""

from tdml_node.devchain.server import serve

__all__ = ["serve"]
