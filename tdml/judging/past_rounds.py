"""Replaying a seat's earlier rounds in full, to clear its carried state or to roll back."""

import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tdml.judging.audit import Auditor
from tdml.judging.context import RoundContext
from tdml.judging.report import Audit, Rollback
from tdml.judging.sources import ClosedRound, EvidenceSource, History
from tdml.protocol.state import AttemptState, Seat
from tdml.protocol.terms import Verdict
from tdml.wallet import Address


@dataclass(frozen=True)
class _Forgery:
    round: int
    forger: Address
    conviction: Audit


class PastRounds:
    """Serves one attempt. What it has no time for is left to the next, through the report."""

    def __init__(
        self, context: RoundContext, history: History, source: EvidenceSource, auditor: Auditor
    ) -> None:
        self._context, self._history = context, history
        self._source, self._auditor = source, auditor
        self.replayed_through = dict(last.replayed_through if (last := history.last_report) else {})
        self.out_of_time = False
        """Whether `find_rollback` left some of a convict's rounds unreplayed."""
        self._audits: dict[tuple[int, Address], Audit] = {}
        self._locks = {each.index: threading.Lock() for each in context.attempt.pipelines}

    def clear_state(self, seat: Seat) -> Audit | None:
        """Replay all that led to the state which a seat began with. It may give a conviction."""
        if self._context.previous_update(seat) is None:
            return None
        with self._locks[seat.pipeline]:  # its stages share the inputs that are rebuilt
            for attempt in self._history.standing:
                if not self._is_due(attempt, seat.address):
                    continue
                closed = self._open(attempt) if self._source.has_time() else None
                if closed is None or (then := closed.worker(seat.address)) is None:
                    return None
                if (audit := self._replay(closed, then)).failure:
                    return self._auditor.state.conviction(closed, then, audit)
                self.replayed_through[seat.address] = attempt.round
        return None

    def find_rollback(self, convicts: Collection[Address]) -> Rollback | None:
        """The first round to aggregate a convict's forged work, or what was built on its state."""
        tainted: dict[Address, _Forgery] = {}
        self.out_of_time = False
        for attempt, convict in self._due(convicts):
            if convict in tainted and not carries_state(self._context, attempt, convict):
                del tainted[convict]
            if convict not in tainted:
                if not self._source.has_time():
                    self.out_of_time = True
                    return None
                if forgery := self._forgery_behind(attempt, convict):
                    tainted[convict] = forgery
                else:
                    self.replayed_through[convict] = attempt.round
            forgery = tainted.get(convict)
            # A standby may lack the round, and with it the model that the job would go back to.
            if forgery and was_aggregated(attempt, convict) and self._open(attempt):
                found = forgery.conviction
                return Rollback(
                    attempt.round,
                    convict,
                    forgery.round,
                    forgery.forger,
                    found.detail,
                    found.carried,
                )
        for convict in tainted:  # its forgery never reached the model
            self.replayed_through[convict] = self._history.standing[-1].round
        return None

    def _due(self, convicts: Collection[Address]) -> Iterator[tuple[AttemptState, Address]]:
        for attempt in self._history.standing:
            yield from ((attempt, each) for each in sorted(convicts) if self._is_due(attempt, each))

    def _is_due(self, attempt: AttemptState, address: Address) -> bool:
        verdict = attempt.outcome.verdicts.get(address) if attempt.outcome else None
        unseen = attempt.round > self.replayed_through.get(address, 0)
        return unseen and verdict is not None and verdict.paid

    def _forgery_behind(self, attempt: AttemptState, convict: Address) -> _Forgery | None:
        """If its inputs cannot be rebuilt, a stage that fed it has forged them."""
        closed = self._open(attempt)
        if closed is None or (own := closed.worker(convict)) is None:
            return None
        if not self._replay(closed, own).failure:
            return None
        for seat in (own, *closed.context.group(own.pipeline)):
            if seat.address in closed.deliveries:
                found = self._auditor.state.conviction(closed, seat, self._replay(closed, seat))
                if found:
                    return _Forgery(attempt.round, seat.address, found)
        return None

    def _open(self, attempt: AttemptState) -> ClosedRound | None:
        return self._auditor.state.earlier(attempt.round)

    def _replay(self, closed: ClosedRound, seat: Seat) -> Audit:
        finding = closed.report.finding(seat.address)
        if finding and finding.audit.clears(self._context.spec.recipe.segments):
            return finding.audit
        if (key := (closed.context.attempt.round, seat.address)) not in self._audits:
            self._audits[key] = self._auditor.replay_closed(closed, seat)
        return self._audits[key]


def was_aggregated(attempt: AttemptState, address: Address) -> bool:
    return attempt.outcome is not None and attempt.outcome.verdicts.get(address) is Verdict.ACCEPTED


def carries_state(context: RoundContext, attempt: AttemptState, address: Address) -> bool:
    """Whether a seat began that attempt from the state of the round before."""
    return context.spec.recipe.carry_state and address in attempt.previous_updates
