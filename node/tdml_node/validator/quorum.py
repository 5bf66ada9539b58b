"""When an attempt that has its quorum stops waiting, and which pipelines it goes on without."""

import logging
import math
from collections.abc import Callable

from tdml.core import Digest
from tdml.judging.context import Deliveries
from tdml.judging.judge import Judge
from tdml.protocol.state import AttemptState, JobState, PipelineState
from tdml_node.runtime.node import Node

GRACE_SHARE = 0.15
"""Of the time that the quorum took, how much longer the others get."""
LEAST_GRACE_SECONDS = 1.0
_BLOCKS_IN_FLOOR = 20
"""The floor of a deployment's deadlines is 25 blocks, so this part of it outlasts one."""
_FAR_BEHIND = 3
"""A pipeline that was last late by more attempts than this gets no grace."""

_log = logging.getLogger(__name__)


class Quorum:
    """Serves one attempt. Only a whole update that is finite and unsuspected counts."""

    def __init__(self, node: Node, job: int, judge: Judge, hash_for: Callable[[int], Digest]):
        """`hash_for` gives the hash of the secret for a pipeline's late work."""
        self._node, self._id, self._judge, self._hash_for = node, job, judge, hash_for
        self._delivered_at: dict[int, float] = {}

    def waits_until(self, attempt: AttemptState, deliveries: Deliveries) -> float:
        """By the chain's clock, and for ever while there is no quorum."""
        job, now = self._node.job(self._id), self._node.watch.now()
        for pipeline in attempt.pipelines:
            if _has_delivered(pipeline, deliveries):
                self._delivered_at.setdefault(pipeline.index, now)
        quorum = job.terms.quorum
        # A challenge is from before a restart, and the contracts hold its seat to this attempt.
        if len(self._delivered_at) < quorum or attempt.challenges:
            return math.inf
        usable = self._judge.unsuspected(deliveries).intersection(self._delivered_at)
        if len(usable) < quorum:
            return math.inf
        reached = sorted(self._delivered_at[index] for index in usable)[quorum - 1]
        return reached + self._grace_seconds(job, attempt, reached)

    def go_on(self, attempt: AttemptState, deliveries: Deliveries) -> None:
        late = [each.index for each in attempt.pipelines if not _has_delivered(each, deliveries)]
        _log.info("Job %d: round %d goes on without pipelines %s.", self._id, attempt.round, late)
        hashes = {index: self._hash_for(index) for index in late}
        self._node.send(self._node.contracts.declare_quorum, self._id, hashes)

    def _grace_seconds(self, job: JobState, attempt: AttemptState, reached: float) -> float:
        hopeful = [
            pipeline.index
            for pipeline in attempt.pipelines
            if pipeline.index not in self._delivered_at or pipeline.server not in attempt.delivered
            if attempts_missed(job, pipeline) <= _FAR_BEHIND
        ]
        if not hopeful:
            return 0.0
        block_seconds = self._node.contracts.min_timeout / _BLOCKS_IN_FLOOR
        share_seconds = GRACE_SHARE * (reached - attempt.opened.timestamp)
        grace_seconds = max(LEAST_GRACE_SECONDS, block_seconds, share_seconds)
        # The others began while the last round was judged. Without that time, a pipeline that
        # was late once would be late for good.
        last = job.history[-1] if job.history else None
        if last and last.sealed and last.outcome and not all(map(last.pipeline, hopeful)):
            grace_seconds += last.outcome.at.timestamp - last.sealed.timestamp
        return grace_seconds


def attempts_missed(job: JobState, pipeline: PipelineState) -> int:
    """How many closed without a pipeline while it did its last work: none unless that was late."""
    work = next(job.work_of(pipeline.trainers[0] or ""), None)
    if work is None or not work.late:
        return 0
    return sum(work.late_event < each.over_event < work.over_event for each in job.history)


def would_delay_the_end(job: JobState, pipeline: PipelineState) -> bool:
    """Whether, as slow as it last was, it would finish over a round after the job's last."""
    return attempts_missed(job, pipeline) > job.terms.rounds - job.rounds_done + 1


def _has_delivered(pipeline: PipelineState, deliveries: Deliveries) -> bool:
    return all(trainer in deliveries for trainer in pipeline.trainers)
