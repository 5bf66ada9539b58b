"""Acting before a job's deadline. In version 2 a job that expires costs its validator all fees."""

import logging
from collections.abc import Iterator
from functools import partial

from tdml.protocol.state import AttemptState, JobState, JobStatus
from tdml.protocol.terms import MAX_HOLD_SECONDS
from tdml_node.runtime.node import Duty, Node
from tdml_node.validator.ending import JobEnding

LEAST_MARGIN_SECONDS = 5.0
MAX_JUDGE_TIMEOUTS = 8
"""One attempt is judged for at most so many, or a validator that is stuck would hold a job up."""
_SPARE_EXTENSIONS = 2
"""The contracts allow one for each round, and so many more."""
_NOT_OPENED = "The validator could not open the next round in time."
NOT_JUDGED = "The validator could not finish its audits in time."

_log = logging.getLogger(__name__)


def margin_seconds(job: JobState, timeout: int, floor: int) -> float:
    """What is kept in hand for a call to be mined. `floor` is the least safe timeout."""
    if job.contracts_version == 1:
        return min(max(LEAST_MARGIN_SECONDS, floor / 2), timeout / 4)
    return min(timeout / 2, max(LEAST_MARGIN_SECONDS, floor / 2, timeout / 20))


def may_extend(job: JobState, *, keeping: int = 0) -> bool:
    """Whether the time to judge can be extended, and then `keeping` times more."""
    if job.contracts_version == 1 or not (job.current and job.current.sealed):
        return False
    # Beyond that, a seat that has resigned could wind the job up at the validator's cost.
    if job.deadline + job.terms.judge_timeout >= job.current.opened.timestamp + MAX_HOLD_SECONDS:
        return False
    allowed = job.extensions + keeping < job.terms.rounds + _SPARE_EXTENSIONS
    given_seconds = job.deadline - job.current.sealed.timestamp
    return allowed and given_seconds < (MAX_JUDGE_TIMEOUTS - keeping) * job.terms.judge_timeout


def opening_seconds(job: JobState) -> float:
    """How long an attempt waits for openings in all. A challenge brings time of its own."""
    terms = job.terms
    if job.contracts_version == 1:
        return terms.challenge_timeout
    return min(terms.challenge_timeout, terms.judge_timeout / 4)


def is_last_call(job: JobState, now: float, floor: int) -> bool:
    """Whether a sealed attempt must be closed now, or else be paid for by its validator."""
    if job.contracts_version == 1 or job.status is not JobStatus.JUDGING or may_extend(job):
        return False
    return now >= job.deadline - margin_seconds(job, job.terms.judge_timeout, floor)


def is_last_call_late(job: JobState, work: AttemptState, now: float, floor: int) -> bool:
    """The same for sealed late work."""
    margin = margin_seconds(job, job.terms.judge_timeout, floor)
    return now >= work.judge_deadline - margin and not awaits_answer(work, now)


def awaits_answer(work: AttemptState, now: float) -> bool:
    """Whether a challenge still runs. That of late work can, up to its deadline and beyond."""
    return any(each.answer is None and now < each.deadline + 1 for each in work.challenges.values())


def can_replay_more(job: JobState, now: float) -> bool:
    """Whether an earlier round can be replayed, and leave time for the audits that are due."""
    in_time = now + 2 * job.terms.round_timeout < job.deadline
    return in_time or may_extend(job, keeping=_SPARE_EXTENSIONS)


def can_replay_late(job: JobState, work: AttemptState, now: float) -> bool:
    """The same for late work. Its deadline cannot be extended, so a challenge must fit too."""
    return now + 2 * job.terms.round_timeout + job.terms.challenge_timeout < work.judge_deadline


class DeadlineKeeper:
    """It reads no store and uses no worker, so whatever holds the other duties up spares it."""

    def __init__(self, node: Node, ending: JobEnding) -> None:
        self._node, self._ending = node, ending

    def duties(self, job: JobState) -> Iterator[Duty]:
        if job.contracts_version == 1:
            return
        node, watch = self._node, self._node.watch
        timeout = job.terms.judge_timeout if job.current else job.terms.hire_timeout
        margin = margin_seconds(job, timeout, node.contracts.safe_timeout)
        if watch.now() < job.deadline - margin:
            return
        if job.status is JobStatus.TRAINING:
            if watch.passed(job.deadline - margin):
                yield "seal in time", partial(node.send, node.contracts.seal_round, job.id)
        elif may_extend(job):
            yield "extend the deadline", partial(self._extend, job)
        elif watch.passed(job.deadline - margin):
            yield "end it in time", partial(self._end, job, margin / 2)

    def _extend(self, seen: JobState) -> None:
        with self._ending.turn:
            if self._unmoved(seen):
                _log.warning("Job %d: taking more time for its audits.", seen.id)
                self._node.send(self._node.contracts.extend_deadline, seen.id)

    def _end(self, seen: JobState, wait_seconds: float) -> None:
        """The duty whose move it is has until half the margin is gone."""
        self._node.watch.wait(lambda: not self._unmoved(seen), wait_seconds)
        with self._ending.turn:
            if self._unmoved(seen):
                if seen.current:
                    self._ending.note_fault(NOT_JUDGED)
                else:
                    self._ending.abandon(_NOT_OPENED)

    def _unmoved(self, seen: JobState) -> bool:
        job = self._node.job(seen.id)
        same = (job.status, job.deadline) == (seen.status, seen.deadline)
        return same and job.validator == seen.validator
