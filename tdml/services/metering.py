"""Telling a node that holds blobs back, by silence or by a trickle, from one that has many."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import cast

from tdml.core import AbandonedError, Bytes, Digest
from tdml.storage.vault import Vault

MIN_BYTES_PER_SECOND = 100_000
"""A holder that sends less than this over a long wait is taken to be holding back."""
SECONDS_PER_BLOB = 0.2
"""Allowed besides, or a client could make its validator look slow with many tiny blobs."""


class TransferMeter:
    """Counts the time spent waiting for peers, less what the bytes that they send make up for.

    Bytes excuse only time that is past, so a holder cannot send much and then fall silent. Those
    of a blob that is never completed excuse nothing.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._lock = now, threading.Lock()
        self._waiters = self._cuts = 0
        self._idle_seconds = self._since = 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._advance(waiters=1)
        try:
            yield
        finally:
            self._advance(waiters=-1)

    def starved(self, seconds: float) -> bool:
        """Whether a wait is under way, and `seconds` of waiting have brought next to nothing."""
        self._advance()
        return self._waiters > 0 and self._idle_seconds >= seconds

    def reset(self) -> None:
        with self._lock:
            self._idle_seconds, self._since = 0.0, self._now()

    def cut(self) -> None:
        """Have each transfer that is under way raise `AbandonedError` at its next piece."""
        self._cuts += 1

    def metered(self, vault: Vault) -> Vault:
        """The same vault for a `download`, with what it takes in counted here."""
        return cast(Vault, _MeteredVault(vault, self))

    @contextmanager
    def receiving(self, pieces: Iterable[Bytes]) -> Iterator[Iterator[Bytes]]:
        """Count one blob's pieces. The context must end in an error unless the blob is kept."""
        cuts, excused = self._cuts, 0.0

        def counted() -> Iterator[Bytes]:
            nonlocal excused
            for piece in pieces:
                if cuts != self._cuts:
                    raise AbandonedError("It sends too slowly.")
                excused += self._advance(excuse_seconds=len(piece) / MIN_BYTES_PER_SECOND)
                yield piece

        try:
            yield counted()
        except BaseException:
            self._advance(excuse_seconds=-excused)
            raise
        self._advance(excuse_seconds=SECONDS_PER_BLOB)

    def _advance(self, *, waiters: int = 0, excuse_seconds: float = 0.0) -> float:
        """Returns the time that was excused."""
        with self._lock:
            now = self._now()
            idle = self._idle_seconds + (now - self._since) * (self._waiters > 0)
            self._idle_seconds = max(0.0, idle - excuse_seconds)
            self._since, self._waiters = now, self._waiters + waiters
            return idle - self._idle_seconds


class _MeteredVault:
    def __init__(self, vault: Vault, meter: TransferMeter) -> None:
        self._vault, self._meter = vault, meter

    def __contains__(self, digest: Digest) -> bool:
        return digest in self._vault

    def ingest(self, digest: Digest, ciphertext: Iterable[Bytes], limit_bytes: int) -> None:
        with self._meter.receiving(ciphertext) as pieces:
            self._vault.ingest(digest, pieces, limit_bytes)
