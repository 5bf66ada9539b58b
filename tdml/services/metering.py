"""Telling a node that holds blobs back, by silence or by a trickle, from one that has many."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import cast

from tdml.core import AbandonedError, Bytes
from tdml.rpc import Method, Peer
from tdml.rpc.framing import Q, R

MIN_BYTES_PER_SECOND = 100_000
"""A holder that sends less than this over a long wait is taken to be holding back."""


class TransferMeter:
    """Counts the time spent waiting for peers, less what the bytes that they send make up for.

    Bytes excuse only time that is past, so a holder cannot send much and then fall silent.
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

    def metered(self, peer: Peer) -> Peer:
        """The same peer, with what it streams counted here."""
        return cast(Peer, _MeteredPeer(peer, self))

    def count(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        cuts = self._cuts
        for piece in pieces:
            if cuts != self._cuts:
                raise AbandonedError("It sends too slowly.")
            self._advance(size_bytes=len(piece))
            yield piece

    def _advance(self, *, waiters: int = 0, size_bytes: int = 0) -> None:
        with self._lock:
            now = self._now()
            idle = self._idle_seconds + (now - self._since) * (self._waiters > 0)
            self._idle_seconds = max(0.0, idle - size_bytes / MIN_BYTES_PER_SECOND)
            self._since, self._waiters = now, self._waiters + waiters


class _MeteredPeer:
    def __init__(self, peer: Peer, meter: TransferMeter) -> None:
        self._peer, self._meter = peer, meter

    def stream(
        self, method: Method[Q, R], request: Q, payload: Iterable[Bytes] = (), *, timeout: float
    ) -> tuple[R, Iterator[bytes]]:
        reply, pieces = self._peer.stream(method, request, payload, timeout=timeout)
        return reply, self._meter.count(pieces)

    def __getattr__(self, name: str) -> object:
        return getattr(self._peer, name)
