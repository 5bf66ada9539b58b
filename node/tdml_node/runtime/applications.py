"""Applying for seats: only where the node could win one, and saying why it does not."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from tdml.protocol.metadata import notice_of
from tdml.protocol.state import JobState, JobStatus, NodeState
from tdml.protocol.terms import Role
from tdml.scheduling.hiring import Hiring, Market, VacancyClock, vacancies
from tdml.wallet import Address
from tdml_node.runtime.node import Duty, Node
from tdml_node.runtime.node_terms import UNREADABLE, NodeTerms
from tdml_node.settings import NodeSettings

_RECHECK_SECONDS = 10.0
_OUTRANKED = "others ask less, were measured faster, or won the draw among equals"

_log = logging.getLogger(__name__)


def is_invited(job: JobState, role: Role) -> bool:
    """Whether the job has begun to look for nodes of that role."""
    if role is Role.SERVER:
        return job.status is not JobStatus.POSTED
    return any(pipeline.requested or pipeline.trainers for pipeline in job.pipelines)


def is_open(job: JobState, role: Role, now: float) -> bool:
    hiring = job.running and is_invited(job, role) and now <= job.deadline
    return hiring and vacancies(job, role) > 0


def why_dismissed(job: JobState, address: Address) -> str | None:
    own = (each for each in job.dismissals if each.address == address)
    return next((f"the validator refused it: {each.reason!r}" for each in own), None)


def why_not_apply(
    hiring: Hiring, own: NodeState, settings: NodeSettings, seats_held: int
) -> str | None:
    """The reasons that are quick to find. `NodeTerms.why_refuse` has the rest."""
    if reason := hiring.why_not(own) or why_unwanted(hiring.job, settings):
        return reason
    if seats_held >= settings.max_jobs:
        return f"it has its {settings.max_jobs} job(s) already (--max-jobs)"
    return None


def why_unwanted(job: JobState, settings: NodeSettings) -> str | None:
    notice, clients = notice_of(job), settings.dataset_clients
    on_own_rows = settings.role is Role.TRAINER and notice and notice.dataset
    if on_own_rows and clients and job.client not in clients:
        return "the job's client is not among its --dataset-clients"
    return None


class Applications:
    def __init__(self, node: Node, market: Market) -> None:
        self._node, self._market = node, market
        self._clocks = defaultdict[int, VacancyClock](VacancyClock)
        self._explained: dict[int, str] = {}
        self._refused: dict[int, tuple[float, str]] = {}
        """Reasons that are slow to find, and until when each stands."""

    def duties(self, job: JobState) -> Iterator[Duty]:
        node, role, now = self._node, self._node.settings.role, self._node.watch.now()
        if not job.running or job.seat(node.address):
            return
        if node.address in job.applicants:
            if self._full():
                yield "withdraw", partial(node.send, node.contracts.withdraw_application, job.id)
            return
        waited = self._clocks[job.id].waited(job, role, now) if is_invited(job, role) else 0.0
        reason = why_dismissed(job, node.address)
        may_apply = reason is None and is_open(job, role, now)
        if may_apply and (reason := self._why_not(job, waited)) is None:
            yield "apply", partial(self._apply, job.id)
        if reason and reason != self._explained.get(job.id):
            yield "explain", partial(self._explain, job.id, reason)

    def forget(self, job: int) -> None:
        for held in (self._clocks, self._explained, self._refused):
            held.pop(job, None)

    def _why_not(self, job: JobState, waited: float) -> str | None:
        node = self._node
        if (hiring := self._market.hiring(job)) is None:
            return UNREADABLE
        own = node.watch.ledger.nodes[node.address]
        if reason := why_not_apply(hiring, own, node.settings, node.seats_held()):
            return reason
        until, reason = self._refused.get(job.id, (0.0, ""))
        if node.watch.now() < until:
            return reason
        return None if hiring.is_turn_of(own, waited) else _OUTRANKED

    def _full(self) -> bool:
        return self._node.seats_held() >= self._node.settings.max_jobs

    def _apply(self, number: int) -> None:
        node, job = self._node, self._node.job(number)
        if reason := NodeTerms.of(node).why_refuse(job):
            # Each check asks the chain, and an idle node has few calls to spend.
            pause_seconds = max(_RECHECK_SECONDS, 2 * self._market.floors.turn_seconds)
            self._refused[number] = node.watch.now() + pause_seconds, reason
            return
        node.watch.refresh()  # Its turn may have come long after its last poll.
        job = node.job(number)
        hiring = self._market.hiring(job)
        if hiring and is_open(job, node.settings.role, node.watch.now()):
            ask = hiring.admission.ask(node.watch.ledger.nodes[node.address])
            node.send(node.contracts.apply, number, ask)

    def _explain(self, job: int, reason: str) -> None:
        _log.info("Job %d: no seat for this node: %s.", job, reason)
        self._explained[job] = reason
