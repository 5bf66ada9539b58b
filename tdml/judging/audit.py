"""Auditing one seat. Only what a third party can reproduce comes out as fraud.

A failure of the auditor's own machine or stores, one of `LOCAL_FAULTS`, is raised and never judged.
"""

import logging
import threading
from collections.abc import Collection

from msgspec import structs

from tdml.core import Digest, TdmlError
from tdml.judging.carried_state import CarriedState
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.openings import MissedChallengeError, NotShownError, Openings
from tdml.judging.pipeline_replay import Matches, PipelineReplay
from tdml.judging.report import Audit, FraudProof
from tdml.judging.sources import ClosedRound, EvidenceSource, StoredEvidence
from tdml.proof import merkle
from tdml.proof.executor import LOCAL_FAULTS, STORE_FAULTS, Executor
from tdml.proof.pipeline import rerun_pipeline
from tdml.proof.plausibility import Doubt
from tdml.proof.profile import Profile
from tdml.proof.replay import Mismatch, replay, replay_sample, screen_sample
from tdml.proof.trace import Delivery
from tdml.protocol.reasons import Reason
from tdml.protocol.state import Seat

SCREEN_TOLERANCE = 0.25
"""The drift above which an inexact replay keeps an update out."""

_PRIVATE_ROWS = "its rows never leave it"

_log = logging.getLogger(__name__)


class Auditor:
    """Audits the seats of one attempt, from as many threads as there are seats."""

    def __init__(
        self,
        context: RoundContext,
        deliveries: Deliveries,
        executor: Executor,
        evidence_source: EvidenceSource,
        matches: Matches | None = None,
    ) -> None:
        """`matches` is shared with the auditor that has this one replay an earlier round."""
        self._context, self._deliveries = context, deliveries
        self._executor, self._evidence_source = executor, evidence_source
        self._segments = range(context.spec.recipe.segments)
        self._rebuilt: set[int] = set()
        self._rebuilding = threading.Lock()
        self.state = CarriedState(context, evidence_source, self.replay_closed)
        self.openings = Openings(context, deliveries, evidence_source, self.state)
        self._matches = {} if matches is None else matches
        self.pipelines = PipelineReplay(
            context, deliveries, executor, self.state, self.why_not_replayable, self._matches
        )

    def audit(self, seat: Seat, segments: Collection[int]) -> Audit:
        """Check the trace's form and boundaries, then replay `segments` of it."""
        if fault := self.check_trace(seat):
            return fault
        if not (orphans := self._orphans(seat)):
            return self._audit_by_replay(seat, segments)
        # Holding them back must not put a seat beyond the reach of a later replay.
        due = segments if self.openings.request(seat, orphans) else self._segments
        found = self._audit_by_replay(seat, due)
        held = orphans.difference(self.openings.missing(orphans))
        return structs.replace(found, orphans=tuple(sorted(held)))

    def audit_suspect(self, seat: Seat) -> Audit:
        """Replay all of the round, and all of the one that made the state which it began with.

        A forged state does its harm a round later, and that round replays faithfully from it.
        """
        context = self._context
        cleared = context.notice.audit_rate == 1 or self.state.was_cleared(seat)
        if not (cleared or context.scheme.checkpoints) and self.pipelines.can_run(seat.pipeline):
            self.state.forgery(seat)  # that replay leaves the state, so only one is fetched
        found = self.audit(seat, self._segments)
        if found.failure or not found.exact or cleared:
            return found
        return self.state.forgery(seat) or found

    def replay_closed(self, closed: ClosedRound, seat: Seat) -> Audit:
        """Replay all of a seat's earlier round, to the bit, and without asking it for anything."""
        stored = StoredEvidence(self._evidence_source.earlier_round)
        auditor = Auditor(closed.context, closed.deliveries, self._executor, stored, self._matches)
        if obstacle := auditor.why_not_replayable(seat):
            return Audit(Reason.NO_EXACT_REPLAY, obstacle)
        return auditor.audit(seat, self._segments)

    def _orphans(self, seat: Seat) -> set[Digest]:
        """Only in an elastic mode does a round stand without some of its seats."""
        if not self._context.mode.elastic:
            return set()
        gone = self._context.peers(seat).keys() - self._peer_deliveries(seat).keys()
        heard = (each.message for each in self._deliveries[seat.address].received)
        return {message.payload for message in heard if message.sender in gone}

    def _peer_deliveries(self, seat: Seat) -> dict[int, Delivery]:
        """Those of the seat's group, by rank."""
        peers, held = self._context.peers(seat), self._deliveries
        return {rank: held[peer.address] for rank, peer in peers.items() if peer.address in held}

    def _audit_by_replay(self, seat: Seat, segments: Collection[int]) -> Audit:
        if not segments:
            return self._audit_unsampled(seat)
        if self._context.mode.private_rows:
            return Audit(Reason.NO_EXACT_REPLAY, _PRIVATE_ROWS)
        try:
            if obstacle := self.why_not_replayable(seat):
                # Or a trainer could change profiles after its probe, and hide in the tolerance.
                if self._context.notice.replay == "exact":
                    return Audit(Reason.NO_EXACT_REPLAY, obstacle)
                return self._screen(seat, segments)
            if len(segments) < len(self._segments):
                return self._replay_sample(seat, segments)
            return self._replay_all(seat)
        except MissedChallengeError:
            return Audit(Reason.MISSED_CHALLENGE)
        except STORE_FAULTS:
            raise
        except TdmlError as error:
            # A forged state can be made to break the replay that starts from it.
            if forgery := self.state.forgery(seat):
                return forgery
            if isinstance(error, LOCAL_FAULTS):
                raise
            return Audit(Reason.NO_EXACT_REPLAY, f"its replay failed: {error}")

    def _audit_unsampled(self, seat: Seat) -> Audit:
        """Even with no draw, a seat on other hardware goes unpaid: no panel could check it."""
        context, profile = self._context, self._profile_of(seat)
        promised = context.notice.promises_replay and context.spec.execution_version > 1
        unlike = self._executor.unlike(profile) if promised else None
        return Audit(Reason.NO_EXACT_REPLAY, unlike) if unlike else Audit()

    def _profile_of(self, seat: Seat) -> Profile:
        numerics = self._deliveries[seat.address].numerics
        return self._executor.profile_for(self._context.spec, numerics)

    def why_not_replayable(self, seat: Seat) -> str | None:
        if self._context.mode.private_rows:
            return _PRIVATE_ROWS
        context, numerics = self._context, self._deliveries[seat.address].numerics
        try:
            return self._executor.why_not_replayable(context.spec, context.probe(seat), numerics)
        except LOCAL_FAULTS:
            raise
        except TdmlError as error:
            return f"its probe failed: {error}"

    def check_trace(self, seat: Seat) -> Audit | None:
        """The faults that signatures alone prove, whatever the hardware."""
        context, delivery = self._context, self._deliveries[seat.address]
        flaw = delivery.flaw(context.assignment(seat), len(self._segments))
        if flaw := flaw or context.mode.trace_flaw(delivery, context.attempt.round):
            return Audit(Reason.MALFORMED_TRACE, flaw)
        scope, group, rank = context.scope(seat.pipeline), context.peers(seat), context.rank(seat)
        theirs = self._peer_deliveries(seat)
        sent = {stage: set(each.sent) for stage, each in theirs.items()}
        for envelope in delivery.received:
            sender = envelope.message.sender
            vouched = envelope.message in sent.get(sender, ())
            if not vouched and envelope.signer(scope) != group[sender].address:
                return Audit(Reason.FORGED_INPUT, f"stage {sender} did not sign what it lists")
        for stage, other in theirs.items():
            for envelope in other.received:
                denied = envelope.message not in sent[rank]
                own = envelope.message.sender == rank
                if own and denied and envelope.signer(scope) == seat.address:
                    return Audit(Reason.FALSE_MESSAGE, f"stage {stage} holds the signed message")
        return None

    def _replay_sample(self, seat: Seat, segments: Collection[int]) -> Audit:
        """A sample that is not opened, differs or is implausible leads to a replay of it all."""
        delivery, executor, openings = self._deliveries[seat.address], self._executor, self.openings
        needed = delivery.checkpoints(segments) + delivery.inputs(segments)
        state = self._context.spec.recipe.reads_state(segments)
        opened = openings.request(seat, needed, state=state)
        if not opened and not openings.demand(seat, needed, state=state):
            return self._replay_all(seat)
        task, profile = self._context.task(seat), self._profile_of(seat)
        device = executor.device_for(profile)
        for segment in segments:
            try:
                found = executor.run(
                    replay_sample, task, delivery, segment, device, profile=profile
                )
            except STORE_FAULTS:
                raise
            except TdmlError:  # a hostile checkpoint; the replay from the start needs none
                return self._replay_all(seat)
            if found.drift:
                return self._replay_all(seat)
            if found.doubt:
                return self._settle_doubt(seat, segment, found.doubt)
        return Audit(replayed=tuple(segments), exact=True)

    def _settle_doubt(self, seat: Seat, segment: int, doubt: Doubt) -> Audit:
        if (found := self._replay_all(seat)).failure:
            return found
        forgery = self.state.forgery(seat) if doubt.of_optimizer else None
        detail = f"replayed in full, since in segment {segment} {doubt.reason}"
        return forgery or structs.replace(found, detail=detail)

    def _replay_all(self, seat: Seat) -> Audit:
        """Replay from the round's start, so that a conviction rests on no checkpoint."""
        delivery = self._deliveries[seat.address]
        inputs = delivery.inputs(self._segments)
        if inputs and not self._context.scheme.checkpoints:
            self.openings.demand(seat, (), state=True)
            if self.pipelines.matches(seat.pipeline):
                return Audit(replayed=tuple(self._segments), exact=True)
        self.openings.demand(seat, inputs, state=True)
        if self.state.missing(seat) and (forgery := self.state.forgery(seat)):
            return forgery
        if self.openings.missing(inputs):
            self._rebuild_inputs(seat, delivery)
        try:
            mismatch = self._replay(seat, self._segments)
        except NotShownError:
            self.openings.challenge(seat, inputs, state=True)
            if seat.pipeline in self.state.out_of_time and self.state.missing(seat):
                return Audit(Reason.NOT_OPENED, "it hid its state, and time ran out to rebuild it")
            mismatch = self._replay(seat, self._segments)
        if mismatch is None:
            return Audit(replayed=tuple(self._segments), exact=True)
        covered = range(mismatch.segment + 1)
        if self._replay(seat, covered) != mismatch:
            return Audit(Reason.NO_EXACT_REPLAY, "two replays of it disagree with each other")
        leaves, index = delivery.leaf_digests, mismatch.segment + 1
        held = tuple(d for d in delivery.inputs(covered) if d in self._context.stores.artifacts)
        proof = FraudProof(mismatch.segment, leaves[index], merkle.prove(leaves, index), held)
        detail = f"segment {mismatch.segment} of {len(self._segments)} does not replay"
        return Audit(
            Reason.REPLAY_MISMATCH,
            detail,
            tuple(covered),
            True,
            proof,
            carried=self.state.keep(seat),
        )

    def _rebuild_inputs(self, seat: Seat, delivery: Delivery) -> None:
        """Run the pipeline honestly: up to its first fault, that gives every stage's inputs."""
        with self._rebuilding:
            context, executor, numerics = self._context, self._executor, delivery.numerics
            group, claims, profile = context.group(seat.pipeline), [], self._profile_of(seat)
            # Stages take turns as threads, in an order that several ranks would not agree on.
            if group[0].pipeline in self._rebuilt or profile.ranks > 1:
                return
            self._rebuilt.add(group[0].pipeline)
            if context.mode.elastic:
                group = [each for each in group if each.address in self._deliveries]
                claims = [self._deliveries[each.address] for each in group]
            try:
                if any(self.state.rebuild(each) or self.state.missing(each) for each in group):
                    return
                tasks = self.openings.tasks(group)
                executor.run(
                    rerun_pipeline,
                    tasks,
                    numerics,
                    executor.device_for(profile),
                    claims,
                    [self._threads_of(each) or profile.threads for each in group],
                    profile=profile,
                )
            except LOCAL_FAULTS:
                raise
            except TdmlError as error:
                _log.warning("Cannot run pipeline %d here as a whole: %s", seat.pipeline, error)

    def _threads_of(self, seat: Seat) -> int | None:
        replayable = seat.address in self._deliveries and not self.why_not_replayable(seat)
        return self._profile_of(seat).threads if replayable else None

    def _screen(self, seat: Seat, segments: Collection[int]) -> Audit:
        delivery, executor = self._deliveries[seat.address], self._executor
        ends = {leaf for segment in segments for leaf in (segment, segment + 1)}
        needed, task = (
            delivery.checkpoints(ends) + delivery.inputs(segments),
            self._context.task(seat),
        )
        recipe, ending = task.spec.recipe, delivery.update.carried
        if ending and recipe.error_feedback and self._segments[-1] in segments:
            needed.append(ending)  # for its residual, which enters the next update as it is
        if not self.openings.request(seat, needed, state=recipe.reads_state(segments)):
            return Audit(Reason.NO_EXACT_REPLAY, "it did not open the segments asked for")
        device = executor.device_for(delivery.numerics.profile)
        for count, segment in enumerate(segments, 1):
            found = executor.run(screen_sample, task, delivery, segment, device)
            if found.drift > SCREEN_TOLERANCE:
                detail = (
                    f"segment {segment} ends {found.drift:.2g} of its length away from a replay"
                )
                return Audit(Reason.NO_EXACT_REPLAY, detail, tuple(segments)[:count])
            if found.doubt and len(segments) < len(self._segments):
                return self._screen(seat, self._segments)
        return Audit(replayed=tuple(segments))

    def _replay(self, seat: Seat, segments: range) -> Mismatch | None:
        delivery, executor = self._deliveries[seat.address], self._executor
        (task,), profile = self.openings.tasks([seat]), self._profile_of(seat)
        device = executor.device_for(profile)
        return executor.run(replay, task, delivery, segments, device, profile=profile)
