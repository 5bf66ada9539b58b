"""What a job's seats have told the validator, on its way from the service to the coordinator."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tdml.wallet import Address


class SeatReports:
    """Safe to call from any thread, and from a predicate on the ledger: it never does I/O."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self.changes = 0
        """Rises whenever the coordinator may have something new to do."""
        self._notify, self._lock = notify, threading.Lock()
        self._refusals: dict[Address, str] = {}
        self._probing: list[Address] = []
        self._failures: set[Address] = set()
        self._excused: frozenset[Address] = frozenset()

    def note_enrolment(self) -> None:
        self._change(lambda: None)

    def refuse(self, address: Address, reason: str) -> None:
        self._change(lambda: self._refusals.update({address: reason}))

    def refusal(self, address: Address) -> str | None:
        """Why a trainer must be dismissed, if it must."""
        with self._lock:
            return self._refusals.get(address)

    @contextmanager
    def probing(self, address: Address) -> Iterator[None]:
        """While this node repeats a trainer's probe, the delay is not the trainer's."""
        self._change(lambda: self._probing.append(address))
        try:
            yield
        finally:
            self._change(lambda: self._probing.remove(address))

    def is_probing(self, address: Address) -> bool:
        with self._lock:
            return address in self._probing

    def report_failure(self, address: Address) -> None:
        self._change(lambda: self._failures.add(address))

    def has_failures(self) -> bool:
        with self._lock:
            return bool(self._failures)

    def take_failure(self) -> Address | None:
        with self._lock:
            return self._failures.pop() if self._failures else None

    def excuse(self, addresses: frozenset[Address]) -> None:
        """These were absent from the last attempt only because another stage kept them waiting."""
        with self._lock:
            self._excused = addresses

    def is_excused(self, address: Address) -> bool:
        with self._lock:
            return address in self._excused

    def _change(self, edit: Callable[[], None]) -> None:
        with self._lock:
            edit()
            self.changes += 1
        self._notify()  # outside the lock, which a predicate takes while it holds the ledger's
