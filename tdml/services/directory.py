"""Dialling a node by its address, with the endpoint and certificate that it registered."""

import threading
from collections.abc import Callable, Mapping

from tdml.protocol.metadata import Listing, listing_of
from tdml.protocol.state import NodeState
from tdml.rpc import Peer, PeerUnreachableError
from tdml.rpc.blob_routes import BlobRoute, route_to
from tdml.rpc.bucket_http import BucketPolicy
from tdml.wallet import Address, Wallet


class Directory:
    """Keeps one channel to each node, and dials again when a node changes its listing."""

    def __init__(
        self,
        wallet: Wallet,
        nodes: Callable[[], Mapping[Address, NodeState]],
        scope: str = "",
        buckets: BucketPolicy | None = None,
    ) -> None:
        self._wallet, self._nodes, self._scope = wallet, nodes, scope
        self._buckets = buckets or BucketPolicy()
        self._routes: dict[Address, tuple[Peer, BlobRoute]] = {}
        self._peers: dict[Address, tuple[bytes, Peer]] = {}
        self._lock = threading.Lock()

    def listing(self, address: Address) -> Listing:
        node = self._nodes().get(address)
        if not (listing := listing_of(node) if node else None):
            raise PeerUnreachableError(f"{address} has no readable listing in the registry.")
        return listing

    def peer(self, address: Address) -> Peer:
        node = self._nodes().get(address)
        with self._lock:
            listed, peer = self._peers.get(address, (b"", None))
            if peer is None or node is None or listed != node.listing:
                listing = self.listing(address)
                if peer:
                    peer.close()
                peer = Peer(self._wallet, listing.endpoint, listing.certificate, self._scope)
                self._peers[address] = self._nodes()[address].listing, peer
            return peer

    def blobs(self, address: Address) -> BlobRoute:
        peer = self.peer(address)
        with self._lock:
            if address not in self._routes or self._routes[address][0] is not peer:
                self._routes[address] = peer, route_to(peer, self._buckets)
            return self._routes[address][1]

    def close(self) -> None:
        with self._lock:
            for _, peer in self._peers.values():
                peer.close()
            self._peers.clear()
