"""How a panel member votes on an appeal in a service.

Only a trainer's conviction has evidence. The chain decides every other appeal, so none of those
can be won by keeping a validator from being heard.
"""

from tdml.core import Bytes
from tdml.judging.hearing import Opinion
from tdml.protocol.state import AppealState, JobState
from tdml.protocol.terms import Role, Ruling, Verdict
from tdml.serving.evidence import Claim
from tdml.serving.replay import InconclusiveError, Replayer


def service_opinion_from_chain(job: JobState, appeal: AppealState) -> Opinion | None:
    """None for an appeal that needs the validator's evidence."""
    window = job.attempt(appeal.round, appeal.attempt)
    if window is None or (outcome := window.outcome) is None:
        return Opinion(Ruling.DISMISSED, "a service makes no model to hand over")
    if (seat := window.seat(appeal.subject or "")) is None:
        if outcome.rollback or outcome.model != job.terms.model:
            return Opinion(Ruling.OVERTURNED, "the validator changed the model that is served")
        return Opinion(Ruling.UPHELD, "the window kept the model that is served")
    if appeal.appellant == job.client:
        return Opinion(Ruling.DISMISSED, "only the owner holds a replica's answers")
    if seat.role is Role.SERVER:
        return Opinion(Ruling.OVERTURNED, "a server signs no answers, and had committed")
    if outcome.verdicts[seat.address] is not Verdict.FRAUD:
        return Opinion(Ruling.OVERTURNED, "a seat that commits is paid unless it answers wrongly")
    return None


def opinion_on_answer(replayer: Replayer, claim: Claim, packed: Bytes) -> Opinion:
    """`claim` must have no `flaw`. A `TdmlError` is the member's own fault."""
    answer = claim.signed.answer
    try:
        wrong = replayer.first_wrong([claim], packed)
    except InconclusiveError as error:
        return Opinion(Ruling.DISMISSED, str(error).rstrip("."))
    if wrong:
        return Opinion(Ruling.UPHELD, f"its answer to batch {answer.number} does not replay")
    return Opinion(Ruling.OVERTURNED, f"its answer to batch {answer.number} replays to the bit")
