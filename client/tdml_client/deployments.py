"""A client's sessions with each deployment of a network, and which of them a job belongs on."""

import contextlib
import math
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tdml.chain.contracts import Contracts
from tdml.chain.errors import MissingLogsError
from tdml.chain.job_lookup import find_job
from tdml.chain.upgrades import VERSION_1_RISKS, find_deployments, possible_announcements
from tdml.core import JobError, JobWarning, TdmlError, warn
from tdml.protocol.metadata import listing_of
from tdml.protocol.state import JobState, NodeState
from tdml_client.session import Session

if TYPE_CHECKING:
    from tdml_client.job import Job


class Deployments:
    """A session with the other deployment is opened only once it is needed."""

    def __init__(self, given: Session) -> None:
        self._given = given
        self._known: Sequence[Contracts] = [given.contracts]
        self._sessions = {given.contracts.address: given}
        self._lock = threading.Lock()

    def holding(self, number: int) -> tuple[Session, JobState]:
        given = self._given
        session = self._on(
            find_job(number, self._current(), given.contracts.address, given.address)
        )
        if (job := session.job(number)) is None:
            session.watch.catch_up()  # whoever posted it may have waited for fewer blocks
            job = session.job(number)
        if job is None:
            raise TdmlError(f"The chain has reorganised, and job {number} is not on it for now.")
        return session, job

    def for_job(self, job: "Job", mode: str) -> Session:
        """The newest, unless an older one comes nearer to staffing the job."""
        *older, newest = self._current()
        chosen = self._on(newest)
        either = older and not (job.standby or job.quorum) and job.audit == "segments"
        if either and (empty := _empty_seats(chosen, job, mode)):
            try:
                if _empty_seats(old := self._on(older[0]), job, mode) < empty:
                    chosen = old
            except MissingLogsError as error:
                warn(f"The nodes on version 1 of the contracts were not considered. {error}")
        return self._with_warning(chosen)

    def for_service(self) -> Session:
        if (newest := self._on(self._current()[-1])).contracts.version == 1:
            raise JobError(
                "Serving needs version 2 of the contracts, and this network has version 1. Ask "
                "the network's owner for `tdml-node upgrade`. Nothing was paid."
            )
        return newest

    def for_extension(self, origin: Session, old: JobState) -> Session:
        """The newest, once the old job's validator and enough other nodes have stake there."""
        newest = self._on(self._current()[-1])
        follows = newest.contracts.previous == origin.contracts.address
        return self._with_warning(newest if follows and _can_continue(newest, old) else origin)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for session in self._sessions.values():
                stack.callback(session.close)

    def _current(self) -> Sequence[Contracts]:
        """Oldest first. An upgrade may have come since the last call."""
        given, own = self._given, self._given.contracts
        with self._lock:
            if len(self._known) == 1 and own.version == 1:
                given.watch.refresh()
            if len(self._known) == 1 and (
                own.previous or (own.version == 1 and possible_announcements(given.watch.ledger))
            ):
                self._known = find_deployments(given.connection, own.address, own.sender)
            return self._known

    def _on(self, contracts: Contracts) -> Session:
        """With a ledger that is up to date."""
        with self._lock:
            if (session := self._sessions.get(contracts.address)) is None:
                session = self._sessions[contracts.address] = self._given.on(contracts)
        session.watch.refresh()
        return session

    def _with_warning(self, chosen: Session) -> Session:
        if chosen.contracts.version == 1:
            cause = (
                "The network has only version 1 of the contracts, until its owner runs"
                if len(self._known) == 1
                else "Version 2 of the contracts lacks the nodes for this job, until more run"
            )
            warn(f"{cause} `tdml-node upgrade`. {VERSION_1_RISKS}")
        return chosen


def _serving(nodes: Iterable[NodeState]) -> list[NodeState]:
    """Stake that an operator has moved has no listing, until the daemon follows it."""
    return [node for node in nodes if node.stake and listing_of(node)]


def _can_continue(session: Session, old: JobState) -> bool:
    nodes, allow = _serving(session.watch.ledger.nodes.values()), old.terms.allow
    roles = Counter(node.role for node in nodes if not allow or node.address in allow)
    due = Counter(seat.role for seat in (old.attempts[-1] if old.attempts else old).seats)
    return due <= roles and any(node.address == old.validator and node.admitted for node in nodes)


def _empty_seats(session: Session, job: "Job", mode_name: str) -> float:
    """Infinite where the job would be refused, as it is without its validator."""
    from tdml.modes import mode_named
    from tdml_client.staffing import choose_staff, empty_seats
    from tdml_client.torch_lock import TORCH_LOCK

    mode = mode_named(mode_name)
    try:
        with TORCH_LOCK, warnings.catch_warnings(action="ignore", category=JobWarning):
            staff = choose_staff(job, mode, _serving(session.watch.ledger.nodes.values()))
    except JobError:
        return math.inf
    return empty_seats(job, mode, staff, sized_for=staff)
