"""What a job's seats have told the validator, on its way from the service to the coordinator."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from tdml.core import Record
from tdml.protocol.state import AttemptState
from tdml.wallet import Address
from tdml_node.validator.deadlines import LEAST_MARGIN_SECONDS

PRIVACY_LIMIT = (
    "It has reached its privacy limit: more work would take its rows beyond the job's epsilon or "
    "its own --max-epsilon. A round that is run again is charged again."
)
"""Why a member is dismissed that says so."""


class Reported(Record, frozen=True):
    enrolments: int = 0
    refusals: dict[Address, str] = {}  # noqa: RUF012
    """Why each of these trainers must be dismissed."""
    probing: frozenset[Address] = frozenset()
    """This node is repeating their probes, so the delay is not theirs."""
    failures: frozenset[Address] = frozenset()
    """They reported an error that has not been looked into."""
    excused: frozenset[Address] = frozenset()
    """Absent from their last attempt only because another stage kept them waiting."""


class SeatReports:
    """`now` is replaced whole, so any thread can read it, under the ledger's lock too."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self.now = Reported()
        self._notify, self._lock = notify, threading.Lock()

    def update(self, **changes: Callable[[Any], object]) -> None:
        """Each argument gives a field's new value from its present one. All change at once."""
        with self._lock:
            new = {name: change(getattr(self.now, name)) for name, change in changes.items()}
            self.now = structs.replace(self.now, **new)
        self._notify()

    def excuse(self, sealed: AttemptState, stalled: Mapping[Address, float]) -> None:
        """`stalled` is when each trainer last said that it was waiting for another stage."""
        seats, since = (
            {s.address for s in sealed.seats},
            sealed.commit_deadline - LEAST_MARGIN_SECONDS,
        )
        waited = {address for address in seats if stalled.get(address, 0) > since}
        self.update(excused=lambda held: held - seats | waited)
