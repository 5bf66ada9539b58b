"""What a job's seats are paid, what it has cost, and who paid for rounds that were undone."""

from tdml.core import Record
from tdml.protocol.accounts import author_of
from tdml.protocol.state import JobState, PipelineState, Seat, Stamp
from tdml.protocol.terms import BPS, Role
from tdml.wallet import Address


class Undoing(Record, frozen=True):
    """One rollback."""

    first_round: int
    last_round: int
    forger: Address
    payer: Address
    """Whose bond pays: the forger's or, if it was cleared on appeal, the validator's."""
    credit: int
    """What that bond pays of the undone rounds. The budget pays any rest."""
    at: Stamp


def wage_cap(job: JobState, pipeline: PipelineState, seat: Seat) -> int:
    """The most that the terms let a seat ask for one round."""
    if seat.role is Role.SERVER:
        return job.terms.server_wage
    return job.terms.trainer_wage(pipeline.shares_bps[seat.stage])


def full_wage(job: JobState, pipeline: PipelineState, seat: Seat) -> int:
    """What a seat is paid for a round, if it is not late and its usage is whole."""
    if (ask := job.asks.get(seat.address)) is None:
        return wage_cap(job, pipeline, seat)
    return ask if seat.role is Role.SERVER else ask * pipeline.shares_bps[seat.stage] // BPS


def cost_of(job: JobState) -> int:
    """What the budget has paid or, until settlement, what it owes as things stand."""
    if job.settled:
        return sum(job.payouts.values())
    forfeited = job.convicted | ({job.validator} if job.fees_forfeited else set())
    owed = sum(amount for address, amount in job.earned.items() if address not in forfeited)
    return max(0, owed - sum(each.credit for each in rollbacks_of(job)))


def rollbacks_of(job: JobState) -> list[Undoing]:
    return [
        Undoing(
            first_round=back.round,
            last_round=attempt.round - 1,
            forger=back.seat,
            payer=back.seat if back.seat in job.convicted else author_of(job, attempt),
            credit=outcome.credit,
            at=outcome.at,
        )
        for attempt in job.history
        if (outcome := attempt.outcome) and (back := outcome.rollback)
    ]
