"""What still stands of a job once its appeals are counted. All of it follows from the chain."""

from collections import Counter

from tdml.core import Digest, Record
from tdml.protocol.accounts import Accounts, recompute_accounts
from tdml.protocol.state import AppealState, AttemptState, JobState, Seat
from tdml.protocol.terms import Role, Ruling, Terms, Verdict
from tdml.wallet import Address


class Taint(Record, frozen=True):
    """An update in the model, from a seat that was convicted afterwards."""

    round: int
    seat: Address
    proven: bool
    """Whether the conviction is for this very update."""


def appeals_of(job: JobState, attempt: AttemptState, subject: Address | None) -> list[AppealState]:
    """Those on a seat's verdict or, with None, on the aggregate."""
    disputed = attempt.round, attempt.attempt, subject
    return [each for each in job.appeals if (each.round, each.attempt, each.subject) == disputed]


def successful_appeal(
    job: JobState, attempt: AttemptState, subject: Address | None
) -> AppealState | None:
    """The appeal that went against the validator on a seat's verdict or, with None, the model."""
    for appeal in appeals_of(job, attempt, subject):
        # Version 1 gives a seat nothing when its panel has no majority.
        if appeal.won and (job.contracts_version > 1 or appeal.ruling is not Ruling.DISMISSED):
            return appeal
    return None


def discredited(job: JobState) -> AttemptState | None:
    """The first attempt whose aggregate fell on appeal. Every later model descends from it.

    In version 2 that takes proof: a validator that shows no evidence loses its bond, and the
    client keeps the model.
    """
    if job.contracts_version == 1:
        return next((each for each in job.history if successful_appeal(job, each, None)), None)
    for attempt in job.history:
        in_model = attempt.outcome and attempt.outcome.advanced and not attempt.undone
        rulings = (appeal.ruling for appeal in appeals_of(job, attempt, None))
        if in_model and Ruling.OVERTURNED in rulings:
            return attempt
    return None


def unsupported(job: JobState) -> list[AttemptState]:
    """The attempts behind `good_model` for which the validator showed a panel no evidence."""
    hidden = {
        (appeal.round, appeal.attempt)
        for appeal in job.appeals
        if appeal.appellant == job.client and appeal.ruling is Ruling.RESTORED
    }
    return [each for each in good_attempts(job) if (each.round, each.attempt) in hidden]


def attempts_through(job: JobState, round: int | None = None) -> list[AttemptState]:
    """The closed attempts up to the model of a good round, those that were undone included.

    With None, all that came before any aggregate fell.
    """
    closed = [each for each in job.history if each.outcome]
    if round is None and (fallen := discredited(job)):
        round = fallen.round - 1
    if round is None:
        return closed
    last = job.completion_of(round)
    return closed[: closed.index(last) + 1] if last else []


def good_attempts(job: JobState) -> list[AttemptState]:
    """The closed attempts that led to `good_model`."""
    return [each for each in attempts_through(job) if not each.undone]


def good_model(job: JobState) -> Digest:
    """The latest model that no appeal has discredited. The chain never rolls its own back."""
    fallen = discredited(job)
    return fallen.start_model if fallen else job.model


def demand_of(job: JobState) -> AppealState | None:
    """The client's demand for its model. There is one at most."""
    return next((appeal for appeal in job.appeals if appeal.round == 0), None)


def demanded_models(job: JobState, demand: AppealState) -> list[Digest]:
    """The last good model and, if the demand's evidence is its digest, that of an earlier round."""
    models = {each.outcome.model for each in good_attempts(job) if each.outcome}
    return list(dict.fromkeys([good_model(job), *models & {demand.evidence.hex()}]))


def accepted_trainers(attempt: AttemptState) -> list[Address]:
    verdicts = attempt.outcome.verdicts if attempt.outcome else {}
    # In gradient mode that includes the servers, which commit to work of their own.
    workers = [seat.address for seat in attempt.seats if seat.address in attempt.commitments]
    return [address for address in workers if verdicts.get(address) is Verdict.ACCEPTED]


def convicted_on_appeal(job: JobState, attempt: AttemptState, seat: Address) -> AppealState | None:
    """The client's appeal by which a panel found a seat's paid work to be fraud."""
    for appeal in appeals_of(job, attempt, seat):
        if appeal.appellant == job.client and appeal.ruling is Ruling.OVERTURNED:
            return appeal
    return None


def guilty_seats(job: JobState) -> set[Address]:
    """The seats whose conviction in an attempt that is over still stands."""
    if job.contracts_version > 1:
        return set(job.convicted) - {job.terms.validator, job.terms.standby}
    guilty: set[Address] = set()
    for attempt in job.history:
        guilty.update(attempt.equivocated)
        for address, verdict in (attempt.outcome.verdicts if attempt.outcome else {}).items():
            accused = verdict is Verdict.FRAUD and not successful_appeal(job, attempt, address)
            if accused or convicted_on_appeal(job, attempt, address):
                guilty.add(address)
    return guilty


def taints(job: JobState) -> tuple[Taint, ...]:
    guilty = guilty_seats(job)
    return tuple(
        Taint(attempt.round, address, bool(convicted_on_appeal(job, attempt, address)))
        for attempt in good_attempts(job)
        for address in accepted_trainers(attempt)
        if address in guilty
    )


def accounts_due(job: JobState) -> Accounts:
    """All that the terms, verdicts and rulings of a settled job imply, in either version."""
    if job.contracts_version > 1:
        return recompute_accounts(job)
    payouts, slashed = settlement_due(job)
    return Accounts(payouts, {}, slashed, job.budget - sum(payouts.values()))


def settlement_due(job: JobState) -> tuple[dict[Address, int], dict[Address, int]]:
    """The payouts and the slashes that the terms, verdicts and rulings of an ended job imply."""
    if job.contracts_version > 1:
        due = recompute_accounts(job)
        return due.payouts, due.slashed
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
