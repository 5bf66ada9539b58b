"""Calls between nodes: gRPC over TLS 1.3, to a pinned certificate, from a proven address."""

from tdml.wire.errors import NotYetError, PeerUnreachableError, RefusedError
from tdml.wire.frames import Method
from tdml.wire.listener import Listener
from tdml.wire.peer import Peer

__all__ = ["Listener", "Method", "NotYetError", "Peer", "PeerUnreachableError", "RefusedError"]
