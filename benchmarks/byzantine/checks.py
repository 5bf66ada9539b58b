"""What the benchmark must show, checked against its results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.byzantine.audits import Catch
from benchmarks.byzantine.league import ATTACKS, ONE_SEGMENT, PARTIAL, WHOLE, Run
from benchmarks.byzantine.scenario import SPLITS
from benchmarks.byzantine.screening import Screened
from benchmarks.byzantine.tables import Result, pick, points_lost, total

LEAST_SEAT_ROUNDS = 2000
SIGNIFICANCE = 0.01
"""A count of catches falls short of the formula if chance gives so few less often than this."""
MOST_POINTS_LOST = 1.0
MOST_BACKDOOR = 0.05
REAL_BACKDOOR = 0.8


@dataclass(frozen=True)
class Check:
    claim: str
    passed: bool
    found: str


def check_all(results: Sequence[Result]) -> list[Check]:
    return [*_honest(results), *_caught(results), *_unharmed(results), *check_one_segment(results)]


def check_one_segment(results: Sequence[Result]) -> list[Check]:
    runs = [run for run in pick(results, Run, defence="tdml") if run.attack in ONE_SEGMENT]
    worst, honest = max(run.backdoor for run in runs), total(run.fresh for run in runs)
    return [
        Check(
            "a backdoor in one segment ends at 5% or less",
            worst <= MOST_BACKDOOR,
            f"at most {worst:.1%} in {len(runs)} runs",
        ),
        Check(
            "no honest seat pays for a rollback",
            not honest.unpaid,
            f"{honest.unpaid} unpaid in {honest.seat_rounds} seat-rounds",
        ),
    ]


def _honest(results: Sequence[Result]) -> Iterator[Check]:
    exact = total(run.fresh for run in pick(results, Run, defence="tdml"))
    screened = total(each.honest for each in pick(results, Screened))
    for claim, seats, passed in (
        (
            "no honest seat is slashed or unpaid",
            exact,
            exact.seat_rounds >= LEAST_SEAT_ROUNDS and not exact.unpaid,
        ),
        ("screening slashes none", screened, screened.seat_rounds > 0 and not screened.slashed),
    ):
        found = f"{seats.slashed} slashed, {seats.unpaid} unpaid in {seats.seat_rounds} seat-rounds"
        yield Check(claim, passed, found)


def _caught(results: Sequence[Result]) -> Iterator[Check]:
    runs = [run for run in pick(results, Run, defence="tdml") if run.attack in WHOLE]
    first, seats = sum(r.convicted_in.count(1) for r in runs), sum(r.hostile for r in runs)
    claim = "a wholly forged trace is convicted in its first round"
    yield Check(claim, 0 < first == seats, f"{first} of {seats}")

    counts = [(c.caught, c.trials, c.predicted) for c in pick(results, Catch) if c.audit_rate < 1]
    for attack in PARTIAL:
        runs = pick(results, Run, defence="tdml", attack=attack)
        caught = sum(len(run.convicted_in) for run in runs)
        for draw in pick(results, Catch, attack=attack, audit_rate=0.1):
            counts.append((caught, sum(run.hostile_seat_rounds for run in runs), draw.predicted))
    lowest = min((_chance_of_so_few(*count) for count in counts), default=0)
    claim = "partial forgeries are caught as often as the formula says"
    yield Check(claim, lowest > SIGNIFICANCE, f"lowest p of {len(counts)} counts: {lowest:.2f}")

    full = pick(results, Catch, audit_rate=1)
    caught, trials = sum(each.caught for each in full), sum(each.trials for each in full)
    yield Check("audit_rate=1 catches every one", 0 < caught == trials, f"{caught} of {trials}")


def _chance_of_so_few(caught: int, trials: int, chance: float) -> float:
    return sum(
        math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k) for k in range(caught + 1)
    )


def _unharmed(results: Sequence[Result]) -> Iterator[Check]:
    for split in SPLITS:
        runs = pick(results, Run, defence="tdml", hostile=3, split=split)
        lost = {a: fmean(points_lost(results, pick(runs, Run, attack=a))) for a in ATTACKS}
        harmful = [attack for attack in lost if lost[attack] > MOST_POINTS_LOST]
        worst = ", ".join(f"{a} {lost[a]:.2f}" for a in harmful or [max(lost, key=lost.get)])
        found = f"mean of seeds: {worst}; worst run: {max(points_lost(results, runs)):.2f}"
        yield Check(f"3 hostile cost at most 1 point on {split} shards", not harmful, found)
    plain, judged = (
        [run.backdoor for run in pick(results, Run, defence=name, hostile=3, attack="backdoor")]
        for name in ("mean", "tdml")
    )
    claim = "the backdoor works against plain averaging"
    yield Check(claim, min(plain) > REAL_BACKDOOR, f"at least {min(plain):.1%}")
    claim = "wholly forged by 3 seats, it succeeds under 5% against TDML"
    yield Check(claim, max(judged) < MOST_BACKDOOR, f"at most {max(judged):.1%}")
