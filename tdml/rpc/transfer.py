"""Moving blobs between vaults that share a key. They travel encrypted, as they are stored."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, TypeVar

from msgspec import Meta

from tdml.core import Bytes, Digest, FormatError, MissingBlobError, Record
from tdml.core.retry import retry
from tdml.core.streams import PieceReader
from tdml.crypto.encryption import DecryptionError, encrypted_size
from tdml.rpc import Listener, Method, Peer, PeerUnreachableError
from tdml.rpc.errors import NotYetError
from tdml.rpc.limits import MAX_BLOB_BYTES, MAX_BLOBS_PER_CALL
from tdml.storage.vault import Vault
from tdml.wallet import Address

T = TypeVar("T")

ReadRule = Callable[[Address, str, Sequence[Digest]], Vault]
WriteRule = Callable[[Address, str, Mapping[Digest, int]], Vault]

_Size = Annotated[int, Meta(ge=0, le=MAX_BLOB_BYTES)]
_Scope = Annotated[str, Meta(max_length=1000)]
_Digests = Annotated[tuple[Digest, ...], Meta(max_length=MAX_BLOBS_PER_CALL)]
_Announced = Sequence[tuple[Digest, int]]
"""Blobs in the order in which they travel, each with the size that the peer has been told."""


class Wanted(Record, frozen=True):
    scope: _Scope
    digests: _Digests
    offset: _Size = 0
    """How many bytes of the first blob's ciphertext the caller already has."""


class Sizes(Record, frozen=True):
    sizes: Annotated[tuple[_Size, ...], Meta(max_length=MAX_BLOBS_PER_CALL)]


class Offer(Record, frozen=True):
    scope: _Scope
    sizes: Annotated[dict[Digest, _Size], Meta(max_length=MAX_BLOBS_PER_CALL)]
    """Sizes of the plaintext. In a payload, the blobs lie in the order of their digests."""


class Lacking(Record, frozen=True):
    digests: _Digests = ()


GET = Method("blobs.get", Wanted, Sizes, downloads=True)
OFFER = Method("blobs.offer", Offer, Lacking)
PUT = Method("blobs.put", Offer, Lacking, uploads=True)


def serve_blobs(listener: Listener, readable: ReadRule, writable: WriteRule) -> None:
    """Each rule is given the caller and the scope, and returns the vault or raises to refuse.

    A rule is asked several times in one transfer, each time about the blobs still to move.
    """

    def get(caller: Address, wanted: Wanted, _: object) -> tuple[Sizes, Iterable[Bytes]]:
        vault = readable(caller, wanted.scope, wanted.digests)
        sizes = [(digest, vault.size(digest)) for digest in wanted.digests]
        return Sizes(tuple(size for _, size in sizes)), _served(vault, sizes, wanted.offset)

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
    retry_seconds: float = 3,
) -> None:
    """Fetch the blobs that `vault` lacks, each of at most `limit_bytes`.

    After a cut, or a silence of `timeout`, this goes on from the byte where it stopped. It gives
    up once it has got no further for `retry_seconds`. Whole blobs are kept either way.
    """
    for batch in _batches(digest for digest in digests if digest not in vault):
        source = _Source(peer, scope, batch, limit_bytes, timeout, retry_seconds)
        for digest in batch:
            try:
                vault.ingest(digest, source.read(digest), limit_bytes)
            except DecryptionError:
                if not source.spliced:
                    raise
                # The peer may have encrypted the blob afresh between the two halves.
                source.hang_up()
                vault.ingest(digest, source.read(digest), limit_bytes)


def upload(
    peer: Peer,
    scope: str,
    digests: Iterable[Digest],
    vault: Vault,
    *,
    timeout: float = 60,
    retry_seconds: float = 3,
) -> None:
    """Send the blobs that the peer lacks, and return once it has stored them all.

    After a cut, or a silence of `timeout`, this goes on from the start of the unfinished blob. It
    gives up once no blob has got through for `retry_seconds`.
    """

    def advance(sizes: dict[Digest, int]) -> dict[Digest, int]:
        """What is left to send, as soon as that is less than it was."""
        offer = Offer(scope, sizes)
        lacking = set(peer.call(OFFER, offer, timeout=timeout).digests)
        if lacking.issuperset(sizes):
            peer.stream(PUT, offer, _ciphertext(vault, sorted(sizes.items())), timeout=timeout)
            return {}
        return {digest: size for digest, size in sizes.items() if digest in lacking}

    for batch in _batches(digests):
        left = {digest: vault.size(digest) for digest in batch}
        while left:
            left = resume(peer, partial(advance, left), retry_seconds)


def resume(peer: Peer, step: Callable[[], T], seconds: float) -> T:
    return retry(step, on=PeerUnreachableError, stop_if=lambda _: peer.closed, seconds=seconds)


@dataclass
class _Source:
    """A peer's encrypted blobs, read in order, over as many calls as it takes."""

    peer: Peer
    scope: str
    digests: tuple[Digest, ...]
    limit_bytes: int
    timeout: float
    retry_seconds: float
    spliced: bool = False
    _sizes: dict[Digest, int] = field(default_factory=dict)
    _reader: PieceReader | None = None

    def read(self, digest: Digest) -> Iterator[Bytes]:
        self.spliced, offset = False, 0
        pieces: Iterator[Bytes] | None = None

        def advance() -> Bytes:
            nonlocal pieces
            try:
                if pieces is None:
                    self._reader = self._reader or self._ask(digest, offset)
                    pieces = self._reader.take(encrypted_size(self._sizes[digest]) - offset)
                return next(pieces, b"")
            except PeerUnreachableError:
                self._reader, pieces, self.spliced = None, None, offset > 0
                raise

        while piece := resume(self.peer, advance, self.retry_seconds):
            offset += len(piece)
            yield piece

    def hang_up(self) -> None:
        self._reader = None

    def _ask(self, first: Digest, offset: int) -> PieceReader:
        digests = self.digests[self.digests.index(first) :]
        wanted = Wanted(self.scope, digests, offset)
        reply, payload = self.peer.stream(GET, wanted, timeout=self.timeout)
        if len(reply.sizes) != len(digests):
            raise FormatError(f"Asked for {len(digests)} blobs, a peer sent {len(reply.sizes)}.")
        self._sizes = dict(zip(digests, reply.sizes, strict=True))
        for digest, size in self._sizes.items():
            check_size(digest, size, self.limit_bytes)
        return PieceReader(payload)


def check_size(digest: Digest, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise FormatError(
            f"The blob {digest} has {size_bytes:,} bytes, over its limit of {limit_bytes:,}."
        )


def _ciphertext(vault: Vault, sizes: _Announced, offset: int = 0) -> Iterator[bytes]:
    """Each blob is checked before it leaves, so that damage shows on the side that has it."""
    for index, (digest, size) in enumerate(sizes):
        if vault.verify(digest) != size:
            raise NotYetError(f"The blob {digest} was damaged, and has been restored. Try again.")
        yield from vault.ciphertext(digest, 0 if index else offset)


def _served(vault: Vault, sizes: _Announced, offset: int) -> Iterator[bytes]:
    """The next call finds a damaged blob gone, and the rule for reading says what follows."""
    try:
        yield from _ciphertext(vault, sizes, offset)
    except MissingBlobError as error:
        raise NotYetError(f"{error} Try again.") from None


def _batches(digests: Iterable[Digest]) -> Iterator[tuple[Digest, ...]]:
    distinct = tuple(dict.fromkeys(digests))
    for start in range(0, len(distinct), MAX_BLOBS_PER_CALL):
        yield distinct[start : start + MAX_BLOBS_PER_CALL]
