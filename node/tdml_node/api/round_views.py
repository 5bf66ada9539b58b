"""A job's rounds and its loss curve, as the API gives them."""

from tdml.protocol import state
from tdml.protocol.state import AttemptState, JobState, Stamp
from tdml.protocol.summary.modes import job_mode, reason_text, seat_label
from tdml.protocol.summary.penalties import on_appeal
from tdml.protocol.terms import Role
from tdml_node.api import schemas
from tdml_node.api.conversions import source_if, view
from tdml_node.api.entries import source


def round_of(job: JobState, attempt: AttemptState, offset: int) -> schemas.Round:
    outcome, key = attempt.outcome, (attempt.round, attempt.attempt)
    appeals = [appeal for appeal in job.appeals if (appeal.round, appeal.attempt) == key]
    parts = attempt, *job.late_work_of(attempt)
    seats = (_seat(job, part, seat, appeals) for part in parts for seat in part.seats)
    return view(
        schemas.Round,
        attempt,
        offset=offset,
        status=_round_status(job, attempt),
        loss=outcome.loss if outcome else None,
        model=outcome.model if outcome else None,
        report=outcome.report if outcome else None,
        rollback=view(schemas.Rollback, undo) if (undo := outcome and outcome.rollback) else None,
        seats=sorted(seats, key=lambda seat: seat.pipeline),
        closed=source_if(outcome.at if outcome else _cut_short(job, attempt)),
    )


def losses(job: JobState, points: int) -> list[schemas.Loss]:
    """At most `points`, evenly spaced, with the first and the last among them."""
    known = [
        (attempt.round, outcome.loss, outcome.at)
        for attempt in job.history
        if not attempt.undone
        and (outcome := attempt.outcome)
        and outcome.advanced
        and outcome.loss is not None
    ]
    if len(known) > points:
        known = [known[step * (len(known) - 1) // (points - 1)] for step in range(points)]
    return [schemas.Loss(round, loss, source(at)) for round, loss, at in known]


def _cut_short(job: JobState, attempt: AttemptState) -> Stamp | None:
    if attempt is job.current:
        return None
    return job.taken_over if job.taken_over and not attempt.by_standby else job.ended


def _round_status(job: JobState, attempt: AttemptState) -> schemas.RoundStatus:
    if attempt.outcome:
        return "advanced" if attempt.outcome.advanced else "failed"
    if attempt is job.current:
        return "judging" if attempt.sealed else "training"
    return "cut-short"


def _seat(
    job: JobState, attempt: AttemptState, seat: state.Seat, appeals: list[state.AppealState]
) -> schemas.Seat:
    address, outcome = seat.address, attempt.outcome
    signed, asked = attempt.commitments.get(address), attempt.challenges.get(address)
    challenge = asked and view(
        schemas.Challenge, asked, segments=len(asked.segments), source=source(asked.at)
    )
    stage = None if seat.role is Role.SERVER else seat.stage
    pipeline = attempt.pipeline(seat.pipeline)
    return view(
        schemas.Seat,
        seat,
        stage=stage,
        label=seat_label(job, seat.pipeline, stage, len(pipeline.trainers) if pipeline else 0),
        late=attempt.late,
        pending=job.still_open(attempt) is not None,
        committed=attempt.has_committed(address),
        equivocated=address in attempt.equivocated,
        update=signed.commitment.update if signed else None,
        verdict=outcome.verdicts[address] if outcome else None,
        on_appeal=on_appeal(job, attempt, address),
        reason=reason_text(job_mode(job), outcome.reasons[address]) if outcome else None,
        reason_code=outcome.reasons[address] if outcome else None,
        wage=str(attempt.wages.get(address, 0) + attempt.compensation.get(address, 0)),
        challenge=challenge,
        appeals=[view(schemas.Appeal, each) for each in appeals if each.subject == address],
    )
