"""A second look at a rollback, by someone who does not trust the validator that called for it."""

from tdml.core import FormatError
from tdml.judging.audit import Auditor
from tdml.judging.context import RoundContext
from tdml.judging.past_rounds import carries_state, was_aggregated
from tdml.judging.report import Report
from tdml.judging.sources import ClosedRound, OpenRound, StoredEvidence
from tdml.proof.executor import Executor


class UnprovenError(FormatError):
    """The evidence neither bears a claim out nor refutes it, on this machine."""


def rollback_flaw(
    context: RoundContext, report: Report, executor: Executor, open_round: OpenRound
) -> str | None:
    """Why the report's rollback is wrong, if it is. It needs the rows of the forged round's seat.

    `open_round` must give the rounds as they stood at this attempt. Raises a `TdmlError` if
    evidence is missing, and `UnprovenError` if the forged round cannot be replayed here.
    """
    if (rollback := report.rollback) is None:
        return None
    if report.advanced or report.model != context.attempt.start_model:
        return "the round both advanced and was rolled back"
    if not 1 <= rollback.forged_round <= rollback.round < context.attempt.round:
        return "the rollback names no earlier round"
    auditor = Auditor(context, {}, executor, StoredEvidence(open_round))

    def earlier(number: int) -> ClosedRound:
        if (closed := auditor.state.earlier(number)) is None:
            raise UnprovenError(f"Round {number} is not among the evidence.")
        return closed

    forged = earlier(rollback.forged_round)
    seat, forger = forged.worker(rollback.seat), forged.worker(rollback.forger)
    if seat is None or forger is None or forger not in forged.context.group(seat.pipeline):
        return f"{rollback.seat} had no part in the work that is said to be forged"
    attempt = forged.context.attempt
    for number in range(rollback.forged_round + 1, rollback.round + 1):
        attempt = earlier(number).context.attempt
        if not carries_state(context, attempt, rollback.seat):
            return f"round {number} did not start from the state that is said to be forged"
    if not was_aggregated(attempt, rollback.seat):
        return f"round {rollback.round} did not aggregate the work of {rollback.seat}"
    audit = auditor.replay_closed(forged, forger)
    if audit.failure is None:
        return f"the work of {rollback.forger} in round {rollback.forged_round} replays to the bit"
    if auditor.state.conviction(forged, forger, audit) is None:
        raise UnprovenError(f"Round {rollback.forged_round} cannot be replayed: {audit.detail}.")
    return None
