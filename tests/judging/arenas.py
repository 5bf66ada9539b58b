"""Small jobs in the robustness benchmark's in-memory arena, each prepared once."""

import copy
from functools import cache

from msgspec import structs

from benchmarks.byzantine.arena import Arena, Attempt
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


def findings(attempt, report):
    """The trainers', by pipeline and then stage."""
    return [report.finding(seat.address) for seat in attempt.context.workers]


def reasons(attempt, report=None):
    return [finding.reason for finding in findings(attempt, report or attempt.judge())]
