"""How a panel member votes on version 2 of the contracts, where a ruling can cost a bond.

`overturned` and `upheld` say what the evidence shows. `restored` says only that the validator did
not show evidence that it should hold. Whatever else keeps a member from telling is `dismissed`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import structs

from tdml.core import FormatError
from tdml.judging.context import RoundContext
from tdml.judging.report import Audit, Finding, Report
from tdml.judging.review import Review, committed_deliveries
from tdml.judging.rollback_review import UnprovenError
from tdml.judging.sources import OpenRound
from tdml.proof.executor import Executor
from tdml.proof.profile import Profile
from tdml.protocol.acknowledgement import absence_stands
from tdml.protocol.commitment import Domain
from tdml.protocol.metadata import ListedProfile, computes, notice_of, pool_of
from tdml.protocol.settlement import convicted_on_appeal
from tdml.protocol.state import AppealState, AttemptState, JobState, Seat
from tdml.protocol.terms import Ruling, Verdict


@dataclass(frozen=True)
class Opinion:
    ruling: Ruling
    grounds: str


def promises_replay(job: JobState) -> bool:
    return (notice := notice_of(job)) is not None and notice.promises_replay


def outside_pool(job: JobState, profile: Profile) -> bool:
    """Whether the job promises replay by a drawn panel, whose pool has another profile."""
    notice, pool = notice_of(job), job.terms.panel_pool
    if notice is None or pool is None or notice.portable or not notice.promises_replay:
        return False
    machine = ListedProfile(profile.build, profile.device, profile.instructions)
    return pool_of(notice.execution_version, machine) != pool


def cannot_serve_pool(job: JobState, own: Profile) -> bool:
    """Whether a validator with that profile is outside the pool, and its CPU alone is too."""
    return outside_pool(job, own) and outside_pool(job, structs.replace(own, device="cpu"))


def seats_to_replay(job: JobState, appeal: AppealState) -> list[Seat]:
    """Those whose rows a panel must see."""
    if (attempt := job.attempt(appeal.round, appeal.attempt, appeal.subject)) is None:
        return []
    if appeal.subject or job.contracts_version == 1:
        return list(filter(None, [attempt.seat(appeal.subject or "")]))
    works = attempt, *late_work_to_review(job, appeal)
    seats = [seat for work in works for seat in _convicted_before(job, appeal, work)]
    if rollback := attempt.outcome and attempt.outcome.rollback:
        # It may have left its seat since. Nobody has had two.
        seats += list(filter(None, (each.seat(rollback.seat) for each in job.history)))[:1]
    return seats


def late_work_to_review(job: JobState, appeal: AppealState) -> list[AttemptState]:
    """An appeal on an aggregate covers the audits of its late seats that were convicted since."""
    if appeal.subject or (attempt := job.attempt(appeal.round, appeal.attempt)) is None:
        return []
    return [work for work in job.late_work_of(attempt) if _convicted_before(job, appeal, work)]


def evidence_due(context: RoundContext, report: Report) -> Report:
    """The report, less blobs that no honest one lists. They could run a hearing out of time."""
    most_carried = 2 * len(context.workers)  # of each, an update and the state that it binds

    def trimmed(finding: Finding) -> Finding:
        audit = structs.replace(
            finding.audit,
            fraud_proof=finding.audit.fraud_proof if finding.verdict is Verdict.FRAUD else None,
            orphans=finding.audit.orphans if context.mode.elastic else (),
            carried=finding.audit.carried[:most_carried],
        )
        return structs.replace(finding, audit=audit)

    findings = filter(None, (report.finding(seat.address) for seat in context.workers))
    rollback = report.rollback and structs.replace(
        report.rollback, carried=report.rollback.carried[:most_carried]
    )
    return structs.replace(report, findings=tuple(map(trimmed, findings)), rollback=rollback)


def check_deliveries(context: RoundContext, report: Report) -> None:
    """Raise `FormatError` for one that its validator had to refuse. It reads no update."""
    deliveries = committed_deliveries(context, report)
    for seat in (each for each in context.workers if each.address in deliveries):
        most = context.mode.max_update_blobs(context.task(seat))
        if len(deliveries[seat.address].update.digests) > most:
            raise FormatError(f"The update of {seat.address} has more parts than its stage.")


def opinion_from_chain(job: JobState, appeal: AppealState, domain: Domain) -> Opinion | None:
    """For an appeal that needs nothing from the validator."""
    attempt = job.attempt(appeal.round, appeal.attempt, appeal.subject)
    if not (attempt and attempt.outcome and (seat := attempt.seat(appeal.subject or ""))):
        return None
    if not computes(job, seat):
        ruling = Ruling.UPHELD if appeal.appellant == job.client else Ruling.OVERTURNED
        return Opinion(ruling, "the chain shows all that a server does")
    if attempt.outcome.verdicts[seat.address] is not Verdict.ABSENT:
        return None
    if absence_stands(job, attempt, seat.address, domain, appeal.evidence):
        return Opinion(Ruling.UPHELD, "nothing shows that the seat handed in what it owed")
    return Opinion(Ruling.RESTORED, "the validator acknowledged the update that it calls absent")


def opinion_from_evidence(
    job: JobState,
    appeal: AppealState,
    context: RoundContext,
    report: Report,
    executor: Executor,
    open_round: OpenRound,
    late: Sequence[tuple[RoundContext, Report]] = (),
) -> Opinion:
    """The attempt's evidence must be in the stores. A `TdmlError` is the member's own fault.

    `late` is that of `late_work_to_review`.
    """
    try:
        review = Review(context, report, executor, open_round)
        reviews = review, *(Review(*each, executor, open_round) for each in late)
    except FormatError as error:
        return Opinion(Ruling.RESTORED, str(error))
    if (seat := context.attempt.seat(appeal.subject or "")) is None:
        skipped = (why for each in reviews for why in _skipped_audits(each, job, appeal))
        return _on_aggregate(review, skipped)
    if appeal.appellant == job.client:
        return _on_paid_seat(review, seat, job)
    return _on_unpaid_seat(review, seat, promises_replay(job))


def _convicted_before(job: JobState, appeal: AppealState, attempt: AttemptState) -> list[Seat]:
    """By the client, for this attempt. Later rulings are left out, so that all members agree."""
    return [
        seat
        for seat in attempt.seats
        if (earlier := convicted_on_appeal(job, attempt, seat.address))
        and earlier.resolved
        and earlier.resolved.block <= appeal.filed.block
    ]


def _on_aggregate(review: Review, skipped_audits: Iterator[str]) -> Opinion:
    if skipped := next(skipped_audits, None):
        return Opinion(Ruling.OVERTURNED, skipped)
    try:
        flaw = review.aggregate_flaw() or _rollback_flaw(review)
    except UnprovenError as error:
        return Opinion(Ruling.DISMISSED, str(error))
    except FormatError as error:
        return Opinion(Ruling.RESTORED, f"what is shown cannot be aggregated: {error}")
    return Opinion(Ruling.OVERTURNED if flaw else Ruling.UPHELD, flaw or "the aggregate holds")


def _rollback_flaw(review: Review) -> str | None:
    said, done = review.report.rollback, review.outcome.rollback
    if done is None:
        return None
    if said is None or (said.round, said.seat) != (done.round, done.seat):
        return "the report gives no grounds for the rollback"
    return review.rollback_flaw()


def _skipped_audits(review: Review, job: JobState, appeal: AppealState) -> Iterator[str]:
    """Audits that were pending at the close are due once a later close says that they are done."""
    attempt = review.context.attempt
    names = [(each.round, each.attempt) for each in job.history]
    following = job.history[names.index((attempt.round, attempt.attempt)) + 1 :]
    later = [a.outcome for a in following if a.outcome and a.outcome.at.block <= appeal.filed.block]
    for seat in _convicted_before(job, appeal, attempt):
        caught = any(each.verdicts.get(seat.address) is Verdict.FRAUD for each in later)
        due = review.outcome.audited or (any(each.audited for each in later) and not caught)
        if due and (skipped := _skipped_audit(review, seat)):
            yield skipped


def _skipped_audit(review: Review, seat: Seat) -> str | None:
    """Why the audit that the validator's secret drew must have caught a seat, if it must.

    Only the first forged segment is known to start from a checkpoint that an audit would accept,
    so a draw of later ones proves nothing.
    """
    context, finding = review.context, review.report.finding(seat.address)
    if finding is None or seat.address not in review.deliveries:
        return None
    if fault := review.auditor.check_trace(seat):
        return f"{seat.address} was paid for a trace that no audit passes: {fault.detail}"
    delivery, claimed = review.deliveries[seat.address], finding.audit
    drawn = context.segments_to_audit(review.outcome.secret, seat, delivery)
    # A report that left its audits pending could not list them yet.
    passed = claimed.replayed if review.outcome.audited else drawn
    if skipped := sorted(set(drawn) - set(passed)):
        return f"segments {skipped} of {seat.address} were drawn, and not replayed"
    if not claimed.exact and context.notice.replay != "exact":
        return None
    proof = review.replay(seat).fraud_proof
    if proof and proof.segment in passed:
        return f"segment {proof.segment} of {seat.address} passed its audit, and does not replay"
    return None


def _on_paid_seat(review: Review, seat: Seat, job: JobState) -> Opinion:
    if seat.address not in review.deliveries:
        return Opinion(Ruling.RESTORED, "the seat was paid with no update to show")
    context, profile = review.context, review.deliveries[seat.address].numerics.profile
    # A probe that differs here is no such proof: machines with one profile can round differently.
    checked = context.spec.execution_version > 1 or context.notice.audit_rate
    if checked and outside_pool(job, profile):
        return Opinion(Ruling.RESTORED, f"no panel of this job can replay {profile}")
    # Or a validator could put its own seats beyond appeal, behind more rounds than a hearing has.
    if not context.scheme.checkpoints and review.auditor.state.is_beyond_interval(seat):
        return Opinion(Ruling.RESTORED, "the evidence has no recent state to replay the seat from")
    audit = review.replay(seat)
    if _convicts(audit):
        return Opinion(Ruling.OVERTURNED, audit.detail)
    if audit.failure:
        return Opinion(Ruling.DISMISSED, audit.detail)
    return Opinion(Ruling.UPHELD, "the seat's work replays to the bit")


def _on_unpaid_seat(review: Review, seat: Seat, replay_promised: bool) -> Opinion:
    verdict, finding = review.outcome.verdicts[seat.address], review.report.finding(seat.address)
    earlier = _replay_earlier(review, seat, finding.audit.forged_round if finding else None)
    if earlier and earlier.failure:
        return Opinion(Ruling.UPHELD if _convicts(earlier) else Ruling.DISMISSED, earlier.detail)
    if seat.address not in review.deliveries:
        return Opinion(Ruling.RESTORED, "the verdict has no update to show")
    audit = review.auditor.check_trace(seat)
    obstacle = None if audit else review.auditor.why_not_replayable(seat)
    if obstacle:
        own_doing = not replay_promised or _switched_numerics(review, seat)
        agreed = verdict is Verdict.UNVERIFIED and own_doing
        return Opinion(Ruling.UPHELD if agreed else Ruling.DISMISSED, obstacle)
    audit = audit or review.auditor.audit(seat, range(review.context.spec.recipe.segments))
    if _convicts(audit):
        return Opinion(Ruling.UPHELD, audit.detail)
    if not audit.failure:
        return Opinion(Ruling.OVERTURNED, "the seat's work replays to the bit")
    # A seat that was challenged owed the validator all that a replay of it needs.
    owed = verdict is Verdict.UNVERIFIED and seat.address in review.context.attempt.challenges
    return Opinion(Ruling.UPHELD if owed else Ruling.DISMISSED, audit.detail)


def _switched_numerics(review: Review, seat: Seat) -> bool:
    """Whether it delivered under others than it enrolled with. Its own signatures show that."""
    context, finding = review.context, review.report.finding(seat.address)
    enrolment = finding.enrolment if finding else None
    if enrolment is None or enrolment.signer(context.domain, context.job) != seat.address:
        return False
    return enrolment.differs_from(review.deliveries[seat.address])


def _replay_earlier(review: Review, seat: Seat, number: int | None) -> Audit | None:
    """The round that a conviction rests on. This one may follow faithfully from a forged state."""
    if number is None or number >= review.context.attempt.round:
        return None
    closed = review.auditor.state.earlier(number)
    then = closed.worker(seat.address) if closed else None
    return review.auditor.replay_closed(closed, then) if closed and then else None


def _convicts(audit: Audit) -> bool:
    return audit.failure is not None and audit.failure.verdict is Verdict.FRAUD
