"""What still stands of a job once its appeals are counted. All of it follows from the chain."""

from collections import Counter

from tdml.core import Digest, Record
from tdml.protocol.state import AppealState, AttemptState, JobState, Seat
from tdml.protocol.terms import Role, Ruling, Terms, Verdict
from tdml.wallet import Address


class Taint(Record, frozen=True):
    """An update in the model, from a seat that was convicted afterwards."""

    round: int
    seat: Address
    proven: bool
    """Whether the conviction is for this very update."""


def successful_appeal(
    job: JobState, attempt: AttemptState, subject: Address | None
) -> AppealState | None:
    """The appeal that went against the validator on a seat's verdict or, with None, the model."""
    disputed = attempt.round, attempt.attempt, subject
    for appeal in job.appeals:
        won = appeal.ruling in (Ruling.RESTORED, Ruling.OVERTURNED)
        if won and (appeal.round, appeal.attempt, appeal.subject) == disputed:
            return appeal
    return None


def discredited(job: JobState) -> AttemptState | None:
    """The first attempt whose aggregate fell on appeal. Every later model descends from it."""
    return next((each for each in job.history if successful_appeal(job, each, None)), None)


def good_attempts(job: JobState) -> list[AttemptState]:
    """The closed attempts that led to `good_model`."""
    fallen = discredited(job)
    return [a for a in job.history if a.outcome and (fallen is None or a.round < fallen.round)]


def good_model(job: JobState) -> Digest:
    """The latest model that no appeal has discredited. The chain never rolls its own back."""
    fallen = discredited(job)
    return fallen.start_model if fallen else job.model


def accepted_trainers(attempt: AttemptState) -> list[Address]:
    verdicts = attempt.outcome.verdicts if attempt.outcome else {}
    # In gradient mode that includes the servers, which commit to work of their own.
    workers = [seat.address for seat in attempt.seats if seat.address in attempt.commitments]
    return [address for address in workers if verdicts.get(address) is Verdict.ACCEPTED]


def guilty_seats(job: JobState) -> set[Address]:
    """The seats whose conviction in an attempt that is over still stands."""
    guilty: set[Address] = set()
    for attempt in job.history:
        guilty.update(attempt.equivocated)
        for address, verdict in (attempt.outcome.verdicts if attempt.outcome else {}).items():
            accused = verdict is Verdict.FRAUD and not successful_appeal(job, attempt, address)
            if accused or _convicted_on_appeal(job, attempt, address):
                guilty.add(address)
    return guilty


def taints(job: JobState) -> tuple[Taint, ...]:
    guilty = guilty_seats(job)
    return tuple(
        Taint(attempt.round, address, _convicted_on_appeal(job, attempt, address))
        for attempt in good_attempts(job)
        for address in accepted_trainers(attempt)
        if address in guilty
    )


def settlement_due(job: JobState) -> tuple[dict[Address, int], dict[Address, int]]:
    """The payouts and the slashes that the terms, verdicts and rulings of an ended job imply."""
    terms, guilty = job.terms, guilty_seats(job)
    payouts: Counter[Address] = Counter()
    for attempt in job.history:
        for seat in attempt.seats:
            if seat.address not in guilty and _earned(job, attempt, seat.address):
                payouts[seat.address] += _wage(terms, attempt, seat)
    for member in terms.panel:  # a vote earns less than its fee once the reserve runs dry
        votes = sum(member in appeal.votes for appeal in job.appeals)
        payouts[member] = min(votes * terms.panel_fee, job.earned.get(member, 0))
    slashed = dict.fromkeys(guilty, terms.bond)
    # An accepted cheat is not held against the validator: honest sampling can miss one.
    shown_false = any(
        appeal.ruling is Ruling.OVERTURNED and appeal.subject in (None, appeal.appellant)
        for appeal in job.appeals
    )
    if shown_false:
        slashed[terms.validator] = terms.validator_bond
    elif discredited(job) is None:
        payouts[terms.validator] = job.rounds_done * terms.validator_fee
    return dict(+payouts), slashed


def _convicted_on_appeal(job: JobState, attempt: AttemptState, address: Address) -> bool:
    appeal = successful_appeal(job, attempt, address)
    return bool(appeal and appeal.appellant == job.client and appeal.ruling is Ruling.OVERTURNED)


def _earned(job: JobState, attempt: AttemptState, address: Address) -> bool:
    return attempt.has_committed(address) and (
        attempt.outcome is None
        or attempt.outcome.verdicts[address].paid
        or successful_appeal(job, attempt, address) is not None
    )


def _wage(terms: Terms, attempt: AttemptState, seat: Seat) -> int:
    if seat.role is Role.SERVER:
        return terms.server_wage
    shares_bps = next(each.shares_bps for each in attempt.pipelines if each.index == seat.pipeline)
    return terms.trainer_wage(shares_bps[seat.stage])
