"""The validator's CPU time as a share of the trainers', with AdamW and the default audit rate."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from benchmarks.speed import harness
from benchmarks.speed.harness import Timeline
from benchmarks.speed.outcomes import Figure, Outcome
from benchmarks.speed.workload import Workload
from tdml.proof.schemes import scheme_named
from tdml_client import Job

_SEGMENTS = Workload("medium", rounds=4, steps_per_round=100, batch_size=32, lr=1e-4)
_ROUNDS = replace(_SEGMENTS, rounds=14, compression="sparse")

Facts = dict[str, float]


def measure(repeats: int) -> Outcome:
    """The draw of whole rounds is random, so every run counts, and its luck is reported."""
    segments = [harness.run("metered_roles", _SEGMENTS, ["segments"]) for _ in range(repeats)]
    whole = [harness.run("metered_roles", _ROUNDS, ["rounds"]) for _ in range(repeats)]
    by_segment, by_round = ([r for run in runs for r in _warm(run)] for runs in (segments, whole))
    figures = [
        _share('Validator CPU / trainers\', audit="segments"', by_segment),
        Figure("  suspects", _total(by_segment, "suspects"), ""),
        _share('Validator CPU / trainers\', audit="rounds", sparse', by_round),
        *_luck(by_round),
    ]
    return Outcome(figures, [*segments, *whole])


def _warm(run: Timeline) -> list[Facts]:
    """Each round's CPU seconds and audits.

    The first round has the start-up in it. Trainers begin a round before the one before has
    closed, so the last has less than a round of their work.
    """
    clocks, audits = ([m.facts for m in run.marks if m.name == n] for n in ("round", "report"))
    spent = [{role: now[role] - then[role] for role in now} for then, now in pairwise(clocks)]
    return [seconds | audited for seconds, audited in zip(spent, audits[1:], strict=True)][:-1]


def _total(rounds: list[Facts], name: str) -> float:
    return sum(each[name] for each in rounds)


def _share(name: str, rounds: list[Facts]) -> Figure:
    percent = 100 * _total(rounds, "validator") / _total(rounds, "trainer")
    return Figure(name, percent, "%")


def _luck(rounds: list[Facts]) -> Iterator[Figure]:
    scheme, worked = scheme_named("rounds"), len(rounds) * _ROUNDS.pipelines
    mean = worked * scheme.replayed_share(Job.audit_rate, 1, scheme.state_interval(Job.audit_rate))
    replayed, drawn = _total(rounds, "replayed"), _total(rounds, "drawn")
    yield Figure(f"  of {worked} pipelines' rounds: drawn", drawn, "")
    yield Figure("  drawn on average", mean, "")
    yield Figure("  suspects", _total(rounds, "suspects"), "")
    trained = _total(rounds, "trainer") / len(rounds)
    yield Figure("  the trainers' CPU in a round", trained, "s")
    if not (quiet := [each["validator"] for each in rounds if not each["replayed"]]):
        return
    yield Figure("  the validator's in a round with no replay", fmean(quiet), "s")
    if replayed:
        replay = (_total(rounds, "validator") - len(rounds) * fmean(quiet)) / replayed
        yield Figure("  and for each replay", replay, "s")
        usual = _total(rounds, "validator") + (mean - drawn) * replay
        percent = 100 * usual / _total(rounds, "trainer")
        yield Figure("  the share, had the draw been average", percent, "%")
