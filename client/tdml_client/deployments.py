"""A client's sessions with each deployment of a network, and which of them a job belongs on."""

import contextlib
import math
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tdml.chain.job_lookup import find_job
from tdml.chain.upgrades import VERSION_1_RISKS, find_deployments, possible_announcements
from tdml.core import JobError, JobWarning, warn
from tdml.protocol.metadata import listing_of
from tdml.protocol.state import JobState, NodeState
from tdml_client.session import Session

if TYPE_CHECKING:
    from tdml_client.job import Job


class Deployments:
    def __init__(self, given: Session) -> None:
        self._given = given
        self._sessions = [given]
        self._lock = threading.Lock()

    def holding(self, number: int) -> tuple[Session, JobState]:
        sessions = {each.contracts.address: each for each in self._current()}
        for session in sessions.values():  # whoever posted it may have waited for fewer blocks
            if not any(number in each.watch.ledger.jobs for each in sessions.values()):
                session.watch.catch_up()
        ledgers = {address: each.watch.ledger for address, each in sessions.items()}
        address, job = find_job(number, ledgers, self._given.contracts.address, self._given.address)
        return sessions[address], job

    def for_job(self, job: "Job", mode: str) -> Session:
        """The newest, unless an older one comes nearer to staffing the job."""
        *older, chosen = self._current()
        if older and not (job.standby or job.quorum) and job.audit == "segments":
            chosen = min([chosen, *older], key=lambda each: _empty_seats(each, job, mode))
        return self._with_warning(chosen)

    def for_service(self) -> Session:
        if (newest := self._current()[-1]).contracts.version == 1:
            raise JobError(
                "Serving needs version 2 of the contracts, and this network has version 1. Ask "
                "the network's owner for `tdml-node upgrade`. Nothing was paid."
            )
        return newest

    def for_extension(self, origin: Session, old: JobState) -> Session:
        """The newest, once the old job's validator and enough other nodes have stake there."""
        newest = self._current()[-1]
        follows = newest.contracts.previous == origin.contracts.address
        return self._with_warning(newest if follows and _can_continue(newest, old) else origin)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for session in self._sessions:
                stack.callback(session.close)

    def _current(self) -> list[Session]:
        """Oldest first, and each up to date. An upgrade may have come since the last."""
        given = self._given
        with self._lock:
            for session in self._sessions:
                session.watch.refresh()
            if len(self._sessions) == 1 and (
                given.contracts.previous or possible_announcements(given.watch.ledger)
            ):
                own = given.contracts
                found = find_deployments(given.connection, own.address, own.sender)
                self._sessions = [given if c.address == own.address else given.on(c) for c in found]
            return self._sessions

    def _with_warning(self, chosen: Session) -> Session:
        if chosen.contracts.version == 1:
            cause = (
                "The network has only version 1 of the contracts, until its owner runs"
                if len(self._sessions) == 1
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
