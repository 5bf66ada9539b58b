"""The benchmark's results as Markdown tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from statistics import fmean, median
from typing import TypeVar

from msgspec import structs

from benchmarks.byzantine.audits import Catch
from benchmarks.byzantine.league import ATTACKS, PARTIAL, WHOLE, Run, Tally
from benchmarks.byzantine.scenario import SPLITS
from benchmarks.byzantine.screening import Screened, Screening
from tdml.protocol.terms import Verdict

T = TypeVar("T")
Result = Run | Catch | Screened | Screening

DEFENCES = ("mean", "top-k", "paper", "tdml")


def pick(results: Iterable[Result], kind: type[T], **wanted: object) -> list[T]:
    return [
        each
        for each in results
        if isinstance(each, kind) and all(getattr(each, k) == v for k, v in wanted.items())
    ]


def total(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*map(structs.astuple, tallies), strict=True)))


def clean_twin(results: Sequence[Result], run: Run) -> Run:
    """The same defence, shards and seed without attackers."""
    [twin] = pick(results, Run, defence=run.defence, split=run.split, seed=run.seed, attack=None)
    return twin


def points_lost(results: Sequence[Result], runs: Iterable[Run]) -> list[float]:
    return [100 * (clean_twin(results, run).accuracy - run.accuracy) for run in runs]


def print_tables(results: Sequence[Result]) -> None:
    for hostile, split in product((3, 6), SPLITS):
        _defences(results, split, hostile)
    _honest_seats(results)
    _catches(results)
    print_harm(results)
    _screening(results)


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def _percent(shares: Iterable[float]) -> str:
    return f"{100 * fmean(shares):.1f}"


def _convictions(runs: Sequence[Run]) -> str:
    rounds = [round for run in runs for round in run.convicted_in]
    seats = sum(run.hostile for run in runs)
    return f"{len(rounds)}/{seats} in {fmean(rounds):.1f}" if rounds else "none"


def _defences(results: Sequence[Result], split: str, hostile: int) -> None:
    seeds, rows = {run.seed for run in pick(results, Run, split=split, hostile=hostile)}, []
    for attack in (None, *ATTACKS):
        runs = pick(results, Run, split=split, attack=attack, hostile=hostile if attack else 0)
        by = {d: [r for r in runs if r.defence == d and r.seed in seeds] for d in DEFENCES}
        if not all(by.values()):
            continue
        scores = [
            f"{_percent(r.accuracy for r in by[d])} / {_percent(r.backdoor for r in by[d])}"
            for d in DEFENCES
        ]
        slashed = " / ".join(str(sum(r.honest_slashed for r in by[d])) for d in DEFENCES[2:])
        convicted = [_convictions(by[defence]) for defence in DEFENCES[2:]]
        cost = _percent(run.audit_cost for run in by["tdml"])
        rows.append([f"`{attack}`" if attack else "none", *scores, *convicted, slashed, cost])
    header = ["Attack", "Mean", "Top-k", "Paper", "TDML", "Paper convicts", "TDML convicts"]
    _table(
        f"{hostile} of 10 hostile, {split} shards: accuracy / backdoor success, %",
        [*header, "Honest slashed: paper / TDML", "Audit cost, %"],
        rows,
    )


def _honest_seats(results: Sequence[Result]) -> None:
    rows = []
    for split in SPLITS:
        for label, tallies in (
            ("TDML", [run.fresh for run in pick(results, Run, defence="tdml", split=split)]),
            ("TDML, screened", [each.honest for each in pick(results, Screened, split=split)]),
            ("Paper", [run.fresh for run in pick(results, Run, defence="paper", split=split)]),
        ):
            seats = total(tallies)
            suspected = "n/a" if label == "Paper" else seats.suspected
            rows.append([label, split, seats.seat_rounds, suspected, seats.unpaid, seats.slashed])
    header = ["Defence", "Shards", "Seat-rounds", "Suspected", "Unpaid", "Slashed"]
    _table("Honest seats", header, rows)


def _catches(results: Sequence[Result]) -> None:
    rows = []
    for attack in PARTIAL:
        catches, cells = pick(results, Catch, attack=attack), []
        for rate in (0.1, 0.3, 1):
            found = pick(catches, Catch, audit_rate=rate)
            caught, trials = sum(c.caught for c in found), sum(c.trials for c in found)
            cells.append(f"{caught}/{trials} ({found[0].predicted:.0%})" if found else "")
        runs = pick(results, Run, defence="tdml", attack=attack)
        caught = sum(len(run.convicted_in) for run in runs)
        played = f"{caught}/{sum(run.hostile_seat_rounds for run in runs)}"
        rows.append([f"`{attack}`", PARTIAL[attack], *cells, played])
    header = ["Attack", "Forged segments", "Draw alone, rate 0.1", "Draw alone, rate 0.3"]
    header += ["Judge, rate 1", "Judge, rate 0.1"]
    _table("Partial forgeries: seat-rounds caught (and the formula's chance)", header, rows)


def print_harm(results: Sequence[Result]) -> None:
    rows = []
    for attack, hostile, split in product((None, *PARTIAL), (0, 3, 6), SPLITS):
        wanted = {"attack": attack, "hostile": hostile, "split": split}
        if runs := pick(results, Run, defence="tdml", **wanted):
            rows.append(
                [
                    *(f"`{attack}`" if attack else "none", hostile, split),
                    _convictions(runs),
                    f"{fmean(run.hostile_aggregated for run in runs):.1f}",
                    f"{fmean(run.rounds_undone for run in runs):.1f}",
                    _percent(run.audit_cost for run in runs),
                    f"{max(points_lost(results, runs)):.1f}",
                    f"{100 * max(run.peak_backdoor for run in runs):.1f}",
                    f"{100 * max(run.backdoor for run in runs):.1f}",
                ]
            )
    header = ["Attack", "Hostile", "Shards", "Convicted", "Forged updates aggregated, a run"]
    header += ["Rounds undone, a run", "Audit cost, %"]
    header += ["Points lost, worst run", "Backdoor %, worst round", "Backdoor %, worst end"]
    _table("Harm before conviction, and after rollback", header, rows)


def _screening(results: Sequence[Result]) -> None:
    rows = []
    for attack in (*WHOLE, *PARTIAL):
        seats = Counter(v for s in pick(results, Screening, attack=attack) for v in s.verdicts)
        kinds = (Verdict.UNVERIFIED, Verdict.OUTRANKED, Verdict.ACCEPTED, Verdict.FRAUD)
        rows.append([f"`{attack}`", *(seats[kind] for kind in kinds)])
    header = ["Attack", "Kept out, unpaid", "Outranked, paid", "Aggregated, paid", "Slashed"]
    _table("Screening: hostile seat-rounds", header, rows)
    if drifts := [gap for each in pick(results, Screened) for gap in each.drifts]:
        print(
            f"\nHonest drift over {len(drifts)} segments: {sum(gap > 0 for gap in drifts)} above "
            f"zero, median {median(drifts):.1g}, largest {max(drifts):.2g}."
        )
