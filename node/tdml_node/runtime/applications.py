"""Applying for seats: only where the node could win one, and saying why it does not."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from tdml.protocol.state import JobState
from tdml.scheduling.hiring import Market, VacancyClock, vacancies
from tdml_node.runtime.node import Duty, Node
from tdml_node.runtime.node_terms import UNREADABLE, why_refuse

_RECHECK_SECONDS = 10.0
_OUTRANKED = "others ask less, were measured faster, or won the draw among equals"

_log = logging.getLogger(__name__)


class Applications:
    """`why_unwanted` gives the reasons that only the node's role has."""

    def __init__(
        self, node: Node, market: Market, why_unwanted: Callable[[JobState], str | None]
    ) -> None:
        self._node, self._market, self._why_unwanted = node, market, why_unwanted
        self._clocks = defaultdict[int, VacancyClock](VacancyClock)
        self._explained: dict[int, str] = {}
        self._refused: dict[int, tuple[float, str]] = {}
        """Reasons that are slow to find, and until when each stands."""

    def duties(self, job: JobState, *, invited: bool) -> Iterator[Duty]:
        node, role, now = self._node, self._node.settings.role, self._node.watch.now()
        if not job.running or job.seat(node.address):
            return
        if node.address in job.applicants:
            if self._full():
                yield "withdraw", partial(node.send, node.contracts.withdraw_application, job.id)
            return
        waited = self._clocks[job.id].waited(job, role, now) if invited else 0.0
        reason = self._why_dismissed(job)
        is_open = reason is None and invited and vacancies(job, role) and now <= job.deadline
        if is_open and (reason := self._why_not(job, waited)) is None:
            yield "apply", partial(self._apply, job.id)
        if reason and reason != self._explained.get(job.id):
            yield "explain", partial(self._explain, job.id, reason)

    def forget(self, job: int) -> None:
        for held in (self._clocks, self._explained, self._refused):
            held.pop(job, None)

    def _why_dismissed(self, job: JobState) -> str | None:
        own = (each for each in job.dismissals if each.address == self._node.address)
        return next((f"the validator refused it: {each.reason!r}" for each in own), None)

    def _why_not(self, job: JobState, waited: float) -> str | None:
        node = self._node
        if (hiring := self._market.hiring(job)) is None:
            return UNREADABLE
        own = node.watch.ledger.nodes[node.address]
        if reason := hiring.why_not(own) or self._why_unwanted(job):
            return reason
        if self._full():
            return f"it has its {node.settings.max_jobs} job(s) already (--max-jobs)"
        until, reason = self._refused.get(job.id, (0.0, ""))
        if node.watch.now() < until:
            return reason
        return None if hiring.is_turn_of(own, waited) else _OUTRANKED

    def _full(self) -> bool:
        return self._node.seats_held() >= self._node.settings.max_jobs

    def _apply(self, number: int) -> None:
        node, job = self._node, self._node.job(number)
        if reason := why_refuse(node, job):
            self._refused[number] = node.watch.now() + _RECHECK_SECONDS, reason
        elif hiring := self._market.hiring(job):
            ask = hiring.admission.ask(node.watch.ledger.nodes[node.address])
            node.send(node.contracts.apply, number, ask)

    def _explain(self, job: int, reason: str) -> None:
        _log.info("Job %d: no seat for this node: %s.", job, reason)
        self._explained[job] = reason
