"""Holding a validator's report against the chain. None of this needs a tensor."""

from collections.abc import Iterator

from tdml.judging.combiner import Combiner
from tdml.judging.context import RoundContext
from tdml.judging.report import Finding, Report
from tdml.proof import merkle
from tdml.protocol.commitment import hash_secret
from tdml.protocol.reasons import Reason
from tdml.protocol.state import Outcome, Seat
from tdml.protocol.terms import Verdict


def report_flaws(context: RoundContext, outcome: Outcome, report: Report) -> Iterator[str]:
    attempt = context.attempt
    for address, signed in [*attempt.commitments.items(), *attempt.equivocated.items()]:
        if signed.recover(context.domain) != address:
            yield f"a commitment of {address} does not bear its signature"
    if hash_secret(outcome.secret) != attempt.secret_hash:
        yield "the secret for the audit draw is not the one that was committed to"
    loss = report.score.loss if report.score else None
    if (report.model, report.advanced, loss) != (outcome.model, outcome.advanced, outcome.loss):
        yield "the report names another model or loss than the chain"
    said, done = report.rollback, outcome.rollback
    if (said and (said.round, said.seat)) != (done and (done.round, done.seat)):
        yield "the report names another rollback than the chain"
    if report.fold != context.fold:
        yield f"the updates were scored on fold {report.fold}, which is not this round's"
    if sorted(finding.address for finding in report.findings) != sorted(outcome.verdicts):
        yield "the report does not have one finding for each seat"


def selection_flaw(combiner: Combiner, outcome: Outcome, report: Report) -> str | None:
    """Why the aggregated pipelines do not follow from the verdicts and scores, if they do not."""
    workers = combiner.context.workers
    accepted = {s.pipeline for s in workers if outcome.verdicts[s.address] is Verdict.ACCEPTED}
    if accepted != set(report.aggregated):
        return "the accepted seats are not those of the aggregated pipelines"
    return combiner.selection_flaw(outcome, report) if outcome.advanced else None


def eligible_losses(context: RoundContext, outcome: Outcome, report: Report) -> dict[int, float]:
    """The reported loss of each pipeline that was whole, finite and paid."""

    def sound(seat: Seat) -> bool:
        finding = report.finding(seat.address)
        return bool(finding and finding.delivery) and outcome.verdicts[seat.address].paid

    return {
        pipeline.index: score.loss
        for pipeline in context.attempt.pipelines
        if (score := report.scores.get(pipeline.index))
        and score.loss is not None
        and all(map(sound, context.group(pipeline.index)))
    }


def finding_flaw(
    context: RoundContext,
    outcome: Outcome,
    seat: Seat,
    finding: Finding,
    last_report: Report | None = None,
) -> str | None:
    """Why a finding does not bear out the seat's verdict, if it does not.

    `last_report` is that of the attempt that closed before this one.
    """
    address, audit = seat.address, finding.audit
    if (finding.verdict, finding.reason) != (outcome.verdicts[address], outcome.reasons[address]):
        return f"the report's verdict on {address} is not the one on the chain"
    drawn = context.sample(outcome.secret, seat)
    if finding.delivery and finding.sampled != drawn:
        return f"the draw for {address} is segments {list(drawn)}, not {list(finding.sampled)}"
    if finding.verdict is Verdict.FRAUD and not _has_grounds(context, seat, finding):
        return f"{address} was convicted with no valid fraud proof"
    if finding.reason is Reason.NOT_OPENED and not was_warned(context, seat, last_report):
        return f"{address} was unpaid for opening nothing, and was never challenged"
    if finding.verdict.paid and seat in context.workers:
        if not finding.delivery:
            return f"{address} was paid with no update to show"
        if skipped := sorted(set(drawn) - set(audit.replayed)):
            return f"{address} was paid, and its drawn segments {skipped} were not replayed"
        if audit.replayed and not audit.exact and context.notice.replay == "exact":
            return f"{address} was only screened, and the job demands exact replay"
    return None


def was_warned(context: RoundContext, seat: Seat, last_report: Report | None) -> bool:
    """Whether a seat that opened nothing was challenged, or had been excused once already."""
    excused = last_report.offline if last_report else ()
    return seat.address in context.attempt.challenges or seat.address in excused


def _has_grounds(context: RoundContext, seat: Seat, finding: Finding) -> bool:
    attempt, leaf = context.attempt, finding.audit.fraud_proof
    if finding.reason is Reason.EQUIVOCATION:
        return seat.address in attempt.equivocated
    if finding.reason is Reason.MISSED_CHALLENGE:
        challenge = attempt.challenges.get(seat.address)
        return challenge is not None and challenge.answer is None
    signed = attempt.commitments.get(seat.address)
    if signed is None or finding.delivery is None:
        return False
    if finding.reason is not Reason.REPLAY_MISMATCH:
        return True  # its traces are the proof, and a review reads them
    leaves = context.spec.recipe.segments + 2  # the start, each segment's end, and the numerics
    return leaf is not None and merkle.includes(
        signed.commitment.trace, leaf.claimed, leaf.segment + 1, leaves, leaf.proof
    )
