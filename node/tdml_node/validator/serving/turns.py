"""Closing a service's window and opening the next: when that is due, and the one call for both."""

import logging
from collections import defaultdict
from collections.abc import Callable

from tdml.chain.refusals import ContractError
from tdml.chain.v2.calls import WindowClosing, WindowOpening
from tdml.protocol.commitment import hash_secret
from tdml.protocol.metadata import ServiceNotice
from tdml.protocol.state import AttemptState, JobState
from tdml.serving.windows import earliest_close, next_window
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.deadlines import margin_seconds
from tdml_node.validator.ending import JobEnding
from tdml_node.validator.serving.membership import ServiceMembership
from tdml_node.validator.serving.roster import Review, Roster
from tdml_node.validator.serving.tallies import Tallies

MAX_LINE_UPS = 3
"""That one server may show while a turn is being refused, since each new one refuses it again."""

_log = logging.getLogger(__name__)


class WindowTurns:
    def __init__(
        self,
        node: Node,
        notice: ServiceNotice,
        roster: Roster,
        membership: ServiceMembership,
        ending: JobEnding,
        secret: Callable[[int, int], bytes],
    ) -> None:
        self._node, self._watch, self._window_seconds = node, node.watch, notice.window_seconds
        self.roster, self._membership = roster, membership
        self._ending, self._secret = ending, secret
        self.tallies = Tallies(node.contracts.domain, notice.rows_per_window)
        self._refused_line_ups = defaultdict[Address, set[object]](set)
        """By server, since the last turn that the contracts took."""

    def turn_if_due(self) -> bool:
        """Whether it did."""
        if self._must_close_alone(self.roster.review().job):
            self.roster.withdraw_all()
        review = self.roster.review()
        pipelines = self._next_pipelines(review)
        return (
            review.job.running and self._is_due(review, pipelines) and self._turn(review, pipelines)
        )

    def _must_close_alone(self, job: JobState) -> bool:
        if job.current is None:
            return False
        if job.current.round == job.terms.rounds:
            return self._is_over(job.current) or self._is_last_call(job)
        return bool(self._refused_line_ups) and self._is_last_call(job)

    def _next_pipelines(self, review: Review) -> frozenset[int]:
        if next_window(job := review.job)[0] > job.terms.rounds:
            return frozenset()
        checked = {each.index for each in job.pipelines if each in self._membership.ready}
        return review.ready & (review.bonded | checked)

    def _is_due(self, review: Review, pipelines: frozenset[int]) -> bool:
        job, last_call = review.job, self._is_last_call(review.job)
        joining = bool(pipelines - review.bonded) and (last_call or self._membership.has_gathered)
        if (window := job.current) is None:
            return joining
        if review.awaited:  # or samples without end would keep the others from their pay
            return last_call and review.awaited <= review.withdrawn
        if job.stopping:
            return True
        if window.round == job.terms.rounds:  # none follows, so it lasts while any replica does
            due = not review.ready
        else:
            due = last_call or self._is_over(window) or joining or bool(review.withdrawn)
        return due and self._watch.now() >= earliest_close(job) + 1

    def _turn(self, review: Review, pipelines: frozenset[int]) -> bool:
        job, node = review.job, self._node
        closing = self._closing(job, job.current) if job.current else None
        signed = [self.roster.seats.commitments_of(job, job.pipelines[n]) for n in pipelines]
        secret_hash = hash_secret(self._secret(*next_window(job)))
        commitments = [each for seats in signed for each in seats]
        opening = WindowOpening(secret_hash, commitments, job.staffings) if pipelines else None
        try:
            with self._ending.turn:
                # An audit may have ended while the report was stored, or a seat have gone silent.
                if self._ending.fault or not all(signed) or self.roster.review() != review:
                    return False
                node.send(node.contracts.turn_window, job.id, closing, opening)
        except ContractError as refusal:
            self._note_refusal(job, refusal)
            return False
        self._refused_line_ups.clear()
        closed = f"closed window {job.current.round}, and " if job.current else ""
        _log.info("Job %d: %s%d replica(s) serve.", job.id, closed, len(pipelines))
        return True

    def _closing(self, job: JobState, window: AttemptState) -> WindowClosing:
        report, reasons = self.roster.audits.report(window)
        return WindowClosing(
            self._secret(window.round, window.attempt),
            job.terms.model,
            report,
            {seat: reason.verdict for seat, reason in reasons.items()},
            {seat: int(reason) for seat, reason in reasons.items()},
            self.tallies.usage_bps(job, window),
        )

    def _note_refusal(self, seen: JobState, refusal: ContractError) -> None:
        """Someone's call came first. The window is still open, and the next try allows for it."""
        job = self._node.job(seen.id)
        for pipeline in job.pipelines:
            if server := pipeline.server:
                self._refused_line_ups[server].add(pipeline.trainers)
                if len(self._refused_line_ups[server]) > MAX_LINE_UPS:
                    self._membership.refuse(server, "Kept a window from turning, by staffing anew.")
        if job is not seen:
            _log.info("Job %d: it changed just before its window turned. %s", job.id, refusal)
        elif refusal.name == "WrongStatus" and job.current:  # the close would end the job
            self.roster.withdraw_all()
        elif refusal.name != "TooEarly":  # this node's clock is ahead of the latest block's
            raise refusal

    def _is_over(self, window: AttemptState) -> bool:
        return self._watch.now() >= window.opened.timestamp + self._window_seconds

    def _is_last_call(self, job: JobState) -> bool:
        """It comes before the deadline would be extended, or the job be given up."""
        timeout = job.terms.judge_timeout if job.current else job.terms.hire_timeout
        margin = margin_seconds(job, timeout, self._node.contracts.safe_timeout)
        return self._watch.passed(job.deadline - 2 * margin)
