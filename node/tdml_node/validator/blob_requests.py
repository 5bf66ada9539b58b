"""Asking the seats of one attempt for blobs. They only dial out, so they poll for requests."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tdml.chain.watch import Watch
from tdml.core import Digest
from tdml.storage.vault import Vault
from tdml.wallet import Address

SILENT_SECONDS = 5.0
"""A seat that has not even asked what is pending in this time is taken to be offline."""


@dataclass(eq=False)
class Request:
    address: Address
    left: tuple[Digest, ...]
    heard: bool = False


class BlobRequests:
    """All openings share one allowance of time, which runs while any of them is awaited.

    Seats that stall, together or in turn, can therefore delay an attempt by that much only once.
    """

    def __init__(
        self, watch: Watch, vault: Vault, allowance_seconds: float, over: Callable[[], bool]
    ) -> None:
        self._watch, self._vault, self._over = watch, vault, over
        self.arrived: dict[Digest, Address] = {}
        """Each blob that has come, and the seat that it was asked of."""
        self._open: list[Request] = []
        self._asked: dict[Address, set[Digest]] = {}
        self._last_call: dict[Address, float] = {}
        self._stalling: set[Address] = set()
        self._full_seconds = self._left_seconds = allowance_seconds
        self._deadline, self._waiting = 0.0, 0
        self._lock = threading.Lock()

    def add(self, address: Address, digests: Collection[Digest]) -> Request:
        request = Request(address, tuple(digests))
        with self._lock:
            self._open = [*self._open, request]
            self._asked.setdefault(address, set()).update(digests)
        self.refresh(address)
        self._watch.notify()
        return request

    @contextmanager
    def asking(self, address: Address, digests: Collection[Digest]) -> Iterator[Request]:
        request = self.add(address, digests)
        try:
            yield request
        finally:
            with self._lock:
                self._open = [each for each in self._open if each is not request]

    def pending(self, address: Address) -> list[Digest]:
        own = (each.left for each in self._open if each.address == address)
        return list(dict.fromkeys(digest for left in own for digest in left))

    def was_asked(self, address: Address, digest: Digest) -> bool:
        return digest in self._asked.get(address, ())

    def take(self, address: Address) -> list[Digest]:
        """What is pending, for the seat itself, which has then heard of it."""
        self._last_call[address] = self._watch.now()
        requests = [each for each in self._open if each.address == address]
        for request in requests:
            request.heard = True
        return list(dict.fromkeys(digest for each in requests for digest in each.left))

    def refresh(self, address: Address) -> None:
        """Strike off what has come from a seat, whoever else was asked for it."""
        if came := {digest for digest in self.pending(address) if digest in self._vault}:
            with self._lock:
                self.arrived |= dict.fromkeys(came - self.arrived.keys(), address)
                for request in self._open:
                    request.left = tuple(each for each in request.left if each not in came)
            self._watch.notify()

    def open(
        self, address: Address, digests: Collection[Digest], *, await_offline: bool = False
    ) -> None:
        """Wait for blobs that an audit needs. A seat that has not stalled always gets a moment.

        One that does not hear of the request in that moment gets no more, unless `await_offline`.
        """
        with self.asking(address, digests) as request, self._spending() as deadline:
            if address in self._stalling and self._watch.passed(deadline):
                return
            self._await(request, deadline, await_offline)
            if request.left and request.heard:
                self._stalling.add(address)
            else:
                self._stalling.discard(address)

    def fetch(self, address: Address, digests: Collection[Digest]) -> None:
        """Wait for blobs that the seat does not owe. That counts against nobody."""
        with self.asking(address, digests) as request:
            self._await(request, self._watch.now() + self._full_seconds)

    def refused(self, address: Address) -> bool:
        since_seconds = self._watch.now() - self._last_call.get(address, 0.0)
        return address in self._stalling and since_seconds < SILENT_SECONDS

    def excuse(self, address: Address) -> None:
        self._stalling.discard(address)

    def _await(self, request: Request, deadline: float, await_offline: bool = False) -> None:
        def done() -> bool:
            return not request.left or self._over()

        watch = self._watch
        prompt = watch.wait_with_grace(done, watch.now() + SILENT_SECONDS)
        if not prompt and (request.heard or await_offline):
            watch.wait_with_grace(done, deadline)
        self.refresh(request.address)

    @contextmanager
    def _spending(self) -> Iterator[float]:
        """Gives the time at which the allowance runs out."""
        with self._lock:
            if not self._waiting:
                self._deadline = self._watch.now() + self._left_seconds
            self._waiting += 1
        try:
            yield self._deadline
        finally:
            with self._lock:
                self._waiting -= 1
                self._left_seconds = max(0.0, self._deadline - self._watch.now())
