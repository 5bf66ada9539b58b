"""Calls between nodes: gRPC over TLS 1.3, to a pinned certificate, from a proven address."""

from tdml.rpc.client import Peer
from tdml.rpc.duplex import Duplex
from tdml.rpc.errors import (
    NotYetError,
    PeerUnreachableError,
    RefusedError,
    StreamClosedError,
    UnknownMethodError,
)
from tdml.rpc.methods import DuplexMethod, Method
from tdml.rpc.server import Listener

__all__ = [
    "Duplex",
    "DuplexMethod",
    "Listener",
    "Method",
    "NotYetError",
    "Peer",
    "PeerUnreachableError",
    "RefusedError",
    "StreamClosedError",
    "UnknownMethodError",
]
