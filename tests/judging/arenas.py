"""Small jobs in the robustness benchmark's in-memory arena, each prepared once."""

import copy
import threading
from contextlib import closing
from functools import cache
from unittest.mock import patch

from msgspec import structs

from benchmarks.byzantine.arena import STAMP, Arena, Attempt
from tdml.judging.attempt_audit import AttemptAudit
from tdml.judging.audit import Auditor
from tdml.judging.judge import Judge
from tdml.judging.review import Review
from tdml.proof.trace import Numerics
from tdml.training.parts import Snapshot, read_parts
from tests.end_to_end.jobs import small_job


@cache
def _prepared(stages, pipelines):
    top_k = min(pipelines, 3)
    return Arena(small_job(stages=stages, pipelines=pipelines, top_k=top_k, audit_rate=0.25))


def arena(stages=1, pipelines=4, **notice):
    """Four segments of one step, one of them audited. By default the top 3 are kept."""
    changed = copy.copy(_prepared(stages, pipelines))
    changed.notice = structs.replace(changed.notice, **notice)
    return changed


def three_stages(**notice):
    return arena(stages=3, pipelines=1, **notice)


def played(where, attacks=None, *, stage=0, seed=0, absent=(), numerics=None):
    """An attempt that waits for its judge. `attacks` maps pipelines to names; cheats collude."""
    attempt, attacks, peers = Attempt(where, seed=seed), attacks or {}, []
    for pipeline in where.pipelines:
        if pipeline not in attacks and pipeline not in absent:
            attempt.hand_in(pipeline, work := attempt.train(pipeline, numerics=numerics))
            peers.append(where.change(work.deliveries[stage].update.parts, work.blobs))
    for pipeline, attack in attacks.items():
        work = attempt.train(pipeline, attack, stage=stage, peers=peers, numerics=numerics)
        attempt.hand_in(pipeline, work)
    return attempt


def play(attempt, attacks=None, stage=0):
    """Train and hand in every pipeline of an attempt."""
    for pipeline in attempt.arena.pipelines:
        attack = (attacks or {}).get(pipeline)
        attempt.hand_in(pipeline, attempt.train(pipeline, attack, stage=stage))
    return attempt


def after(attempt):
    return attempt.following(attempt.judge())


def judge_unfinished(attempt, stuck):
    """The report if time is up once all audits have ended, but for those of the `stuck` seats."""
    attempt.amend(sealed=STAMP)
    context, audit, go_on = attempt.context, AttemptAudit._audit, threading.Event()
    inputs = context.attempt, attempt.deliveries, attempt.trainers, {}

    def slow(self, seat, *arguments):
        if seat.address in stuck:
            go_on.wait()
        return audit(self, seat, *arguments)

    judge = Judge(context, attempt.secret, attempt.arena.executor)
    with closing(judge), patch.object(AttemptAudit, "_audit", slow):
        (deciding := threading.Thread(target=judge.decide, args=inputs)).start()
        ending = attempt.deliveries.keys() - stuck
        while deciding.is_alive():
            if judge._auditing and judge._auditing.finished().keys() >= ending:
                break
            deciding.join(0.01)
        try:
            return judge.decide_unfinished(*inputs)
        finally:
            go_on.set()
            deciding.join()


def auditor_of(attempt):
    return Auditor(attempt.context, attempt.deliveries, attempt.arena.executor, attempt.trainers)


def review_of(attempt, report):
    """A panel's, which has only what the validator must keep, and no trainer to ask."""
    context, earlier = attempt.close(report).context, attempt.trainers.earlier_round
    return Review(context, report, attempt.arena.executor, earlier)


def weights(where, model):
    return read_parts(where.spec.parts, Snapshot.read(model, where.models), where.models)


def foreign(where):
    """Arithmetic that the judge cannot reproduce."""
    own = where.numerics(0, 0)
    return Numerics(structs.replace(own.profile, instructions="riscv64"), own.probe)


def findings(attempt, report):
    """The trainers', by pipeline and then stage."""
    return [report.finding(seat.address) for seat in attempt.context.workers]


def reasons(attempt, report=None):
    return [finding.reason for finding in findings(attempt, report or attempt.judge())]
