"""Getting at the optimizer state that a pipeline began a round with, and checking its origin.

Each round's gradient hash binds the state, so any copy with the right digest will do: one that was
handed in or kept as evidence, the trainer's own, or one that a replay leaves behind.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from tdml.core import Digest, FormatError, MissingBlobError, encode
from tdml.core.blobs import JoinedBlobs
from tdml.judging.context import RoundContext
from tdml.judging.report import Audit
from tdml.judging.sources import ClosedRound, EvidenceSource
from tdml.protocol.reasons import Reason
from tdml.protocol.state import Seat
from tdml.protocol.terms import Verdict
from tdml.training.updates import carried_by
from tdml.wallet import Address

ReplayInFull = Callable[[ClosedRound, Seat], Audit]

_ALWAYS_IN_TIME = 4
"""Every deadline for judging allows for replaying so many earlier rounds."""


def starting_blobs(context: RoundContext, seat: Seat) -> list[Digest]:
    """The update of the round before and, once that is at hand, the state that it binds."""
    if (update := context.previous_update(seat)) is None:
        return []
    try:
        return [update, carried_by(update, context.stores.carried)]
    except (MissingBlobError, FormatError):
        return [update]


class CarriedState:
    """Serves the audits of one attempt."""

    def __init__(self, context: RoundContext, source: EvidenceSource, replay: ReplayInFull) -> None:
        self._context, self._source, self._replay = context, source, replay
        self._locks = {each.index: threading.Lock() for each in context.attempt.pipelines}
        self._forgeries: dict[int, dict[Address, Audit]] = {}
        self.out_of_time: set[int] = set()
        """The pipelines whose earlier rounds could not all be replayed before the deadline."""

    def missing(self, seat: Seat) -> list[Digest]:
        return self._missing(self._context, seat)

    def obtain(self, seat: Seat) -> bool:
        """Ask the seat for the state that it began with, unless that is here."""
        return self._obtain(self._context, seat)

    def rebuild(self, seat: Seat) -> Audit | None:
        """Obtain the state, or else replay the rounds that made it, which may show a forgery."""
        return None if self.obtain(seat) else self.forgery(seat)

    def keep(self, seat: Seat) -> tuple[Digest, ...]:
        """Put that state among the attempt's evidence."""
        return self._keep(self._context, [seat])

    def forgery(self, seat: Seat) -> Audit | None:
        """Replay the round before, and as many more as it takes to reach a state that is here."""
        if self._context.previous_update(seat) is None:
            return None
        with self._locks[seat.pipeline]:
            if seat.pipeline not in self._forgeries:
                self._forgeries[seat.pipeline] = self._replay_past(seat.pipeline)
            return self._forgeries[seat.pipeline].get(seat.address)

    def was_cleared(self, seat: Seat) -> bool:
        """Whether the round that made its state has been replayed in full already."""
        context = self._context
        closed = self.earlier(context.attempt.round - 1) if context.previous_update(seat) else None
        finding = closed.report.finding(seat.address) if closed else None
        return finding is not None and finding.audit.clears(context.spec.recipe.segments)

    def is_beyond_interval(self, seat: Seat) -> bool:
        """Whether the evidence has no state to rebuild its own from, as near as the job says."""
        most = self._context.spec.recipe.state_interval
        if most is None or not self.missing(seat):
            return False
        return sum(1 for _ in islice(self._past(seat.pipeline), most + 1)) > most

    def forgery_in(self, number: int, seat: Seat) -> Audit | None:
        """Replay the one earlier round that a conviction names."""
        closed = self.earlier(number) if number < self._context.attempt.round else None
        then = closed.worker(seat.address) if closed else None
        return (
            self.conviction(closed, then, self._replay(closed, then)) if closed and then else None
        )

    def _replay_past(self, pipeline: int) -> dict[Address, Audit]:
        for done, closed in enumerate(reversed(list(self._past(pipeline)))):
            if done >= _ALWAYS_IN_TIME and not self._source.has_time():
                self.out_of_time.add(pipeline)
                break
            audits = {seat: self._replay(closed, seat) for seat in closed.context.group(pipeline)}
            if any(audit.failure for audit in audits.values()):
                found = {s.address: self.conviction(closed, s, a) for s, a in audits.items()}
                return {address: audit for address, audit in found.items() if audit}
        return {}

    def conviction(self, closed: ClosedRound, seat: Seat, audit: Audit) -> Audit | None:
        """What the audit of an earlier round means for this one."""
        if not audit.failure or audit.failure.verdict is not Verdict.FRAUD:
            return None
        context = closed.context
        return Audit(
            Reason.FORGED_STATE,
            f"in round {context.attempt.round}, {audit.detail or audit.failure.text}",
            carried=self._keep(context, context.group(seat.pipeline)),
            forged_round=context.attempt.round,
        )

    def _past(self, pipeline: int) -> Iterator[ClosedRound]:
        """The pipeline's earlier rounds, latest first, as far as one whose start is at hand."""
        number, ask = self._context.attempt.round, True
        while closed := self.earlier(number := number - 1):
            yield closed
            context = closed.context
            if all(self._obtain(context, seat, ask=ask) for seat in context.group(pipeline)):
                return
            ask = False  # a trainer keeps the states of its last two rounds only

    def earlier(self, number: int) -> ClosedRound | None:
        """An earlier round, whose replay leaves its states where this attempt finds them."""
        if (closed := self._source.earlier_round(number)) is None:
            return None
        carried = JoinedBlobs(self._context.stores.carried, closed.context.stores.artifacts)
        stores = replace(closed.context.stores, carried=carried)
        return replace(closed, context=replace(closed.context, stores=stores))

    def _obtain(self, context: RoundContext, seat: Seat, *, ask: bool = True) -> bool:
        before = context.attempt.round - 1
        if self._missing(context, seat) and context.spec.recipe.hands_in_state(before):
            self._copy_handed_in(before, seat)
        while missing := self._missing(context, seat):
            shown = ask and self._source.request(seat, missing)
            if not shown or missing == self._missing(context, seat):
                return False
        return True

    def _copy_handed_in(self, number: int, seat: Seat) -> None:
        if (closed := self.earlier(number)) and (delivery := closed.deliveries.get(seat.address)):
            stores, state = closed.context.stores, delivery.update.carried
            stores.carried.put(encode(delivery.update))
            if state and state in stores.artifacts:
                stores.carried.put(stores.artifacts.get(state))

    def _missing(self, context: RoundContext, seat: Seat) -> list[Digest]:
        return [d for d in self._retained(context, seat) if d not in context.stores.carried]

    def _retained(self, context: RoundContext, seat: Seat) -> list[Digest]:
        """A conviction may cite them, so what is found here must stay."""
        self._source.retain(digests := starting_blobs(context, seat))
        return digests

    def _keep(self, context: RoundContext, seats: list[Seat]) -> tuple[Digest, ...]:
        carried, evidence = context.stores.carried, self._context.stores.artifacts
        held = tuple(d for seat in seats for d in self._retained(context, seat) if d in carried)
        for digest in held:
            if digest not in evidence:
                evidence.put(carried.get(digest))
        return held
