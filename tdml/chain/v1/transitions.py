"""What each event does to the ledger. A job's transitions are pure functions."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from tdml.chain.abi import NOBODY
from tdml.chain.deployment import Event
from tdml.chain.v1 import events
from tdml.core import FormatError
from tdml.protocol import state
from tdml.protocol.commitment import Commitment, SignedCommitment
from tdml.protocol.continuity import previous_updates
from tdml.protocol.early_stopping import out_of_patience
from tdml.protocol.terms import Verdict
from tdml.wallet import Address

if TYPE_CHECKING:
    from tdml.chain.ledger import Ledger


Step = Callable[[events.JobEvent, state.JobState, state.Stamp], state.JobState]


def apply(ledger: "Ledger", event: Event, at: state.Stamp, job_step: Step | None = None) -> None:
    """A later version gives its own `job_step`."""
    match event:
        case events.JobPosted():
            ledger.jobs = ledger.jobs | {event.job: posted(event, at)}
        case events.JobEvent():
            if event.job not in ledger.jobs:
                raise FormatError(
                    f"Block {at.block} has an event of job {event.job}, which was never "
                    "posted. Read the logs from the deployment's first block."
                )
            ledger.jobs[event.job] = (job_step or step)(event, ledger.jobs[event.job], at)
        case events.Registered() if event.node in ledger.nodes:
            update_node(ledger, event.node, role=event.role, listing=event.listing)
        case events.Registered():
            admitted = event.node in ledger.admitted
            node = state.NodeState(event.node, event.role, event.listing, at, admitted=admitted)
            ledger.nodes = ledger.nodes | {event.node: node}
        case events.Admitted():
            ledger.admitted |= {event.node}
            update_node(ledger, event.node, admitted=True)
        case events.FundsChanged(node=address, stake=stake, locked=locked, balance=balance):
            ledger.balances = _setting(ledger.balances, address, balance)
            update_node(ledger, address, stake=stake, locked=locked, balance=balance)
            update_totals(ledger, address, funds_changed=at)
        case events.Burnt():
            ledger.burnt += event.amount
    if isinstance(event, events.RoundClosed):
        count_verdicts(ledger, event.judgements)
    elif isinstance(event, events.JobSettled):
        for line in event.payouts:
            old, lost = ledger.totals_of(line.account), line.bond if line.slashed else 0
            paid, slashed = old.paid + line.amount, old.slashed + lost
            update_totals(ledger, line.account, paid=paid, slashed=slashed)


def count_verdicts(ledger: "Ledger", judgements: Collection[events.Judgement]) -> None:
    for each in judgements:
        verdicts = ledger.totals_of(each.seat).verdicts + Counter([each.verdict])
        update_totals(ledger, each.seat, verdicts=verdicts)


def update_node(ledger: "Ledger", address: Address, **changes: Any) -> None:
    if node := ledger.nodes.get(address):
        ledger.nodes[address] = replace(node, **changes)


def update_totals(ledger: "Ledger", address: Address, **changes: Any) -> None:
    ledger.totals = _setting(ledger.totals, address, replace(ledger.totals_of(address), **changes))


def _setting(values: dict[Address, Any], address: Address, value: object) -> dict[Address, Any]:
    """A new dict for a new key, since a reader may be iterating over the old one."""
    values = values if address in values else dict(values)
    values[address] = value
    return values


def posted(event: events.JobPosted, at: state.Stamp) -> state.JobState:
    terms = event.terms
    return state.JobState(
        id=event.job,
        client=event.client,
        terms=terms,
        notice=event.notice,
        budget=event.budget,
        reserve=event.budget - terms.min_budget,
        status=state.JobStatus.POSTED,
        deadline=event.deadline,
        model=terms.model,
        posted=at,
        pipelines=tuple(map(state.PipelineState, range(terms.pipelines))),
    )


def step(event: events.JobEvent, job: state.JobState, at: state.Stamp) -> state.JobState:
    match event:
        case events.JobAccepted():
            return replace(job, status=state.JobStatus.HIRING, deadline=event.deadline, accepted=at)
        case events.WagePaid():
            wage = {event.seat: event.wage}
            job = with_current(job, wages=open_attempt(job).wages | wage)
            return replace(job, earned=plus(job.earned, wage))
        case events.JobEnded():
            return _ended(event, job, at)
        case events.JobSettled():
            return _settled(event, job, at)
        case events.Applied():
            return replace(job, applicants=job.applicants | {event.node: event.role})
        case events.ApplicationWithdrawn():
            return _without_applicants(job, [event.node])
        case events.ServersHired():
            for hire in event.hires:
                job = _with_pipeline(job, hire.pipeline, server=hire.server)
            return _without_applicants(job, [hire.server for hire in event.hires])
        case events.TrainersRequested():
            return _with_pipeline(job, event.pipeline, requested=True)
        case events.Staffed():
            job = _without_applicants(job, event.line_up.trainers)
            line_up = asdict(event.line_up)
            return _with_pipeline(job, line_up.pop("pipeline"), requested=False, **line_up)
        case events.Dismissed():
            dismissals = tuple(state.Dismissal(node, event.reason, at) for node in event.nodes)
            return replace(barring(job, event.nodes), dismissals=job.dismissals + dismissals)
        case events.Announced():
            announcement = state.Announcement(event.author, event.text, at)
            return replace(job, announcements=(*job.announcements, announcement))
        case events.RoundOpened():
            return _opened(event, job, at)
        case events.Committed():
            first = {event.seat: _signed(job, event.signed)}
            times = open_attempt(job).committed_at | {event.seat: at.timestamp}
            job = with_current(job, committed_at=times)
            return with_current(job, commitments=open_attempt(job).commitments | first)
        case events.Equivocated():
            second = {event.seat: _signed(job, event.signed)}
            stamps = open_attempt(job).equivocated_at | {event.seat: at}
            job = with_current(job, equivocated=open_attempt(job).equivocated | second)
            job = with_current(job, equivocated_at=stamps)
            return replace(job, convicted=job.convicted | {event.seat})
        case events.Delivered():
            return with_current(job, delivered=open_attempt(job).delivered | {event.server})
        case events.RoundSealed():
            job = with_current(job, sealed=at, judge_deadline=event.deadline)
            return replace(job, status=state.JobStatus.JUDGING, deadline=event.deadline)
        case events.Challenged():
            return _challenged(event, job, at)
        case events.Answered():
            challenges = open_attempt(job).challenges
            answered = replace(challenges[event.seat], answer=event.digest)
            return with_current(job, challenges=challenges | {event.seat: answered})
        case events.RoundClosed():
            return _closed(event, job, at)
        case events.AppealFiled():
            return _filed(event, job, at)
        case events.Voted():
            return _voted(event, job)
        case events.AppealResolved():
            return _resolved(event, job, at)
    raise TypeError(f"No transition for {type(event).__name__}.")


def _ended(event: events.JobEnded, job: state.JobState, at: state.Stamp) -> state.JobState:
    # These contracts give a validator one way to end a job early, and the losses tell why it did.
    stopped = event.reason is state.EndReason.ABANDONED and out_of_patience(job)
    return replace(
        job,
        status=state.JobStatus.ENDED,
        deadline=event.deadline,
        reserve=event.reserve,
        history=job.attempts,
        current=None,
        end_reason=state.EndReason.COMPLETED if stopped else event.reason,
        end_note=event.note,
        ended=at,
    )


def _settled(event: events.JobSettled, job: state.JobState, at: state.Stamp) -> state.JobState:
    return replace(
        job,
        status=state.JobStatus.SETTLED,
        payouts={line.account: line.amount for line in event.payouts if line.amount},
        slashed={line.account: line.bond for line in event.payouts if line.slashed},
        refund=event.refund,
        settled=at,
    )


def _opened(event: events.RoundOpened, job: state.JobState, at: state.Stamp) -> state.JobState:
    pipelines = tuple(job.pipelines[index] for index in set_bits(event.pipelines))
    attempt = state.AttemptState(
        round=event.round,
        attempt=event.attempt,
        pipelines=pipelines,
        start_model=job.model,
        secret_hash=event.secret_hash,
        commit_deadline=event.commit_deadline,
        judge_deadline=event.deadline,
        opened=at,
        previous_updates=previous_updates(job.completion_of(event.round - 1), pipelines),
    )
    return replace(job, status=state.JobStatus.TRAINING, deadline=event.deadline, current=attempt)


def _challenged(event: events.Challenged, job: state.JobState, at: state.Stamp) -> state.JobState:
    segments = set_bits(int.from_bytes(event.segments, "little"))
    challenge = state.Challenge(segments, event.answer_deadline, at)
    challenges = open_attempt(job).challenges | {event.seat: challenge}
    job = with_current(job, challenges=challenges, judge_deadline=event.deadline)
    return replace(job, deadline=event.deadline)


def _closed(event: events.RoundClosed, job: state.JobState, at: state.Stamp) -> state.JobState:
    attempt, advanced = open_attempt(job), event.outcome.advance
    judged = {judgement.seat: judgement for judgement in event.judgements}
    earned = dict(zip(judged, event.wages, strict=True))
    seats = [seat.address for seat in attempt.seats]
    outcome = state.Outcome(
        secret=bytes.fromhex(event.outcome.secret),
        model=event.outcome.model if advanced else job.model,
        report=event.outcome.report,
        advanced=advanced,
        loss=event.outcome.loss,
        verdicts={seat: judged[seat].verdict for seat in seats},
        reasons={seat: judged[seat].reason for seat in seats},
        at=at,
    )
    wages = {seat: earned[seat] for seat in seats if judged[seat].verdict.paid}
    fee = {job.terms.validator: job.terms.validator_fee} if advanced else {}
    convicted = job.convicted | {seat for seat in seats if judged[seat].verdict is Verdict.FRAUD}
    return replace(
        barring(job, convicted.intersection(seats)),
        # The end follows in the same transaction, but a reader in between must see no next round.
        status=state.JobStatus.HIRING if event.ending is None else state.JobStatus.ENDED,
        end_reason=event.ending,
        ended=None if event.ending is None else at,
        deadline=event.deadline,
        reserve=event.reserve,
        model=outcome.model,
        rounds_done=job.rounds_done + advanced,
        history=(*job.history, replace(attempt, outcome=outcome, wages=wages)),
        current=None,
        earned=plus(job.earned, wages | fee),
        convicted=convicted,
    )


def _filed(event: events.AppealFiled, job: state.JobState, at: state.Stamp) -> state.JobState:
    appeal = state.AppealState(
        id=event.appeal,
        appellant=event.appellant,
        round=event.round,
        attempt=event.attempt,
        subject=None if event.subject == NOBODY else event.subject,
        bond=job.terms.appeal_bond,
        deadline=event.deadline,
        filed=at,
        panel=job.terms.panel,
    )
    return replace(job, appeals=(*job.appeals, appeal))


def _voted(event: events.Voted, job: state.JobState) -> state.JobState:
    votes = job.appeals[event.appeal - 1].votes | {event.voter: event.ruling}
    return replace(
        with_appeal(job, event.appeal, votes=votes),
        reserve=job.reserve - event.fee,
        earned=plus(job.earned, {event.voter: event.fee}),
    )


def _resolved(event: events.AppealResolved, job: state.JobState, at: state.Stamp) -> state.JobState:
    subject, restored = job.appeals[event.appeal - 1].subject, event.wage_restored
    job = with_appeal(job, event.appeal, ruling=event.ruling, wage_restored=restored, resolved=at)
    convicted = job.convicted.union([job.terms.validator] if event.validator_convicted else [])
    if subject is not None:
        convicted = convicted | {subject} if event.subject_guilty else convicted - {subject}
        job = barring(job, [subject] if event.subject_barred else [])
        job = replace(job, earned=plus(job.earned, {subject: restored}))
    return replace(job, convicted=convicted, fees_forfeited=event.fees_forfeited)


def open_attempt(job: state.JobState) -> state.AttemptState:
    if job.current is None:
        raise FormatError(f"Job {job.id} has an event of a round, and none is open: a log is lost.")
    return job.current


def with_current(job: state.JobState, **changes: Any) -> state.JobState:
    return replace(job, current=replace(open_attempt(job), **changes))


def _with_pipeline(job: state.JobState, index: int, **changes: Any) -> state.JobState:
    pipelines = list(job.pipelines)
    pipelines[index] = replace(pipelines[index], **changes)
    return replace(job, pipelines=tuple(pipelines))


def with_appeal(job: state.JobState, appeal: int, **changes: Any) -> state.JobState:
    appeals = list(job.appeals)
    appeals[appeal - 1] = replace(appeals[appeal - 1], **changes)
    return replace(job, appeals=tuple(appeals))


def _without_applicants(job: state.JobState, gone: Collection[Address]) -> state.JobState:
    waiting = {node: role for node, role in job.applicants.items() if node not in gone}
    return replace(job, applicants=waiting)


def barring(job: state.JobState, gone: Collection[Address]) -> state.JobState:
    if not gone:
        return job
    pipelines = tuple(
        replace(
            pipeline,
            server=None if pipeline.server in gone else pipeline.server,
            requested=pipeline.requested and pipeline.server not in gone,
            trainers=tuple(None if trainer in gone else trainer for trainer in pipeline.trainers),
        )
        for pipeline in job.pipelines
    )
    job = _without_applicants(job, gone)
    return replace(job, pipelines=pipelines, barred=job.barred.union(gone))


def _signed(job: state.JobState, posted: events.PostedCommitment) -> SignedCommitment:
    attempt = open_attempt(job)
    place = (job.id, attempt.round, attempt.attempt, posted.pipeline, posted.stage)
    commitment = Commitment(*place, attempt.start_model, posted.update, posted.trace)
    return SignedCommitment(commitment, posted.signature)


def plus(totals: Mapping[Address, int], amounts: Mapping[Address, int]) -> dict[Address, int]:
    added = {who: totals.get(who, 0) + amount for who, amount in amounts.items() if amount}
    return {**totals, **added}


def set_bits(bits: int) -> tuple[int, ...]:
    return tuple(index for index, bit in enumerate(reversed(f"{bits:b}")) if bit == "1")
