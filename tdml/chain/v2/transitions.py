"""What each event does to the ledger, where that differs from version 1."""

from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tdml.chain.abi import NOBODY
from tdml.chain.deployment import Event
from tdml.chain.v1 import transitions as v1
from tdml.chain.v1.events import JobAccepted, JobEvent
from tdml.chain.v2 import events, late_work, series
from tdml.core import FormatError
from tdml.core.units import Currency
from tdml.protocol.state import EndReason, JobState, JobStatus, Rollback, Stamp
from tdml.protocol.terms import BPS
from tdml.wallet import Address

if TYPE_CHECKING:
    from tdml.chain.ledger import Ledger


def apply(ledger: "Ledger", event: Event, at: Stamp) -> None:
    _count(ledger, event, at)
    if isinstance(event, JobEvent) and event.job in ledger.unread:
        if isinstance(event, events.JobSettled):
            ledger.unread = ledger.unread | {event.job: True}
        elif isinstance(event, JobAccepted):
            ledger.unread_unaccepted -= {event.job}
        return
    match event:
        case events.JobPosted():
            ledger.jobs = ledger.jobs | {event.job: _posted(event, at, ledger.currency)}
        case events.Revoked():
            ledger.admitted -= {event.node}
            ledger.revoked |= {event.node}
            v1.update_node(ledger, event.node, admitted=False)
        case events.Volunteered():
            v1.update_node(ledger, event.node, pools=event.pools)
        case _:
            v1.apply(ledger, event, at, _step)
    if isinstance(event, events.LateWorkClosed):
        v1.count_verdicts(ledger, event.judgements)
    elif isinstance(event, events.JobSettled):
        job = ledger.jobs[event.job]
        for address in job.payouts | job.compensation | job.slashed:
            old = ledger.totals_of(address)
            paid = old.paid + job.payouts.get(address, 0) + job.compensation.get(address, 0)
            slashed = old.slashed + job.slashed.get(address, 0)
            v1.update_totals(ledger, address, paid=paid, slashed=slashed)


def _count(ledger: "Ledger", event: Event, at: Stamp) -> None:
    name = series.of_event(type(event).__name__, event.job if isinstance(event, JobEvent) else None)
    if event.number != (due := ledger.event_counts.get(name, 0) + 1):
        raise FormatError(
            f"Block {at.block} has event {event.number} of {name}, where {due} was due: a log "
            "is missing or came twice. Use an RPC node that has all the deployment's logs."
        )
    ledger.event_counts[name] = due


def _posted(event: events.JobPosted, at: Stamp, currency: Currency) -> JobState:
    reserve = min(event.budget, event.terms.validator_bond) - event.terms.min_budget
    return replace(v1.posted(event, at), contracts_version=2, currency=currency, reserve=reserve)


def _step(event: JobEvent, job: JobState, at: Stamp) -> JobState:
    if work := late_work.concerned(event, job):
        step = partial(_changed_late, event, at, not job.audits_pending)
        after = late_work.step_within(work, job, step)
    else:
        after = _changed(event, job, at)
    if after.barred is job.barred:
        return after
    gone = {
        address: at.timestamp for address in sorted(after.barred - job.barred) if job.seat(address)
    }
    return replace(after, left=after.left | gone)


def _changed_late(event: JobEvent, at: Stamp, audited: bool, job: JobState) -> JobState:
    match event:
        case events.LateWorkSealed():
            return v1.with_current(job, sealed=at)
        case events.LateWorkClosed():
            return late_work.closed(event, job, at, audited=audited)
        case events.LateWorkDropped():
            return replace(_dropped(event, job, at), reserve=event.reserve)
    return _changed(event, job, at)


def _changed(event: JobEvent, job: JobState, at: Stamp) -> JobState:
    match event:
        case events.Bonded():
            return replace(job, bonded=job.bonded | {event.validator})
        case events.ValidatorQueried(deadline=0):
            return replace(job, query_deadline=None)
        case events.ValidatorQueried():
            return replace(job, query_deadline=event.deadline, next_query=len(job.attempts) + 1)
        case events.TakenOver():
            job = replace(job, taken_over=at, query_deadline=None)
            return replace(job, status=JobStatus.HIRING, deadline=event.deadline)
        case events.JobFinishing():
            note = event.note or (job.end_note if event.reason is job.stopping else "")
            return replace(job, stopping=event.reason, end_note=note, deadline=event.deadline)
        case events.JobStopping():
            return replace(job, stopping=event.reason, end_note=event.note)
        case events.AttemptDropped():
            return _dropped(event, job, at)
        case events.JobEnded():
            return _ended(event, job, at)
        case events.JobSettled():
            return _settled(event, job, at)
        case events.Applied():
            job = replace(job, asks=job.asks | {event.node: event.ask})
        case events.ServersHired() | events.Staffed():
            job = replace(job, staffings=job.staffings + 1)
        case events.Resigned():
            job = replace(job, resigned=job.resigned | {event.seat: at.timestamp})
            return job if event.at_close else v1.barring(job, [event.seat])
        case events.BondReleased():
            return replace(job, released=job.released | {event.seat})
        case events.RoundOpened():
            return v1.with_current(v1.step(event, job, at), by_standby=bool(job.taken_over))
        case events.QuorumReached():
            return late_work.left_behind(event, job, at)
        case events.DeadlineExtended():
            job = v1.with_current(job, judge_deadline=event.deadline)
            return replace(job, deadline=event.deadline, extensions=job.extensions + 1)
        case events.RoundClosed():
            return _closed(event, job, at)
        case events.AppealFiled():
            job = v1.step(event, job, at)
            return v1.with_appeal(job, event.appeal, deadline=at.timestamp, evidence=event.evidence)
        case events.PanelConvened():
            return _convened(event, job, at)
        case events.VoteCommitted():
            ballots = job.appeals[event.appeal - 1].ballots | {event.voter: event.hash}
            return v1.with_appeal(job, event.appeal, ballots=ballots)
        case events.AppealResolved():
            return _resolved(event, job, at)
        case events.PanelPaid():
            return _paid_from_bond(job, event.payer, dict.fromkeys(event.members, event.fee))
    return v1.step(event, job, at)


def _paid_from_bond(job: JobState, payer: Address, amounts: dict[Address, int]) -> JobState:
    lost = {} if payer == NOBODY else {payer: sum(amounts.values())}
    compensation = v1.plus(job.compensation, amounts)
    return replace(job, compensation=compensation, slashed=v1.plus(job.slashed, lost))


def _dropped(event: events.AttemptDropped, job: JobState, at: Stamp) -> JobState:
    amounts = v1.plus({}, dict(zip(event.seats, event.amounts, strict=True)))
    attempt = v1.open_attempt(job)
    attempt = replace(attempt, compensation=amounts, over_event=event.number, dropped=at)
    challenges = attempt.challenges.items()
    missed = {a for a, each in challenges if each.answer is None and each.deadline < at.timestamp}
    convicted = job.convicted | missed
    job = v1.barring(job, convicted.intersection(seat.address for seat in attempt.seats))
    return replace(
        _paid_from_bond(job, job.validator, amounts),
        # The end or the takeover follows in the same transaction. Until then nothing is due.
        status=JobStatus.HIRING,
        history=(*job.history, attempt),
        current=None,
        convicted=convicted,
    )


def _ended(event: events.JobEnded, job: JobState, at: Stamp) -> JobState:
    note = event.note or (job.end_note if event.reason is job.stopping else "")
    job = replace(v1.step(event, job, at), end_note=note, ended_event=event.number)
    if event.reason is EndReason.EXPIRED:
        return replace(_without_fees(job, job.validator, job.terms.standby), fees_forfeited=True)
    if job.audits_pending:
        return replace(_without_fees(job, job.validator), fees_forfeited=True)
    return job


def _without_fees(job: JobState, *validators: Address | None) -> JobState:
    return replace(job, earned={a: due for a, due in job.earned.items() if a not in validators})


def _settled(event: events.JobSettled, job: JobState, at: Stamp) -> JobState:
    lines = {line.account: line for line in event.payouts}
    slashed = {
        a: job.slashed.get(a, 0) + n.slashed for a, n in lines.items() if n.slashed or n.guilty
    }
    return replace(
        job,
        status=JobStatus.SETTLED,
        payouts={a: line.amount for a, line in lines.items() if line.amount},
        compensation=v1.plus(job.compensation, {a: n.compensation for a, n in lines.items()}),
        slashed=job.slashed | slashed,
        refund=event.refund,
        settlement_order=tuple(lines),
        settled=at,
    )


def _closed(event: events.RoundClosed, job: JobState, at: Stamp) -> JobState:
    after, said, terms = v1.step(event, job, at), event.outcome, job.terms
    attempt, earned = after.history[-1], v1.plus(job.earned, after.history[-1].wages)
    if event.fees_earned:
        fees = {job.validator: terms.validator_fee, job.standby: terms.standby_fee}
        earned = v1.plus(earned, {address: fee for address, fee in fees.items() if address})
    rollback = Rollback(said.forged_round, said.forger) if said.forged_round else None
    usage = {each.seat: each.usage_bps for each in event.judgements if each.usage_bps != BPS}
    outcome = attempt.outcome and replace(
        attempt.outcome,
        rollback=rollback,
        audited=said.audited,
        usage_bps=usage,
        credit=event.credit,
    )
    attempt = replace(attempt, outcome=outcome, over_event=event.number)
    after = replace(after, earned=earned, history=(*job.history, attempt), query_deadline=None)
    if said.audited:
        after = v1.barring(after, job.resigned.keys() & {s.address for s in attempt.seats})
    if event.ending and said.audited and job.open_late:
        waits = {"status": JobStatus.HIRING, "end_reason": None, "ended": None}
        note = job.end_note if event.ending is job.stopping else ""
        after = replace(after, stopping=event.ending, end_note=note, **waits)
    after = late_work.after_close(after, at)
    return _rolled_back(after, rollback.round) if rollback else after


def _rolled_back(job: JobState, round: int) -> JobState:
    if (forged := job.completion_of(round)) is None:
        raise FormatError(f"Job {job.id} goes back to round {round}, which it has not done.")
    first = job.history.index(forged)
    undone = (replace(attempt, undone=True) for attempt in job.history[first:])
    history = (*job.history[:first], *undone)
    return replace(job, history=history, model=forged.start_model, rounds_done=round - 1)


def _convened(event: events.PanelConvened, job: JobState, at: Stamp) -> JobState:
    return v1.with_appeal(
        job,
        event.appeal,
        panel=event.panel,
        ballot_deadline=event.ballot_deadline or None,
        deadline=event.deadline or at.timestamp,
        ballots={},
        votes={},
    )


def _resolved(event: events.AppealResolved, job: JobState, at: Stamp) -> JobState:
    appeal, restored, voided = job.appeals[event.appeal - 1], event.wage_restored, event.wage_voided
    ruled = {"ruling": event.ruling, "wage_restored": restored, "wage_voided": voided}
    job = v1.with_appeal(job, event.appeal, resolved=at, resolved_event=event.number, **ruled)
    if (subject := appeal.subject) is not None:
        convicted = job.convicted | {subject} if event.subject_guilty else job.convicted - {subject}
        job = v1.barring(job, [subject] if event.subject_barred else [])
        earned = v1.plus(job.earned, {subject: restored - voided})
        job = replace(job, convicted=convicted, earned=earned)
    if not event.validator_convicted:
        return job
    job = job if appeal.round else _without_fees(job, job.terms.standby)
    return replace(job, convicted=job.convicted | {event.loser}, fees_forfeited=True)
