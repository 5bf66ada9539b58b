"""Calls between nodes: gRPC over TLS 1.3, to a pinned certificate, from a proven address."""

from tdml.rpc.client import Peer
from tdml.rpc.errors import NotYetError, PeerUnreachableError, RefusedError
from tdml.rpc.framing import Method
from tdml.rpc.server import Listener

__all__ = ["Listener", "Method", "NotYetError", "Peer", "PeerUnreachableError", "RefusedError"]
