"""Keeping the rounds that no audit looked at within reach of a later replay.

Where whole rounds are drawn, most are paid unseen and no state is handed in. A forger must not be
able to put such a round beyond replay, or make replaying it take longer than the deadlines allow.
So a replayed round keeps the state that it began with as evidence, and a round is replayed at once
if that evidence is getting old, or if the round could not be run again from it.
"""

from functools import cached_property

from msgspec import structs

from tdml.judging.audit import Auditor
from tdml.judging.context import RoundContext
from tdml.judging.report import Audit, Report
from tdml.judging.sources import EvidenceSource
from tdml.protocol.state import Seat


class UnreplayedRounds:
    """Serves the audits of one attempt. Where segments are drawn it has nothing to do."""

    def __init__(self, context: RoundContext, source: EvidenceSource, auditor: Auditor) -> None:
        self._context, self._source, self._auditor = context, source, auditor
        self._interval = context.spec.recipe.state_interval

    def why_due(self, pipeline: int) -> str | None:
        """Why a pipeline's round is replayed whatever the draw, if it is."""
        if self._context.scheme.checkpoints:
            return None
        if self.is_overdue(pipeline):
            return "the state from which it could be rebuilt is too old"
        if not self._auditor.pipelines.can_run(pipeline):
            return "its pipeline could not be run again later"
        return None

    def is_overdue(self, pipeline: int) -> bool:
        if self._context.scheme.checkpoints or self._interval is None:
            return False
        return max(map(self._rounds_to_start, self._context.group(pipeline))) >= self._interval

    def record(self, seat: Seat, audit: Audit) -> Audit:
        """Keep a replayed round's starting state, and note how far back the last one lies."""
        context = self._context
        if context.scheme.checkpoints or self._interval is None or audit.failure:
            return audit
        if not audit.clears(context.spec.recipe.segments):
            return structs.replace(audit, rounds_to_rebuild=self._rounds_to_start(seat) + 1)
        rounds = 1 if self._auditor.pipelines.can_run(seat.pipeline) else None
        carried = self._auditor.state.keep(seat)
        return structs.replace(audit, carried=carried, rounds_to_rebuild=rounds)

    def _rounds_to_start(self, seat: Seat) -> int:
        """Those that a replay takes to reach the state which the seat began with."""
        if self._context.previous_update(seat) is None:
            return 0
        finding = self._report_before.finding(seat.address) if self._report_before else None
        return (finding.audit.rounds_to_rebuild if finding else None) or self._interval or 0

    @cached_property
    def _report_before(self) -> Report | None:
        """A standby answers for its own rounds, so it takes no count from the other validator."""
        attempt = self._context.attempt
        closed = self._source.earlier_round(attempt.round - 1)
        own = closed and closed.context.attempt.by_standby == attempt.by_standby
        return closed.report if closed and own else None
