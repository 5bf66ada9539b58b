"""Leaving a seat that is not what it was said to be, and taking the bond back."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, takewhile

from tdml.chain.v2.calls import Contracts as ContractsV2
from tdml.protocol.state import JobState
from tdml.protocol.terms import MAX_HOLD_SECONDS
from tdml.services.remote_job import RemoteJob
from tdml.wallet import Address
from tdml_node.runtime.node import Duty, Node
from tdml_node.runtime.node_terms import NodeTerms
from tdml_node.runtime.seat_appeals import SeatAppeals

UNPAID_ATTEMPTS = 3
_RECALLED_ATTEMPTS = 32

_log = logging.getLogger(__name__)


class Resignations:
    def __init__(
        self, node: Node, remote: Callable[[JobState], RemoteJob], appeals: SeatAppeals
    ) -> None:
        self._node, self._remote, self._appeals = node, remote, appeals
        self._flaws: dict[int, str | None] = {}
        """For each job whose work has been checked, what is wrong with it."""
        self._reasons: dict[int, tuple[str, float]] = {}
        """By job, why it resigns, and from when."""

    def note_reason(self, job: int, reason: str, after_seconds: float = 0) -> None:
        self._reasons.setdefault(job, (reason, self._node.watch.now() + after_seconds))

    def holds_back(self, job: JobState) -> bool:
        """Whether the node has a seat in which it must not work, or not yet."""
        address = self._node.address
        if not job.running or not job.seat(address):
            return False
        # After a restart it may have a challenge to answer, which cannot wait for a check.
        work = chain(job.open_work, job.work_of(address))
        if job.id not in self._flaws and any(each.has_committed(address) for each in work):
            self._flaws[job.id] = None
        return self._flaws.get(job.id, "unchecked") is not None

    def duties(self, job: JobState) -> Iterator[Duty]:
        node, contracts = self._node, self._node.contracts
        if self.holds_back(job) and job.id not in self._flaws:
            yield "check the work", partial(self._check, job)
        if not job.running or not isinstance(contracts, ContractsV2):
            return
        if job.seat(node.address) and node.address not in job.resigned:
            unpaid = why_kept_unpaid(job, node.address) or self._appeals.why_resign(job)
            noted, due = self._reasons.get(job.id, ("", 0))
            if reason := self._flaws.get(job.id) or noted * (node.watch.now() >= due) or unpaid:
                yield "resign", partial(self._resign, contracts, job.id, reason)
        elif is_held_too_long(job, node.address, node.watch.now() - 1):
            yield "wind the job up", partial(node.send, contracts.wind_up, job.id)
        elif may_release(job, node.address, node.watch.now() - 1):
            yield "release its bond", partial(node.send, contracts.release_bond, job.id)

    def forget(self, job: int) -> None:
        self._flaws.pop(job, None)
        self._reasons.pop(job, None)

    def _check(self, job: JobState) -> None:
        if flaw := NodeTerms.of(self._node).why_work_differs(job, self._remote(job).spec):
            _log.warning("Job %d: this node will not work on it: %s.", job.id, flaw)
        self._flaws[job.id] = flaw

    def _resign(self, contracts: ContractsV2, job: int, reason: str) -> None:
        _log.warning("Job %d: resigning: %s.", job, reason)
        self._node.send(contracts.resign, job)


def why_kept_unpaid(job: JobState, address: Address) -> str | None:
    """An honest validator would have dismissed a seat by now, or paid it."""
    recent = islice(job.work_of(address), _RECALLED_ATTEMPTS)
    worked = (each for each in recent if each.outcome and each.has_committed(address))
    latest = list(islice(worked, UNPAID_ATTEMPTS))
    verdicts = [each.outcome.verdicts.get(address) for each in latest if each.outcome]
    if len(latest) < UNPAID_ATTEMPTS or any(each is None or each.paid for each in verdicts):
        return None
    return f"the validator has paid nothing for its last {UNPAID_ATTEMPTS} commitments"


def is_held_too_long(job: JobState, address: Address, now: float) -> bool:
    """Whether a seat that is leaving has waited so long for a close that it can end the job."""
    since = job.resigned.get(address, job.left.get(address))
    if since is None or now <= since + MAX_HOLD_SECONDS or address in job.convicted:
        return False
    if job.attempt_of(address):
        return True
    unaudited = takewhile(lambda a: not (a.outcome and a.outcome.audited), reversed(job.history))
    return job.audits_pending and any(a.outcome and a.has_committed(address) for a in unaudited)


def may_release(job: JobState, address: Address, now: float) -> bool:
    """Whether a seat that has left a running job can take its bond back now."""
    if address not in job.left or address in job.released or address in job.convicted:
        return False
    if job.audits_pending or any(each.subject == address for each in job.open_appeals):
        return False
    return now > job.left[address] + job.terms.appeal_window
