"""What a job's seats are paid, what it has cost, and who paid for rounds that were undone."""

from tdml.core import Record
from tdml.protocol.accounts import author_of
from tdml.protocol.settlement import appeals_of
from tdml.protocol.state import AttemptState, JobState, PipelineState, Seat, Stamp
from tdml.protocol.terms import BPS, Role, Verdict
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
    owed = sum(pending_in(job, address) for address in job.earned)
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


def forfeited(job: JobState, address: Address) -> bool:
    """Whether settlement would pay it nothing of what the job has credited to it."""
    lost_fees = job.fees_forfeited and address == job.validator
    if job.contracts_version == 1:
        return lost_fees or address in job.convicted
    if address not in job.convicted:
        return lost_fees and not job.earned.get(address)
    # A seat that only the client's appeal has convicted keeps its other wages.
    return address in job.bonded or any(
        _convicted_in(job, work, address) for work in (*job.open_work, *job.work_of(address))
    )


def pending_in(job: JobState, address: Address) -> int:
    return 0 if job.settled or forfeited(job, address) else job.earned.get(address, 0)


def _convicted_in(job: JobState, work: AttemptState, address: Address) -> bool:
    """By two signatures, a missed challenge, or a verdict that its own appeal has not lifted."""
    if address in work.equivocated:
        return True
    challenge, over = (
        work.challenges.get(address),
        work.outcome.at if work.outcome else work.dropped,
    )
    if challenge and challenge.answer is None and over and challenge.deadline < over.timestamp:
        return True
    accused = work.outcome is not None and work.outcome.verdicts[address] is Verdict.FRAUD
    return accused and not any(appeal.won for appeal in appeals_of(job, work, address))
