"""Which pipelines go on from the state that they ended the round before with."""

from collections.abc import Iterable

from tdml.core import Digest
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, PipelineState
from tdml.wallet import Address

USABLE = frozenset({Reason.AGGREGATED, Reason.CLEARED, Reason.NOT_SELECTED})
"""The reasons for work that was whole, finite and passed its audit."""


def previous_updates(
    before: AttemptState | None, pipelines: Iterable[PipelineState]
) -> dict[Address, Digest]:
    """A pipeline goes on if it has the same trainers and plan, and their work was usable.

    Its stages go on or start afresh together, or the holders of a tied weight would part.
    """
    if before is None or before.outcome is None:
        return {}
    usable = {a for a, reason in before.outcome.reasons.items() if reason in USABLE}
    return {
        trainer: before.commitments[trainer].commitment.update
        for now in pipelines
        if (then := before.pipeline(now.index))
        and (then.trainers, then.plan) == (now.trainers, now.plan)
        and all(each in usable and each in before.commitments for each in now.trainers)
        for trainer in filter(None, now.trainers)
    }
