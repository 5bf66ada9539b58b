"""Telling a job's story: each round as it closes, who cheated, and where the money went."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby

from rich.text import Text

from tdml.core.units import ETHER
from tdml.protocol.appeal_text import describe_appeal, describe_appeal_cost
from tdml.protocol.state import JobState
from tdml.protocol.summary.modes import seat_label, words_of
from tdml.protocol.summary.penalties import OnAppeal, on_appeal
from tdml_client.cli.screen import Screen, count, money_column, short, table
from tdml_client.results import Result, Round, SeatResult, describe_rollback
from tdml_client.run import Run

_STYLES = {"accepted": "green", "outranked": "cyan", "fraud": "bold red"}
_ROUTINE = ("accepted", "outranked")
_ON_APPEAL: dict[OnAppeal | None, str] = {
    "pending": "{} (under appeal)",
    "cleared": "cleared on appeal",
    "convicted": "fraud (found on appeal)",
}


def follow(screen: Screen, run: Run) -> Result:
    rounds: list[Round] = []
    for each in run.follow(retries=True):
        show_round(screen, each, run._job)
        rounds.append(each)
    with screen.busy("Settling, once the time for appeals is over"):
        result = run._result(None, progress=False, with_model=False)
    if run._job.late_history:  # which was pending as its round was shown
        rounds = run._history.closed(run._job)
    _show_books(screen, result, rounds, run._job)
    if result.round != len(result.rounds):
        screen.say(("The job keeps the model of round ", "bold"), (str(result.round), "bold"))
    if result.epsilon is not None:
        screen.say(
            ("Privacy spent", "bold"), f"  epsilon {result.epsilon:.4g} at delta {result.delta:g}"
        )
    return result


def show_round(screen: Screen, each: Round, job: JobState) -> None:
    attempt, words = f", attempt {each.attempt}" if each.attempt > 1 else "", words_of(job)
    scores = "" if each.train_loss is None else f"  training loss {each.train_loss:.4f}"
    scores += "" if each.loss is None else f"  validation loss {each.loss:.4f}"
    if each.accuracy is not None and "accuracy" not in each.metrics:
        scores += f"  accuracy {each.accuracy:.1%}"
    scores += "".join(f"  {name} {value:.4g}" for name, value in each.metrics.items())
    screen.say()
    if each.rollback:
        news = (f"  rolled back. {describe_rollback(each)}", "bold red")
    elif each.advanced:
        news = (scores + "  (undone by a rollback)" * each.undone, "")
    else:
        news = (
            f"  gave no usable {words.update}" + "; the model is unchanged" * words.trains,
            "yellow",
        )
    screen.say((f"Round {each.number}{attempt}", "bold"), news)
    _show_seats(screen, each, job)


def _show_seats(screen: Screen, each: Round, job: JobState) -> None:
    scored = any((seat.score, seat.divergence) != (None, None) for seat in each.seats)
    measures = (">loss", ">divergence") if scored else ()
    rows, notes = table(f">{words_of(job).pipeline}", "seat", "node", *measures, "verdict"), []
    for seat in each.seats:
        appealed = _on_appeal(job, each, seat.address)
        verdict = _ON_APPEAL.get(appealed, "{}").format(seat.verdict)
        style = _STYLES.get(verdict.partition(" ")[0], "yellow")
        if seat.verdict not in _ROUTINE and appealed != "cleared":
            notes.append((f"  {short(seat.address)} ", (verdict, style), f": {seat.reason}"))
        elif seat.stage is None and verdict in _ROUTINE and not job.terms.servers_commit:
            continue  # a server that only relayed has nothing to show
        trainers = {e.stage for e in each.seats if e.pipeline == seat.pipeline} - {None}
        figures = (
            "" if seat.score is None else f"{seat.score:#.4g}",
            "" if seat.divergence is None else f"{seat.divergence:.1f}",
        )
        label = seat_label(job, seat.pipeline, seat.stage, len(trainers))
        place = str(seat.pipeline), label, short(seat.address)
        rows.add_row(*place, *figures[: len(measures)], Text(verdict, style))
    screen.show(rows)
    for note in notes:
        screen.say(*note)


def _on_appeal(job: JobState, each: Round, seat: str) -> OnAppeal | None:
    """A seat that a round lost in an earlier attempt is shown with its verdict of then."""
    for work in job.work_of(seat) if job.appeals else ():
        if work.round == each.number and work.attempt <= each.attempt:
            return on_appeal(job, work, seat)
    return None


def _roles(job: JobState) -> dict[str, str]:
    """Whoever else a job pays or slashes has sat on one of its panels."""
    seats = (seat for each in (*job.past_work, *job.open_work) for seat in each.seats)
    roles = {seat.address: seat.role.value for seat in seats}
    roles |= {job.client: "client", job.terms.validator: "validator"}
    return roles | ({job.terms.standby: "standby"} if job.terms.standby else {})


def _show_books(screen: Screen, result: Result, rounds: Sequence[Round], job: JobState) -> None:
    seats: dict[str, list[SeatResult]] = {}
    for _, attempts in groupby(rounds, lambda each: each.number):
        for seat in list(attempts)[-1].seats:  # a round's last attempt has them all
            seats.setdefault(seat.address, []).append(seat)
    known, currency = _roles(job), job.currency
    everyone = (*seats, *result.payouts, *result.compensation, *result.slashed)
    roles = {address: known.get(address, "panel") for address in everyone}
    addresses = sorted(roles, key=lambda address: roles[address])
    sources = {">paid": result.payouts}
    if from_bonds := sum(result.compensation.values()):
        sources[">from bonds"] = result.compensation
    columns = [
        money_column([amounts.get(address, 0) for address in addresses], currency)
        for amounts in sources.values()
    ]
    books = table("node", "role", *sources, "verdicts")
    for address, *cells in zip(addresses, *columns, strict=True):
        verdicts = Counter(seat.verdict for seat in seats.get(address, ()))
        books.add_row(
            short(address),
            roles[address],
            *cells,
            ", ".join(f"{times} {verdict}" for verdict, times in verdicts.items()),
            style="red" if address in result.slashed else None,
        )
    screen.say()
    screen.say(("Settlement", "bold"), f"  {result.status}, {count(len(result.rounds), 'round')}")
    screen.show(books)
    unit = "wei" if currency is ETHER else "unit"
    units, paid = unit + "s" * (currency is not ETHER), result.cost
    screen.say()
    for label, wei in (("  paid", paid), ("+ refund", result.refund), ("  budget", result.budget)):
        screen.say(f"  {label:9}{wei:>32,} {units}")
    if gap := result.budget - paid - result.refund:
        screen.say((f"The books are out by {gap:,} {units}.", "bold red"))
    else:
        screen.say((f"The books balance to the {unit}.", "green"))
    if from_bonds:
        screen.say(f"Bonds paid {currency.format(from_bonds)} more, apart from the budget.")
    for appeal in job.appeals:
        screen.say(f"{describe_appeal(job, appeal)} {describe_appeal_cost(job, appeal)}".rstrip())
    for address, wei in result.slashed.items():
        screen.say(
            (f"Slashed: {roles[address]} {address}", "bold red"),
            f", by {currency.format(wei)} of its bond.",
        )


def round_document(each: Round) -> dict[str, object]:
    """Wei are decimal strings, here and below: a JSON reader may round a large number."""
    seats = [asdict(seat) | {"wage": str(seat.wage)} for seat in each.seats]
    return asdict(each) | {"seats": seats, "verdicts": each.verdicts}


def result_document(job_id: int, result: Result) -> dict[str, object]:
    return {
        "job": job_id,
        "status": result.status,
        "digest": result.digest,
        "round": result.round,
        "rounds": [round_document(each) for each in result.rounds],
        "budget": str(result.budget),
        "payouts": {address: str(wei) for address, wei in result.payouts.items()},
        "slashed": {address: str(wei) for address, wei in result.slashed.items()},
        "compensation": {address: str(wei) for address, wei in result.compensation.items()},
        "refund": str(result.refund),
        **({} if result.epsilon is None else {"epsilon": result.epsilon, "delta": result.delta}),
    }
