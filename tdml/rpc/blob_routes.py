"""The ways in which blobs reach a peer or come from it: through its port, or by its bucket."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from tdml.core import AbandonedError, Bytes, Digest, FormatError, StorageError, TdmlError
from tdml.core.retry import retry
from tdml.core.streams import PieceReader
from tdml.rpc import Method, Peer, PeerUnreachableError, transfer
from tdml.rpc.bucket_http import BucketConnection, BucketError, BucketPolicy, UnusableBucketError
from tdml.rpc.bucket_service import ADOPT, LOCATE, STAGE, URL_SECONDS, PieceOffer, Urls
from tdml.rpc.errors import PASSING_ERRORS
from tdml.rpc.methods import Q, R
from tdml.rpc.transfer import Offer, Wanted
from tdml.storage.staging import piece_sizes
from tdml.storage.vault import Vault

T = TypeVar("T")

PAUSE_SECONDS = 300.0
"""After the port has done what the bucket could not, the bucket is left alone for this long."""
LEAST_STAGED_BYTES = 32 * 1024
"""A smaller upload costs the peer less on its port than in requests to its bucket."""

_CONNECTIONS, _BLOBS_PER_CALL, _TRIES = 8, 64, 3
_SILENCE_SECONDS = 20.0
_ADOPTED_BYTES_PER_SECOND = 2**20

_log = logging.getLogger(__name__)


class BlobSource(Protocol):
    def download(
        self, scope: str, digests: Iterable[Digest], vault: Vault, limit_bytes: int, timeout: float
    ) -> None:
        """Fetch the blobs that `vault` lacks, and check each. `timeout` is the longest silence."""


class BlobSink(Protocol):
    def upload(
        self, scope: str, digests: Iterable[Digest], vault: Vault, retry_seconds: float = 3
    ) -> None:
        """Return once the peer has checked and stored them all."""


class BlobRoute(BlobSource, BlobSink, Protocol):
    pass


def route_to(peer: Peer, policy: BucketPolicy) -> BlobRoute:
    return BucketRoute(peer, policy) if policy.enabled else PortRoute(peer)


@dataclass(frozen=True)
class PortRoute:
    peer: Peer

    def download(
        self, scope: str, digests: Iterable[Digest], vault: Vault, limit_bytes: int, timeout: float
    ) -> None:
        transfer.download(
            self.peer, scope, digests, vault, limit_bytes=limit_bytes, timeout=timeout
        )

    def upload(
        self, scope: str, digests: Iterable[Digest], vault: Vault, retry_seconds: float = 3
    ) -> None:
        transfer.upload(self.peer, scope, digests, vault, retry_seconds=retry_seconds)


class BucketRoute:
    """What presigned URLs do not move goes through the port, whose errors are the ones raised.

    That covers a peer with no bucket, one of the first release, and a blob that is damaged there.
    """

    def __init__(self, peer: Peer, policy: BucketPolicy) -> None:
        self._peer, self._policy, self._port = peer, policy, PortRoute(peer)
        self._paused_until, self._has_worked = 0.0, False

    def download(
        self, scope: str, digests: Iterable[Digest], vault: Vault, limit_bytes: int, timeout: float
    ) -> None:
        lacking = [digest for digest in dict.fromkeys(digests) if digest not in vault]
        by_port = partial(self._port.download, scope, lacking, vault, limit_bytes, timeout)
        session = _Session(self._peer, self._policy, scope, vault, timeout)
        self._move(session, partial(session.download, limit_bytes), lacking, by_port)

    def upload(
        self, scope: str, digests: Iterable[Digest], vault: Vault, retry_seconds: float = 3
    ) -> None:
        every = list(dict.fromkeys(digests))
        large = [] if self._paused else [d for d in every if vault.size(d) >= LEAST_STAGED_BYTES]
        self._port.upload(scope, sorted(set(every) - set(large)), vault, retry_seconds)
        by_port = partial(self._port.upload, scope, large, vault, retry_seconds)
        session = _Session(self._peer, self._policy, scope, vault, retry_seconds=retry_seconds)
        self._move(session, session.upload, large, by_port)

    @property
    def _paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _move(
        self, session: "_Session", move: "_Move", digests: list[Digest], by_port: Callable[[], None]
    ) -> None:
        if self._paused or not digests:
            return by_port()
        try:
            if not self._has_worked:  # one question, and not eight, shows that there is no bucket
                session.run(move, digests[:1])
                digests, self._has_worked = digests[1:], True
            return session.run(move, digests)
        except (*PASSING_ERRORS, AbandonedError):
            raise
        except TdmlError as error:
            failure = error
        by_port()
        self._paused_until, self._has_worked = time.monotonic() + PAUSE_SECONDS, False
        if isinstance(failure, BucketError | FormatError | StorageError):
            _log.info("Blobs go through %s for a while. %s", self._peer.endpoint, failure)
        return None


_Move = Callable[[BucketConnection, Sequence[Digest]], None]


class _Session:
    """One transfer by a peer's bucket, over several connections."""

    def __init__(
        self,
        peer: Peer,
        policy: BucketPolicy,
        scope: str,
        vault: Vault,
        timeout: float = 60,
        retry_seconds: float = 3,
    ) -> None:
        self._peer, self._policy, self._scope, self._vault = peer, policy, scope, vault
        self._timeout, self._retry_seconds = timeout, retry_seconds
        self._failures: list[BaseException] = []

    def run(self, move: _Move, digests: Sequence[Digest]) -> None:
        size = max(1, min(_BLOBS_PER_CALL, len(digests) // _CONNECTIONS))
        left = [digests[first : first + size] for first in range(0, len(digests), size)]
        taking = threading.Lock()

        def take() -> Sequence[Digest]:
            with taking:
                return left.pop() if left and not self._failures else ()

        def work() -> None:
            silence_seconds = min(self._timeout, _SILENCE_SECONDS)
            try:
                with closing(BucketConnection(self._policy, silence_seconds)) as connection:
                    while batch := take():
                        move(connection, batch)
            except BaseException as error:
                self._failures.append(error)

        with ThreadPoolExecutor(_CONNECTIONS, "bucket") as threads:
            for _ in range(min(_CONNECTIONS, len(left)) - 1):
                threads.submit(work)
            work()
        if self._failures:
            raise self._failures[0]

    def download(
        self, limit_bytes: int, connection: BucketConnection, batch: Sequence[Digest]
    ) -> None:
        urls = _FreshUrls(batch, lambda left: self._call(LOCATE, Wanted(self._scope, tuple(left))))
        for digest in batch:
            with closing(self._read(connection, urls, digest)) as pieces:
                self._vault.ingest(digest, pieces, limit_bytes)

    def upload(self, connection: BucketConnection, batch: Sequence[Digest]) -> None:
        sizes = {digest: self._vault.verify(digest) for digest in batch}
        pieces = {digest: piece_sizes(size) for digest, size in sizes.items()}

        def stage(piece: int, left: Sequence[Digest]) -> Urls:
            offer = Offer(self._scope, {digest: sizes[digest] for digest in left})
            return self._call(STAGE, PieceOffer(offer, piece))

        def send(urls: _FreshUrls, digest: Digest, piece: int) -> None:
            if (url := urls.get(digest)) is None:  # the peer has it
                del sizes[digest]
                return
            offset, size_bytes = sum(pieces[digest][:piece]), pieces[digest][piece]
            data = PieceReader(self._vault.ciphertext(digest, offset)).take(size_bytes)
            connection.put(url, self._while_wanted(data), size_bytes)

        for piece in range(max(map(len, pieces.values()))):
            due = [digest for digest in sizes if piece < len(pieces[digest])]
            urls = _FreshUrls(due, partial(stage, piece))
            for digest in due:
                urls.persist(partial(send, urls, digest, piece))
        if sizes:
            seconds = sum(sizes.values()) / _ADOPTED_BYTES_PER_SECOND
            self._call(ADOPT, Offer(self._scope, sizes), seconds)

    def _read(
        self, connection: BucketConnection, urls: "_FreshUrls", digest: Digest
    ) -> Generator[Bytes, None, None]:
        """After a cut it goes on from the byte where it stopped, if the peer still allows that."""
        offset = 0
        pieces: Iterator[Bytes] | None = None

        def advance() -> Bytes:
            nonlocal pieces
            try:
                if pieces is None:
                    pieces = self._while_wanted(connection.get(urls.get(digest) or "", offset))
                return next(pieces, b"")
            except BucketError:
                pieces = None
                raise

        while piece := urls.persist(advance):
            offset += len(piece)
            yield piece

    def _while_wanted(self, pieces: Iterable[Bytes]) -> Iterator[Bytes]:
        for piece in pieces:
            if self._failures or self._peer.closed:
                raise PeerUnreachableError(f"The transfer with {self._peer.endpoint} was ended.")
            yield piece

    def _call(self, method: Method[Q, R], request: Q, extra_seconds: float = 0) -> R:
        call = partial(self._peer.call, method, request, timeout=self._timeout + extra_seconds)
        return transfer.resume(self._peer, call, self._retry_seconds)


class _FreshUrls:
    """For blobs that are taken in order. They are asked for again well before they expire."""

    def __init__(self, digests: Sequence[Digest], ask: Callable[[Sequence[Digest]], Urls]) -> None:
        self._digests, self._ask = digests, ask
        self._urls: dict[Digest, str] = {}
        self._stale_at = 0.0

    def get(self, digest: Digest) -> str | None:
        if time.monotonic() >= self._stale_at:
            self._urls = self._ask(self._digests[self._digests.index(digest) :]).by_digest
            self._stale_at = time.monotonic() + URL_SECONDS / 2
        return self._urls.get(digest)

    def persist(self, request: Callable[[], T]) -> T:
        """Try a few times, each with new URLs."""

        def attempt() -> T:
            try:
                return request()
            except BucketError:
                self._stale_at = 0.0
                raise

        return retry(
            attempt,
            on=BucketError,
            stop_if=lambda error: isinstance(error, UnusableBucketError),
            attempts=_TRIES,
            max_pause_seconds=1,
        )
