"""What events do to late work. It is held as an attempt, so most are an attempt's transitions."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from tdml.chain.v1 import transitions as v1
from tdml.chain.v1.events import JobEvent
from tdml.chain.v2 import events
from tdml.protocol.state import AttemptState, JobState, Outcome, PipelineState, Stamp
from tdml.protocol.terms import BPS, Verdict
from tdml.wallet import Address

T = TypeVar("T")


def concerned(event: JobEvent, job: JobState) -> AttemptState | None:
    """The late work that an event is about, if it is about any."""
    if not job.open_late:
        return None
    match event:
        case events.Committed() | events.Equivocated() | events.Challenged() | events.Answered():
            address = event.seat
        case events.Delivered():
            address = event.server
        case events.LateWorkSealed():
            address = job.pipelines[event.pipeline].server or ""
        case events.LateWorkClosed():
            address = event.judgements[0].seat
        case events.LateWorkDropped():
            address = event.seats[0]
        case _:
            return None
    return next((each for each in job.open_late if each.seat(address)), None)


def step_within(
    work: AttemptState, job: JobState, step: Callable[[JobState], JobState]
) -> JobState:
    """Take a step as if the late work were the job's open attempt, and its only one."""
    after = step(replace(job, current=work, history=()))
    stays = (after.current if each is work else each for each in job.open_late)
    return replace(
        after,
        open_late=tuple(filter(None, stays)),
        late_history=job.late_history + after.history,
        current=job.current,
        history=job.history,
        status=job.status,
        deadline=job.deadline,
    )


def left_behind(event: events.QuorumReached, job: JobState, at: Stamp) -> JobState:
    attempt = v1.open_attempt(job)
    secrets = {each.pipeline: each.secret_hash for each in event.latecomers}

    def late_work(pipeline: PipelineState) -> AttemptState:
        whole = all(attempt.has_committed(seat.address) for seat in pipeline.seats)
        return replace(
            _part_of(attempt, (pipeline,)),
            secret_hash=secrets[pipeline.index],
            sealed=attempt.sealed or (at if whole else None),
            late_pipelines=(),
            late_event=event.number,
            share_bps=job.terms.late_share_bps,
        )

    late = tuple(late_work(each) for each in attempt.pipelines if each.index in secrets)
    rest = _part_of(attempt, tuple(each for each in attempt.pipelines if each.index not in secrets))
    rest = replace(rest, late_pipelines=tuple(sorted((*attempt.late_pipelines, *secrets))))
    return replace(job, current=rest, open_late=job.open_late + late, reserve=event.reserve)


def after_close(job: JobState, at: Stamp) -> JobState:
    """The last attempt's late work gets time to be judged, and earns all if no quorum was paid."""
    attempt = job.history[-1]
    if not attempt.late_pipelines:
        return job
    paid_quorum = len(attempt.paid_pipelines) >= job.terms.quorum

    def raised(work: AttemptState) -> AttemptState:
        deadline = max(work.judge_deadline, at.timestamp + job.terms.judge_timeout)
        share_bps = work.share_bps if paid_quorum else BPS
        return replace(work, judge_deadline=deadline, share_bps=share_bps)

    late = (raised(each) if each.is_part_of(attempt) else each for each in job.open_late)
    return replace(job, open_late=tuple(late))


def closed(event: events.LateWorkClosed, job: JobState, at: Stamp, *, audited: bool) -> JobState:
    """`audited` is whether the job has no audits pending."""
    work, judged = v1.open_attempt(job), {each.seat: each for each in event.judgements}
    earned, seats = dict(zip(judged, event.wages, strict=True)), [s.address for s in work.seats]
    outcome = Outcome(
        secret=bytes.fromhex(event.secret),
        model=work.start_model,
        report=event.report,
        advanced=False,
        loss=None,
        verdicts={seat: judged[seat].verdict for seat in seats},
        reasons={seat: judged[seat].reason for seat in seats},
        at=at,
        usage_bps={seat: each.usage_bps for seat, each in judged.items() if each.usage_bps != BPS},
    )
    wages = {seat: earned[seat] for seat in seats if judged[seat].verdict.paid}
    convicted = job.convicted | {seat for seat in seats if judged[seat].verdict is Verdict.FRAUD}
    leaving = convicted.union(job.resigned if audited else ())
    return replace(
        v1.barring(job, leaving.intersection(seats)),
        history=(replace(work, outcome=outcome, wages=wages, over_event=event.number),),
        current=None,
        reserve=event.reserve,
        earned=v1.plus(job.earned, wages),
        convicted=convicted,
    )


def _part_of(attempt: AttemptState, pipelines: tuple[PipelineState, ...]) -> AttemptState:
    seats = frozenset(seat.address for pipeline in pipelines for seat in pipeline.seats)

    def own(values: Mapping[Address, T]) -> dict[Address, T]:
        return {address: value for address, value in values.items() if address in seats}

    return replace(
        attempt,
        pipelines=pipelines,
        commitments=own(attempt.commitments),
        committed_at=own(attempt.committed_at),
        delivered=attempt.delivered & seats,
        equivocated=own(attempt.equivocated),
        equivocated_at=own(attempt.equivocated_at),
        challenges=own(attempt.challenges),
        previous_updates=own(attempt.previous_updates),
    )
