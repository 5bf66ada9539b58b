"""Dialling a node by its address, with the endpoint and certificate that it registered."""

import threading
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from tdml.protocol.metadata import Listing, listing_of
from tdml.protocol.state import NodeState
from tdml.rpc import Peer, PeerUnreachableError
from tdml.rpc.blob_routes import BlobRoute, BlobSink, route_to
from tdml.rpc.bucket_http import BucketPolicy
from tdml.wallet import Address, Wallet

_Use = Literal["calls", "bulk"]


class _Channel(NamedTuple):
    listed: bytes
    peer: Peer
    route: BlobRoute


class Directory:
    """Keeps its channels to each node, and dials again when a node changes its listing."""

    def __init__(
        self,
        wallet: Wallet,
        nodes: Callable[[], Mapping[Address, NodeState]],
        scope: str = "",
        buckets: BucketPolicy | None = None,
    ) -> None:
        self._wallet, self._nodes, self._scope = wallet, nodes, scope
        self._buckets = buckets or BucketPolicy()
        self._channels: dict[tuple[Address, _Use], _Channel] = {}
        self._lock = threading.Lock()

    def listing(self, address: Address) -> Listing:
        node = self._nodes().get(address)
        if not (listing := listing_of(node) if node else None):
            raise PeerUnreachableError(f"{address} has no readable listing in the registry.")
        return listing

    def peer(self, address: Address) -> Peer:
        return self._channel(address, "calls").peer

    def blobs(self, address: Address) -> BlobRoute:
        return self._channel(address, "calls").route

    def bulk_sink(self, address: Address) -> BlobSink:
        """Over a second connection, or every call would queue behind a long upload's buffers."""
        return self._channel(address, "bulk").route

    def close(self) -> None:
        with self._lock:
            for channel in self._channels.values():
                channel.peer.close()
            self._channels.clear()

    def _channel(self, address: Address, use: _Use) -> _Channel:
        node = self._nodes().get(address)
        with self._lock:
            channel = self._channels.get((address, use))
            if channel is None or node is None or channel.listed != node.listing:
                listing = self.listing(address)
                if channel:
                    channel.peer.close()
                peer = Peer(self._wallet, listing.endpoint, listing.certificate, self._scope)
                listed, route = self._nodes()[address].listing, route_to(peer, self._buckets)
                channel = self._channels[address, use] = _Channel(listed, peer, route)
            return channel
