"""Auditing all the seats of an attempt: which are sampled, and which are replayed in full."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from msgspec import structs

from tdml.judging.audit import Auditor
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.past_rounds import PastRounds
from tdml.judging.report import Audit, Report, Rollback
from tdml.judging.sources import EvidenceSource, History
from tdml.judging.unreplayed_rounds import UnreplayedRounds
from tdml.proof.executor import Executor
from tdml.protocol.reasons import Reason
from tdml.protocol.state import Seat
from tdml.protocol.terms import Verdict
from tdml.wallet import Address


class AttemptAudit:
    def __init__(
        self,
        context: RoundContext,
        secret: bytes,
        deliveries: Deliveries,
        executor: Executor,
        source: EvidenceSource,
    ) -> None:
        self._context, self._secret = context, secret
        self._deliveries, self._source = deliveries, source
        self._segments = range(context.spec.recipe.segments)
        self._auditor = Auditor(context, deliveries, executor, source)
        self._history = source.history() if context.spec.execution_version > 1 else History()
        self.past = PastRounds(context, self._history, source, self._auditor)
        self._unreplayed = UnreplayedRounds(context, source, self._auditor)
        last = self._history.last_report
        self.median_norm = self._history.median_norm
        self._finished: dict[Address, Audit] = {}
        self._excused = set(last.offline if last else ())

    def fetch_states(self, threads: ThreadPoolExecutor) -> None:
        """Start asking for those that `run` will need for whole rounds, since they come slowly.

        Being asked tells a seat that it was drawn, so the deliveries must be final.
        """
        context = self._context
        for seat in () if context.scheme.checkpoints else context.workers:
            due = context.sample(self._secret, seat) or self._unreplayed.is_overdue(seat.pipeline)
            if due and seat.address in self._deliveries:
                threads.submit(self._auditor.state.obtain, seat)

    def run(
        self, suspects: Collection[int], oversized: Collection[int], threads: ThreadPoolExecutor
    ) -> dict[Address, Audit]:
        """Every stage of those pipelines is replayed in full: the odd one may be the victim."""

        def audit(seat: Seat, in_full: bool) -> Audit:
            found = self._audit(seat, suspects, oversized, in_full)
            if seat.address in self._deliveries:
                found = self._finished[seat.address] = self._unreplayed.record(seat, found)
            return found

        def audit_all(seats: list[Seat], *, in_full: bool) -> dict[Address, Audit]:
            found = threads.map(lambda seat: audit(seat, in_full), seats)
            return {seat.address: each for seat, each in zip(seats, found, strict=True)}

        workers = self._context.workers
        audits = audit_all(workers, in_full=False)
        if _convicted(audits) and self._context.notice.audit_rate:
            # Cheats often collude. Setting this off costs a bond, so it is no cheap way to stall.
            unscreened = (each for each, a in audits.items() if a.exact or not a.replayed)
            passed = {each for each in unscreened if not audits[each].failure}
            sampled = {each for each in passed if not audits[each].clears(len(self._segments))}
            audits |= audit_all([seat for seat in workers if seat.address in sampled], in_full=True)
        return {address: self._charged(address, audit) for address, audit in audits.items()}

    def finished(self) -> dict[Address, Audit]:
        """The audits of deliveries that have an outcome so far. `run` may still be under way."""
        return {each: self._charged(each, audit) for each, audit in self._finished.copy().items()}

    def rollback(self, audits: dict[Address, Audit]) -> Rollback | None:
        """Replay the convicts' earlier rounds. A forger that this shows up is added to `audits`."""
        if not self._history.can_roll_back:
            return None
        convicts = _convicted(audits) | self._history.convicted
        found = self.past.find_rollback(convicts)
        if found and found.forger not in convicts and found.forger in self._deliveries:
            audits[found.forger] = Audit(
                Reason.FORGED_ROUND,
                found.detail,
                carried=found.carried,
                forged_round=found.forged_round,
            )
        return found

    def hand_on(self, report: Report, rollback: Rollback | None = None) -> Report:
        """Add to a report what the next attempt must know of this one and of those before."""
        median, through = self.median_norm, self.past.replayed_through.copy()
        if rollback:
            last = rollback.round - 1
            before = self._source.earlier_round(last) if last else None
            median = before.report.median_norm if before else None
            through = {address: min(number, last) for address, number in through.items()}
        return structs.replace(
            report,
            rollback=rollback,
            median_norm=median,
            replayed_through={address: number for address, number in through.items() if number},
            offline=tuple(sorted(self._excused | self._auditor.openings.offline)),
        )

    def _audit(
        self, seat: Seat, suspects: Collection[int], oversized: Collection[int], in_full: bool
    ) -> Audit:
        context, auditor = self._context, self._auditor
        if seat.address in context.attempt.equivocated:
            return Audit(Reason.EQUIVOCATION)
        if seat.address not in self._deliveries:
            return Audit()
        from_origin = seat.pipeline in oversized and not auditor.why_not_replayable(seat)
        if seat.pipeline in suspects and not from_origin:
            found = auditor.audit_suspect(seat)
        elif in_full or from_origin:
            found = auditor.audit(seat, self._segments)
        elif due := self._unreplayed.why_due(seat.pipeline):
            found = auditor.audit(seat, self._segments)
            found = structs.replace(found, detail=found.detail or f"replayed, since {due}")
        else:
            delivery = self._deliveries[seat.address]
            found = auditor.audit(seat, context.segments_to_audit(self._secret, seat, delivery))
        if from_origin and not found.failure:
            found = self.past.clear_state(seat) or found
        # A challenge from before a restart binds the verdict, whatever this audit found.
        challenged = seat.address in context.attempt.challenges
        if challenged and not self._source.challenge(seat, ()):
            return Audit(Reason.MISSED_CHALLENGE)
        return found

    def _charged(self, address: Address, audit: Audit) -> Audit:
        """A seat that had the validator do its round again, by not opening it, goes unpaid."""
        openings = self._auditor.openings
        if audit.failure:
            return audit
        if address in openings.refused:
            detail = "it answered a challenge, and still did not open what was asked for"
        elif address in openings.offline & self._excused:
            detail = "it was offline for its audit, and not for the first time in this job"
        else:
            return audit
        return structs.replace(audit, failure=Reason.NOT_OPENED, detail=detail)


def _convicted(audits: dict[Address, Audit]) -> set[Address]:
    return {
        a for a, audit in audits.items() if audit.failure and audit.failure.verdict is Verdict.FRAUD
    }
