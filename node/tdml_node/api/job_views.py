"""A job as the API gives it."""

from collections.abc import Mapping

from msgspec import convert
from msgspec.structs import asdict

from tdml.protocol.commitment import SERVER_STAGE
from tdml.protocol.metadata import Notice, notice_of
from tdml.protocol.state import JobState, JobStatus, PipelineState, Seat
from tdml.protocol.summary.costs import cost_of, full_wage, rollbacks_of, wage_cap
from tdml.protocol.summary.modes import job_mode, mode_title, seat_label, why_unknown, words_of
from tdml.protocol.summary.penalties import Penalty, penalties_of, penalty_title, ruling_text
from tdml.protocol.summary.progress import state_label, state_note
from tdml.protocol.summary.settings import settings_of
from tdml.protocol.terms import Terms
from tdml.wallet import Address
from tdml_node.api import schemas
from tdml_node.api.conversions import hardware_of, view
from tdml_node.api.entries import as_json, source
from tdml_node.api.read_model import ReadModel

MAX_ANNOUNCEMENTS = 100


def job_summary(read_model: ReadModel, job: JobState) -> schemas.Job:
    notice = notice_of(job)
    outcomes = (attempt.outcome for attempt in reversed(job.history) if not attempt.undone)
    return view(
        schemas.Job,
        job,
        name=notice.name if notice else None,
        mode=job_mode(job),
        mode_title=mode_title(job),
        words=view(schemas.Words, words_of(job)),
        service=view(schemas.Service, notice.service) if notice and notice.service else None,
        contract=read_model.provenance[job.id].contract,
        state=state_label(job),
        stopping=job.stopping if job.running else None,
        rounds=job.terms.rounds,
        loss=next((outcome.loss for outcome in outcomes if outcome and outcome.advanced), None),
        convicted=sorted(job.convicted),
        updated=source(read_model.provenance[job.id].updated),
    )


def job_detail(read_model: ReadModel, job: JobState) -> schemas.JobDetail:
    notice = notice_of(job)
    said = [
        schemas.Remark(each.author, each.text, source(each.at))
        for each in job.announcements[-MAX_ANNOUNCEMENTS:]
    ]
    return view(
        schemas.JobDetail,
        job,
        **asdict(job_summary(read_model, job)),
        mode_note=why_unknown(job),
        state_note=state_note(job),
        settings=settings_of(job),
        extends=notice.extends if notice else None,
        deadline=None if job.settled else job.deadline,
        deadline_extensions=job.extensions,
        attempts=len(job.history) + bool(job.current),
        late_work=len(job.late_history) + len(job.open_late),
        cost=str(cost_of(job)),
        terms=_terms(job.terms),
        notice=_notice(notice) if notice else None,
        pipelines=[_pipeline(read_model, job, pipeline) for pipeline in job.pipelines],
        applicants=[
            schemas.Applicant(address, role, str(job.asks[address]) if job.asks else None)
            for address, role in job.applicants.items()
        ],
        waiting=said[-1] if said and _still_waits(job) else None,
        announcements=said,
        dismissals=[
            schemas.Remark(each.address, each.reason, source(each.at)) for each in job.dismissals
        ],
        appeals=[view(schemas.Appeal, each) for each in job.appeals],
        penalties=[_penalty(job, each) for each in penalties_of(job)],
        rollbacks=[
            view(schemas.Undoing, each, source=source(each.at)) for each in rollbacks_of(job)
        ],
        payouts=_amounts(job.payouts),
        compensation=_amounts(job.compensation),
        slashed=_amounts(job.slashed),
        refund=str(job.refund) if job.settled else None,
    )


def _penalty(job: JobState, penalty: Penalty) -> schemas.Penalty:
    return view(
        schemas.Penalty,
        penalty,
        title=penalty_title(job, penalty),
        ruling=ruling_text(job, penalty),
        source=source(penalty.at),
        appeal=view(schemas.Appeal, penalty.appeal) if penalty.appeal else None,
    )


def _notice(notice: Notice) -> schemas.Notice:
    named = {"arithmetic": notice.arithmetic or "native", "audit": notice.audit or "segments"}
    gradient = view(schemas.Gradient, notice.gradient) if notice.gradient else None
    return view(schemas.Notice, notice, gradient=gradient, **named)


def _still_waits(job: JobState) -> bool:
    """Whether the latest announcement is news. There must be one."""
    opened = job.history[-1].opened if job.history else job.posted
    hiring = job.status is JobStatus.HIRING and not job.finishing
    return hiring and job.announcements[-1].at.block >= opened.block


def _pipeline(read_model: ReadModel, job: JobState, pipeline: PipelineState) -> schemas.Pipeline:
    def pay(address: Address | None, stage: int) -> schemas.Pay | None:
        if address is None:
            return None
        seat = Seat(address, pipeline.index, stage)
        return schemas.Pay(*(str(each(job, pipeline, seat)) for each in (full_wage, wage_cap)))

    def place(stage: int, trainer: Address | None) -> schemas.Stage:
        hardware = hardware_of(read_model.nodes[trainer]) if trainer else None
        return schemas.Stage(
            stage=stage,
            label=seat_label(job, pipeline.index, stage, len(pipeline.trainers)),
            trainer=trainer,
            device=hardware.device if hardware else None,
            share_bps=pipeline.shares_bps[stage],
            pay=pay(trainer, stage),
        )

    return schemas.Pipeline(
        pipeline=pipeline.index,
        server=pipeline.server,
        server_pay=pay(pipeline.server, SERVER_STAGE),
        hiring=pipeline.requested and job.running,
        stages=[place(*each) for each in enumerate(pipeline.trainers)],
    )


def _terms(terms: Terms) -> schemas.Terms:
    # Unlike an entry, this shows even the zero address as it was given.
    fields = as_json("terms", terms) | {"panel": terms.panel, "allow": terms.allow}
    names = schemas.Terms.__struct_fields__
    return convert({name: fields[name.removesuffix("_seconds")] for name in names}, schemas.Terms)


def _amounts(amounts: Mapping[Address, int]) -> dict[str, str]:
    return {address: str(wei) for address, wei in amounts.items()}
