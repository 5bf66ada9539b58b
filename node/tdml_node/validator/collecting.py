"""Waiting for an attempt's commitments, sealing it, and waiting for its updates."""

from functools import partial

from tdml.chain.watch import GRACE_SECONDS
from tdml.judging.judge import Judge
from tdml.protocol.state import AttemptState, EndReason
from tdml_node.runtime.node import Node
from tdml_node.validator.local_faults import LostBlobError
from tdml_node.validator.repair import JobRepair
from tdml_node.validator.uploads import RoundUploads

_TICK_SECONDS = 0.5
_STILL_RESTORING = "The validator's disk has lost a blob, and it was not restored in time."


def collect(
    node: Node, uploads: RoundUploads, judge: Judge, repair: JobRepair
) -> AttemptState | None:
    """The sealed attempt, or None if the job ends or changes hands meanwhile."""
    watch, number = node.watch, uploads.context.job
    terms = node.job(number).terms

    def look() -> object:
        job = node.job(number)
        return job.current, job.stopping, len(uploads.deliveries())

    def changed(seen: object) -> bool:
        return look() != seen

    while attempt := uploads.current():
        stopping, deliveries = node.job(number).stopping, uploads.deliveries()
        judge.look_at(deliveries)
        deadline, window = attempt.commit_deadline + 1.0, float(terms.round_timeout)
        if attempt.sealed:
            window /= 2
            deadline = max(deadline, attempt.sealed.timestamp + window)
            if set(attempt.commitments) <= set(deliveries):
                return attempt
        elif stopping is EndReason.ABANDONED:
            node.send(node.contracts.seal_round, number)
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
        if watch.passed(deadline, GRACE_SECONDS if pressed else window):
            if repair.restoring:
                raise LostBlobError(_STILL_RESTORING)
            if attempt.sealed:
                uploads.refresh_all()
                return attempt
            node.send(node.contracts.seal_round, number)
            continue
        seen = attempt, stopping, len(deliveries)
        watch.wait(partial(changed, seen), until=max(deadline, watch.now() + _TICK_SECONDS))
    return None
