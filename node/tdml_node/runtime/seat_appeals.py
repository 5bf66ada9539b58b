"""A seat's remedies against its validator: it appeals what it can win, and else it leaves."""

import logging
from collections.abc import Iterator
from functools import partial

from tdml.core import StorageError
from tdml.judging.hearing import promises_replay
from tdml.protocol.acknowledgement import absence_stands
from tdml.protocol.metadata import service_of
from tdml.protocol.state import AttemptState, JobState, JobStatus
from tdml.protocol.terms import MAX_TEXT_BYTES, Verdict
from tdml.rpc.errors import RefusedError
from tdml.services.acknowledgement import ACKNOWLEDGE, Acknowledgement
from tdml.services.messages import AttemptId
from tdml.services.remote_job import RemoteJob
from tdml.storage.records import read_record, write_record
from tdml.wallet import Address
from tdml_node.runtime.node import Duty, Node

MAX_LOST_WAGES = 3
"""A seat resigns once it has lost so many with no remedy, if they are a quarter of all it did."""

_log = logging.getLogger(__name__)


def keep_acknowledgement(node: Node, remote: RemoteJob, job: int, attempt: AttemptState) -> None:
    """Call it once the whole update is uploaded."""
    state = node.job(job)
    if state.contracts_version == 1 or not state.terms.has_panel:
        return
    try:
        signed = remote.call(ACKNOWLEDGE, AttemptId.of(job, attempt))
        write_record(node.store, _acknowledgement_name(job, attempt), signed)
    except (RefusedError, StorageError) as error:  # the round may have closed already
        _log.debug("Job %d: no acknowledgement for round %d: %s", job, attempt.round, error)


def lost_wage(job: JobState, attempt: AttemptState, seat: Address) -> bool:
    """Whether a verdict cost the seat money, and the contracts would take an appeal of it."""
    verdict = attempt.outcome.verdicts.get(seat) if attempt.outcome else None
    if verdict is None or verdict.paid or seat in attempt.equivocated:
        return False
    challenge = attempt.challenges.get(seat)
    if job.contracts_version > 1 and challenge and challenge.answer is None:
        return False
    return verdict is Verdict.FRAUD or attempt.has_committed(seat)


class SeatAppeals:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._considered: dict[int, int] = {}
        """By job, how many of its attempts. A cache, so that long jobs stay cheap."""
        self._lost: dict[int, set[int]] = {}
        """By job, the attempts whose wages are lost with no remedy."""

    def why_resign(self, job: JobState) -> str | None:
        address, lost = self._node.address, len(self._lost.get(job.id, ()))
        if lost >= MAX_LOST_WAGES and 4 * lost >= sum(
            a.has_committed(address) for a in job.work_of(address)
        ):
            return f"it has lost {lost} wages that no appeal can win"
        return None

    def duties(self, job: JobState) -> Iterator[Duty]:
        node = self._node
        closed = not job.running and node.watch.now() >= job.deadline
        if closed or job.status is JobStatus.SETTLED or node.address in job.released:
            return
        past = job.past_work
        due = [
            position
            for position in range(self._considered.get(job.id, 0), len(past))
            if lost_wage(job, past[position], node.address)
            if not self._has_appealed(job, past[position])
            if position not in self._lost.get(job.id, ())
        ]
        self._considered[job.id] = min(due, default=len(past))
        # A conviction is the last, and must wait for no other. An open appeal may free a bond.
        waits = any(each.appellant == node.address for each in job.open_appeals)
        for position in reversed(due):
            if not waits or self._can_afford(job, past[position]):
                yield "appeal", partial(self._appeal, job, position)
                return

    def forget(self, job: int) -> None:
        self._considered.pop(job, None)
        self._lost.pop(job, None)

    def can_win(self, job: JobState, attempt: AttemptState, evidence: bytes) -> bool:
        """Whether a seat that did its work wins its appeal before an honest panel."""
        if job.contracts_version == 1 or not job.terms.has_panel or attempt.outcome is None:
            return job.terms.has_panel
        if service_of(job):  # where committing earns the wage, and only a wrong answer loses it
            return True
        seat, domain = self._node.address, self._node.contracts.domain
        if (verdict := attempt.outcome.verdicts[seat]) is Verdict.ABSENT:
            return not absence_stands(job, attempt, seat, domain, evidence)
        return verdict is not Verdict.UNVERIFIED or promises_replay(job)

    def _can_afford(self, job: JobState, attempt: AttemptState) -> bool:
        """The appeal bond that the hire locked is kept for a conviction."""
        node = self._node
        convicted = attempt.outcome and attempt.outcome.verdicts[node.address] is Verdict.FRAUD
        if job.contracts_version == 1 or convicted:
            return True
        return node.watch.ledger.nodes[node.address].free_stake >= job.terms.appeal_bond

    def _has_appealed(self, job: JobState, attempt: AttemptState) -> bool:
        own = attempt.round, attempt.attempt, self._node.address
        return any((each.round, each.attempt, each.appellant) == own for each in job.appeals)

    def _appeal(self, job: JobState, position: int) -> None:
        node, attempt = self._node, job.past_work[position]
        kept = read_record(node.store, _acknowledgement_name(job.id, attempt), Acknowledgement)
        evidence = kept.signature if kept and len(kept.signature) <= MAX_TEXT_BYTES else b""
        can_win = self.can_win(job, attempt, evidence)
        if not can_win or not self._can_afford(job, attempt):
            why = "it lacks the free stake to appeal" if can_win else "no appeal can win"
            _log.warning("Job %d: %s the wage of round %d.", job.id, why, attempt.round)
            self._lost.setdefault(job.id, set()).add(position)
            return
        _log.warning("Job %d: appealing the verdict of round %d.", job.id, attempt.round)
        disputed = job.id, attempt.round, attempt.attempt, node.address
        node.send(node.contracts.appeal, *disputed, evidence)


def _acknowledgement_name(job: int, attempt: AttemptState) -> str:
    return f"jobs/{job}/acknowledgements/{attempt.round}-{attempt.attempt}"
