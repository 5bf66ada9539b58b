"""Moving blobs between vaults that share a key. They travel sealed, as they are stored."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Annotated

from msgspec import Meta

from tdml.crypto.encryption import DecryptionError, encrypted_size
from tdml.digests import Bytes, Digest
from tdml.errors import FormatError
from tdml.records import Record
from tdml.rpc import Listener, Method, Peer, PeerUnreachableError
from tdml.rpc.limits import MAX_BLOB_BYTES, MAX_BLOBS_PER_CALL
from tdml.storage.vault import Vault
from tdml.streams import PieceReader
from tdml.wallet import Address

_RETRY_SECONDS = 0.1

_Size = Annotated[int, Meta(ge=0, le=MAX_BLOB_BYTES)]
_Scope = Annotated[str, Meta(max_length=1000)]
_Digests = Annotated[tuple[Digest, ...], Meta(max_length=MAX_BLOBS_PER_CALL)]


class Wanted(Record, frozen=True):
    scope: _Scope
    digests: _Digests
    offset: _Size = 0
    """How many sealed bytes of the first blob the caller already has."""


class Sizes(Record, frozen=True):
    sizes: Annotated[tuple[_Size, ...], Meta(max_length=MAX_BLOBS_PER_CALL)]


class Offer(Record, frozen=True):
    scope: _Scope
    sizes: Annotated[dict[Digest, _Size], Meta(max_length=MAX_BLOBS_PER_CALL)]
    """Sizes of the plaintext. In a payload, the blobs lie in the order of their digests."""


class Lacking(Record, frozen=True):
    digests: _Digests = ()


GET = Method("blobs.get", Wanted, Sizes)
OFFER = Method("blobs.offer", Offer, Lacking)
PUT = Method("blobs.put", Offer, Lacking)


def serve_blobs(
    listener: Listener,
    readable: Callable[[Address, str, Sequence[Digest]], Vault],
    writable: Callable[[Address, str, Mapping[Digest, int]], Vault],
) -> None:
    """Each rule is given the caller and the scope, and returns the vault or raises to refuse.

    A rule is asked several times in one transfer, each time about the blobs still to move.
    """

    def get(caller: Address, wanted: Wanted, _: object) -> tuple[Sizes, Iterable[Bytes]]:
        vault = readable(caller, wanted.scope, wanted.digests)
        sizes = Sizes(tuple(map(vault.size, wanted.digests)))
        return sizes, _sealed(vault, wanted.digests, wanted.offset)

    def consider(caller: Address, offer: Offer) -> Lacking:
        vault = writable(caller, offer.scope, offer.sizes)
        return Lacking(tuple(digest for digest in offer.sizes if digest not in vault))

    def put(caller: Address, offer: Offer, payload: Iterator[bytes]) -> tuple[Lacking, list[Bytes]]:
        vault = writable(caller, offer.scope, offer.sizes)
        reader = PieceReader(payload)
        for digest, size in sorted(offer.sizes.items()):
            vault.ingest(digest, reader.take(encrypted_size(size)), size)
        reader.finish()
        return Lacking(), []

    listener.serve_stream(GET, get)
    listener.serve(OFFER, consider)
    listener.serve_stream(PUT, put)


def download(
    peer: Peer,
    scope: str,
    digests: Iterable[Digest],
    vault: Vault,
    *,
    limit_bytes: int,
    timeout: float = 60,
    patience_seconds: float = 3,
) -> None:
    """Fetch the blobs that `vault` lacks, each of at most `limit_bytes`.

    After a cut, or a silence of `timeout`, this goes on from the byte where it stopped. It gives
    up once it has got no further for `patience_seconds`. Whole blobs are kept either way.
    """
    for batch in _batches(digest for digest in digests if digest not in vault):
        source = _Source(
            peer, scope, batch, limit_bytes, timeout, _Patience(peer, patience_seconds)
        )
        for digest in batch:
            try:
                vault.ingest(digest, source.read(digest), limit_bytes)
            except DecryptionError:
                if not source.spliced:
                    raise
                # The peer may have sealed the blob afresh between the two halves.
                source.hang_up()
                vault.ingest(digest, source.read(digest), limit_bytes)


def upload(
    peer: Peer,
    scope: str,
    digests: Iterable[Digest],
    vault: Vault,
    *,
    timeout: float = 60,
    patience_seconds: float = 3,
) -> None:
    """Send the blobs that the peer lacks, and return once it has stored them all.

    After a cut, or a silence of `timeout`, this goes on from the start of the unfinished blob. It
    gives up once no blob has got through for `patience_seconds`.
    """
    for batch in _batches(digests):
        sizes = {digest: vault.size(digest) for digest in batch}
        patience = _Patience(peer, patience_seconds)
        while sizes:
            try:
                lacking = set(peer.call(OFFER, Offer(scope, sizes), timeout=timeout).digests)
                if not lacking.issuperset(sizes):
                    patience.note_progress()
                sizes = {digest: size for digest, size in sizes.items() if digest in lacking}
                if sizes:
                    payload = _sealed(vault, sorted(sizes))
                    peer.stream(PUT, Offer(scope, sizes), payload, timeout=timeout)
                break
            except PeerUnreachableError as error:
                patience.wait_or_raise(error)


class _Patience:
    """Decides whether a transfer that was cut is worth another try."""

    def __init__(self, peer: Peer, seconds: float) -> None:
        self._peer = peer
        self._seconds = seconds
        self._deadline: float | None = None

    def note_progress(self) -> None:
        self._deadline = None

    def wait_or_raise(self, error: PeerUnreachableError) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds
        if self._peer.closed or time.monotonic() >= self._deadline:
            raise error
        time.sleep(_RETRY_SECONDS)


class _Source:
    """A peer's sealed blobs, read in order, over as many calls as it takes."""

    def __init__(
        self,
        peer: Peer,
        scope: str,
        digests: tuple[Digest, ...],
        limit_bytes: int,
        timeout: float,
        patience: _Patience,
    ) -> None:
        self.spliced = False
        self._peer = peer
        self._scope = scope
        self._digests = digests
        self._limit_bytes = limit_bytes
        self._timeout = timeout
        self._patience = patience
        self._sizes: dict[Digest, int] = {}
        self._reader: PieceReader | None = None

    def read(self, digest: Digest) -> Iterator[Bytes]:
        self.spliced = False
        offset = 0
        while True:
            try:
                self._reader = self._reader or self._ask(digest, offset)
                for piece in self._reader.take(encrypted_size(self._sizes[digest]) - offset):
                    offset += len(piece)
                    self._patience.note_progress()
                    yield piece
                return
            except PeerUnreachableError as error:
                self.hang_up()
                self.spliced = offset > 0
                self._patience.wait_or_raise(error)

    def hang_up(self) -> None:
        self._reader = None

    def _ask(self, first: Digest, offset: int) -> PieceReader:
        digests = self._digests[self._digests.index(first) :]
        wanted = Wanted(self._scope, digests, offset)
        reply, payload = self._peer.stream(GET, wanted, timeout=self._timeout)
        if len(reply.sizes) != len(digests):
            raise FormatError(f"Asked for {len(digests)} blobs, a peer sent {len(reply.sizes)}.")
        self._sizes = dict(zip(digests, reply.sizes, strict=True))
        for digest, size in self._sizes.items():
            if size > self._limit_bytes:
                raise FormatError(
                    f"The blob {digest} has {size:,} bytes, over its limit of "
                    f"{self._limit_bytes:,}."
                )
        return PieceReader(payload)


def _sealed(vault: Vault, digests: Sequence[Digest], offset: int = 0) -> Iterator[bytes]:
    return chain.from_iterable(
        vault.ciphertext(digest, 0 if place else offset) for place, digest in enumerate(digests)
    )


def _batches(digests: Iterable[Digest]) -> Iterator[tuple[Digest, ...]]:
    distinct = tuple(dict.fromkeys(digests))
    for start in range(0, len(distinct), MAX_BLOBS_PER_CALL):
        yield distinct[start : start + MAX_BLOBS_PER_CALL]
