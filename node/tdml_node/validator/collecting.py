"""Waiting for an attempt's commitments, sealing it, and waiting for its updates."""

import math
from functools import partial

from tdml.judging.judge import Judge
from tdml.protocol.state import AttemptState, EndReason
from tdml_node.runtime.node import Node
from tdml_node.validator.local_faults import LostBlobError
from tdml_node.validator.quorum import Quorum
from tdml_node.validator.repair import JobRepair
from tdml_node.validator.uploads import RoundUploads

_TICK_SECONDS = 0.5
_STILL_RESTORING = "The validator's disk has lost a blob, and it was not restored in time."


def collect(
    node: Node,
    uploads: RoundUploads,
    repair: JobRepair,
    judge: Judge | None = None,
    quorum: Quorum | None = None,
) -> AttemptState | None:
    """The sealed attempt or late work, or None if the job ends or changes hands meanwhile."""
    watch, number = node.watch, uploads.context.job
    terms = node.job(number).terms

    def look() -> object:
        scored = judge.scored if judge and quorum else 0
        return uploads.current(), node.job(number).stopping, len(uploads.deliveries()), scored

    def changed(seen: object) -> bool:
        return look() != seen

    while attempt := uploads.current():
        stopping, deliveries = node.job(number).stopping, uploads.deliveries()
        if judge:
            judge.look_at(deliveries, watch.notify)
        seen = attempt, stopping, len(deliveries), judge.scored if judge and quorum else 0
        deadline, window = attempt.commit_deadline + 1.0, float(terms.round_timeout)
        if attempt.sealed:
            window /= 2
            deadline = max(deadline, attempt.sealed.timestamp + window)
            if set(attempt.commitments) <= set(deliveries):
                return attempt
        elif stopping is EndReason.ABANDONED and not attempt.late:
            _seal(node, number, attempt)
            continue
        enough = quorum.waits_until(attempt, deliveries) if quorum else math.inf
        if quorum and watch.now() >= enough:
            quorum.go_on(attempt, deliveries)
            continue
        # Seats can do nothing without this node, so after its lapse their time starts afresh.
        halfway = attempt.judge_deadline - terms.judge_timeout / 2
        if not (pressed := watch.now() > halfway):
            deadline = max(deadline, repair.delayed_until + window)
        # Or seats could commit at once, deliver nothing, and use up the time for judging.
        if attempt.sealed and node.job(number).contracts_version > 1:
            deadline = min(deadline, halfway)
        if repair.fatal:
            raise LostBlobError(repair.fatal)
        if watch.passed(deadline, None if pressed else window):
            if repair.restoring:
                raise LostBlobError(_STILL_RESTORING)
            if attempt.sealed:
                uploads.refresh_all()
                return attempt
            _seal(node, number, attempt)
            continue
        until = min(enough, max(deadline, watch.now() + _TICK_SECONDS))
        watch.wait(partial(changed, seen), until=until)
    return None


def _seal(node: Node, job: int, attempt: AttemptState) -> None:
    if attempt.late:
        node.send(node.contracts.seal_late, job, attempt.pipelines[0].index)
    else:
        node.send(node.contracts.seal_round, job)
