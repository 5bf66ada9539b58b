"""The API's records, as pure functions of the read model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec import convert
from msgspec.structs import asdict

from tdml.chain.ledger import Totals
from tdml.core import Record
from tdml.protocol import state
from tdml.protocol.metadata import Notice, Price, listing_of, notice_of
from tdml.protocol.reasons import explain
from tdml.protocol.state import AttemptState, JobState, JobStatus, Stamp
from tdml.protocol.terms import Role, Terms, Verdict
from tdml.wallet import Address
from tdml_node.api import schemas
from tdml_node.api.entries import KINDS, as_json, source
from tdml_node.api.path_prefix import link
from tdml_node.api.read_model import ReadModel
from tdml_node.observability.earnings import Money, forfeited, money_by_address, pending_in

R = TypeVar("R", bound=Record)

MAX_ANNOUNCEMENTS = 100


def overview(read_model: ReadModel) -> schemas.Overview:
    jobs = [job for part in read_model.parts.values() for job in part.jobs.values()]
    nodes = read_model.nodes.values()
    statuses, roles = Counter(job.status for job in jobs), Counter(node.role for node in nodes)
    money = money_in(read_model)
    totals = total_of(money[node.address] for node in nodes)
    return schemas.Overview(
        jobs={status.value: statuses[status] for status in JobStatus},
        nodes={role.value: roles[role] for role in Role},
        events={kind: read_model.events.get(kind, 0) for kind in KINDS},
        staked=totals.staked,
        escrow=str(sum(job.budget for job in jobs if job.settled is None)),
        paid=totals.earned,
        earned=totals.earned,
        pending=totals.pending,
        withdrawable=totals.withdrawable,
        slashed=totals.slashed,
        burnt=str(read_model.burnt),
    )


def job_summary(read_model: ReadModel, job: JobState) -> schemas.Job:
    notice = notice_of(job)
    outcomes = (attempt.outcome for attempt in reversed(job.history) if not attempt.undone)
    return _view(
        schemas.Job,
        job,
        name=notice.name if notice else None,
        service=_view(schemas.Service, notice.service) if notice and notice.service else None,
        contract=read_model.provenance[job.id].contract,
        stopping=job.stopping if job.running else None,
        rounds=job.terms.rounds,
        loss=next((outcome.loss for outcome in outcomes if outcome and outcome.advanced), None),
        convicted=sorted(job.convicted),
        updated=source(read_model.provenance[job.id].updated),
    )


def job_detail(read_model: ReadModel, job: JobState) -> schemas.JobDetail:
    said = [
        schemas.Remark(each.author, each.text, source(each.at))
        for each in job.announcements[-MAX_ANNOUNCEMENTS:]
    ]
    return _view(
        schemas.JobDetail,
        job,
        **asdict(job_summary(read_model, job)),
        deadline=None if job.settled else job.deadline,
        terms=_terms(job.terms),
        notice=_notice(notice) if (notice := notice_of(job)) else None,
        pipelines=[_pipeline(read_model, pipeline) for pipeline in job.pipelines],
        applicants=[schemas.Applicant(*each) for each in job.applicants.items()],
        waiting=said[-1] if said and _still_waits(job) else None,
        announcements=said,
        dismissals=[
            schemas.Remark(each.address, each.reason, source(each.at)) for each in job.dismissals
        ],
        appeals=[_view(schemas.Appeal, each) for each in job.appeals],
        payouts=_amounts(job.payouts),
        compensation=_amounts(job.compensation),
        slashed=_amounts(job.slashed),
        refund=str(job.refund) if job.settled else None,
    )


def round_of(job: JobState, attempt: AttemptState) -> schemas.Round:
    outcome, key = attempt.outcome, (attempt.round, attempt.attempt)
    appeals = [appeal for appeal in job.appeals if (appeal.round, appeal.attempt) == key]
    parts = attempt, *job.late_work_of(attempt)
    seats = (_seat(job, part, seat, appeals) for part in parts for seat in part.seats)
    return _view(
        schemas.Round,
        attempt,
        status=_round_status(job, attempt),
        loss=outcome.loss if outcome else None,
        model=outcome.model if outcome else None,
        report=outcome.report if outcome else None,
        rollback=_view(schemas.Rollback, undo) if (undo := outcome and outcome.rollback) else None,
        seats=sorted(seats, key=lambda seat: seat.pipeline),
        closed=_source(outcome.at if outcome else _cut_short(job, attempt)),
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


def money_in(read_model: ReadModel) -> Mapping[Address, Money]:
    return money_by_address(read_model.parts.values())


def total_of(moneys: Iterable[Money]) -> schemas.Money:
    total: Counter[str] = Counter()
    for money in moneys:
        total.update(asdict(money))
    total["staked"], total["withdrawable"] = total["stake"], total["balance"]
    return schemas.Money(*(str(total[name]) for name in schemas.Money.__struct_fields__))


def node_of(read_model: ReadModel, node: state.NodeState, money: Money) -> schemas.Node:
    listing, totals = listing_of(node), read_model.totals.get(node.address) or Totals()
    return _view(
        schemas.Node,
        node,
        hardware=_hardware(node),
        portable=bool(listing and listing.portable),
        endpoint=(listing.endpoint or None) if listing else None,
        price=_price(listing.price) if listing and listing.price else None,
        serves=bool(listing and listing.serves),
        **asdict(total_of([money])),
        paid=str(money.earned),
        verdicts={verdict.value: totals.verdicts[verdict] for verdict in Verdict},
        funds_changed=_source(totals.funds_changed),
        rewards=link(f"/v1/rewards?address={node.address}"),
    )


def reward_status(job: JobState, address: Address) -> schemas.RewardStatus:
    if forfeited(job, address):
        return "forfeited"
    return "paid" if job.settled else "accruing"


def reward(read_model: ReadModel, job: JobState, address: Address) -> schemas.Reward:
    claim = read_model.provenance[job.id].claims[address]
    bond = job.terms.validator_bond if claim.role is Role.VALIDATOR else job.terms.bond
    return schemas.Reward(
        job=job.id,
        contract=read_model.provenance[job.id].contract,
        address=address,
        role=claim.role,
        status=reward_status(job, address),
        settled=job.settled is not None,
        earned=str(job.earned.get(address, 0)),
        pending=str(pending_in(job, address)),
        paid=str(job.payouts.get(address, 0)),
        compensation=str(job.compensation.get(address, 0)),
        bond_at_risk=str(bond if address in job.convicted and not job.settled else 0),
        slashed=str(job.slashed.get(address, 0)),
        source=source(job.settled or claim.changed),
    )


def _view(kind: type[R], shown: object, **given: object) -> R:
    """Each field of `kind` that is not given is `shown`'s of the same name."""
    names = (name for name in kind.__struct_fields__ if name not in given)
    return kind(**{name: as_json(name, getattr(shown, name)) for name in names}, **given)


def _notice(notice: Notice) -> schemas.Notice:
    named = {"arithmetic": notice.arithmetic or "native", "audit": notice.audit or "segments"}
    return _view(schemas.Notice, notice, **named)


def _still_waits(job: JobState) -> bool:
    """Whether the latest announcement is news. There must be one."""
    opened = job.history[-1].opened if job.history else job.posted
    hiring = job.status is JobStatus.HIRING and not job.finishing
    return hiring and job.announcements[-1].at.block >= opened.block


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
    challenge = asked and _view(
        schemas.Challenge, asked, segments=len(asked.segments), source=source(asked.at)
    )
    return _view(
        schemas.Seat,
        seat,
        stage=None if seat.role is Role.SERVER else seat.stage,
        late=attempt.late,
        pending=job.still_open(attempt) is not None,
        committed=attempt.has_committed(address),
        equivocated=address in attempt.equivocated,
        update=signed.commitment.update if signed else None,
        verdict=outcome.verdicts[address] if outcome else None,
        reason=explain(outcome.reasons[address]) if outcome else None,
        reason_code=outcome.reasons[address] if outcome else None,
        wage=str(attempt.wages.get(address, 0) + attempt.compensation.get(address, 0)),
        challenge=challenge,
        appeals=[_view(schemas.Appeal, each) for each in appeals if each.subject == address],
    )


def _pipeline(read_model: ReadModel, pipeline: state.PipelineState) -> schemas.Pipeline:
    stages = []
    for stage, trainer in enumerate(pipeline.trainers):
        hardware = _hardware(read_model.nodes[trainer]) if trainer else None
        device = hardware.device if hardware else None
        stages.append(schemas.Stage(stage, trainer, device, pipeline.shares_bps[stage]))
    return schemas.Pipeline(pipeline.index, pipeline.server, pipeline.requested, stages)


def _price(price: Price) -> schemas.Price:
    amounts = {
        name: str(getattr(price, name)) for name in ("per_petaflop", "per_ether", "min_wage")
    }
    return _view(schemas.Price, price, **amounts)


def _hardware(node: state.NodeState) -> schemas.Hardware | None:
    listing = listing_of(node)
    return _view(schemas.Hardware, listing.hardware) if listing else None


def _terms(terms: Terms) -> schemas.Terms:
    # Unlike an entry, this shows even the zero address as it was given.
    fields = as_json("terms", terms) | {"panel": terms.panel, "allow": terms.allow}
    names = schemas.Terms.__struct_fields__
    return convert({name: fields[name.removesuffix("_seconds")] for name in names}, schemas.Terms)


def _amounts(amounts: Mapping[Address, int]) -> dict[str, str]:
    return {address: str(wei) for address, wei in amounts.items()}


def _source(at: Stamp | None) -> schemas.Source | None:
    return source(at) if at else None
