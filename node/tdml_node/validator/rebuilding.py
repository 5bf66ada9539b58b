"""Computing again what a job's rounds gave: a model, a seat's blobs, an optimizer state."""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import dropwhile, takewhile

from tdml.core import Blobs, Digest, decode, encode
from tdml.core.blobs import JoinedBlobs
from tdml.judging.carried_state import starting_blobs
from tdml.judging.consistency import eligible_losses
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Report
from tdml.judging.review import committed_deliveries
from tdml.proof.executor import Executor
from tdml.proof.pipeline import rerun_pipeline
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.services.job_vaults import MODELS, REPORTS, WORK, JobVaults, state_name, work_name
from tdml.training.parts import Snapshot

ContextOf = Callable[[AttemptState], RoundContext]


class Rebuilder:
    """What it computes is stored under its own digest, so a wrong result replaces nothing.

    A blob that it needs and lacks comes out as a `MissingBlobError`.
    """

    def __init__(
        self, job: JobState, vaults: JobVaults, context_of: ContextOf, executor: Executor
    ) -> None:
        self._job, self._vaults = job, vaults
        self._context_of, self._executor = context_of, executor

    def report(self, attempt: AttemptState) -> Report:
        digest = attempt.outcome.report if attempt.outcome else ""
        return decode(self._vaults[REPORTS].get(digest), Report)

    def closed(self, attempt: AttemptState) -> tuple[RoundContext, Deliveries]:
        context = self._context_of(attempt)
        return context, committed_deliveries(context, self.report(attempt))

    def first_model_with(self, digest: Digest) -> Digest | None:
        """The model that brought a blob into the job: it, or one that lists it."""
        models = [self._job.terms.model, *self._makers()]
        if digest in models:
            return digest
        latest_first = dropwhile(lambda model: not self.lists(model, digest), reversed(models))
        run = list(takewhile(lambda model: self.lists(model, digest), latest_first))
        return run[-1] if run else None

    def lists(self, model: Digest, digest: Digest) -> bool:
        return digest == model or digest in Snapshot.read(model, self._vaults[MODELS]).digests

    def model(self, model: Digest) -> None:
        """From the model before it and the round's updates. The client's own has neither."""
        if (attempt := self._makers().get(model)) and attempt.outcome:
            context, deliveries = self.closed(attempt)
            losses = eligible_losses(context, attempt.outcome, report := self.report(attempt))
            combiner = context.mode.combiner_type(context, self._executor, report.scales)
            combiner.combine(deliveries, losses, self._vaults[MODELS])

    def work(
        self, context: RoundContext, deliveries: Deliveries, seat: Seat, wanted: Collection[Digest]
    ) -> None:
        """Run a seat's pipeline again. Of its blobs, keep the `wanted` and the ending states."""
        group = [each for each in context.group(seat.pipeline) if each.address in deliveries]
        claims = [deliveries[each.address] for each in group]
        if context.mode.private_rows or not self._replayable(context, group, deliveries):
            return
        for each in group:
            self.starting_state(context, each)
        executor, numerics = self._executor, deliveries[seat.address].numerics
        with self._scratch() as scratch:
            stores = context.stores
            stores = replace(stores, artifacts=JoinedBlobs(scratch, stores.artifacts))
            tasks = [replace(context, stores=stores).task(each) for each in group]
            threads = [executor.profile_for(context.spec, each.numerics).threads for each in claims]
            profile = executor.profile_for(context.spec, numerics)
            arguments = tasks, numerics, executor.device_for(profile), claims, threads
            executor.run(rerun_pipeline, *arguments, profile=profile)
            made = JoinedBlobs(scratch, stores.carried)  # a starting state can be evidence too
            for digest in wanted:
                if digest in made:
                    self._vaults[work_name(context.attempt)].put(made.get(digest))

    def starting_state(self, context: RoundContext, seat: Seat) -> None:
        """Take it from the evidence, or else replay the rounds since the last state there."""
        due: list[tuple[RoundContext, Deliveries]] = []
        while not self._has_start(context, seat):
            if (attempt := self._source_of(context, seat)) is None:
                return
            later, (context, deliveries) = context, self.closed(attempt)
            self._take_handed_in(context, deliveries, seat)
            if self._has_start(later, seat):
                break
            due.append((context, deliveries))
        for context, deliveries in reversed(due):
            self.work(context, deliveries, seat, ())
            state = deliveries[seat.address].update.carried
            if state is None or state not in context.stores.carried:
                return  # or each later round would try this one again

    def _makers(self) -> dict[Digest, AttemptState]:
        """By model, oldest first, the attempt that made it."""
        return {
            attempt.outcome.model: attempt
            for attempt in self._job.history
            if attempt.outcome
            and attempt.outcome.advanced
            and attempt.outcome.model != attempt.start_model
        }

    def _source_of(self, context: RoundContext, seat: Seat) -> AttemptState | None:
        """The attempt that made the state which a seat starts from. It may have been undone."""
        update = context.previous_update(seat)
        for attempt in reversed(self._job.history):
            signed = attempt.commitments.get(seat.address)
            advanced = attempt.outcome and attempt.outcome.advanced
            if advanced and signed and signed.commitment.update == update:
                return attempt
        return None

    def _take_handed_in(self, context: RoundContext, deliveries: Deliveries, seat: Seat) -> None:
        update = deliveries[seat.address].update
        states = self._vaults[state_name(context.attempt.round)]
        states.put(encode(update))
        if update.carried and update.carried in context.stores.artifacts:
            states.put(context.stores.artifacts.get(update.carried))

    def _has_start(self, context: RoundContext, seat: Seat) -> bool:
        return all(each in context.stores.carried for each in starting_blobs(context, seat))

    def _replayable(self, context: RoundContext, group: list[Seat], deliveries: Deliveries) -> bool:
        why_not = self._executor.why_not_replayable
        return can_run_as_one(group, deliveries) and not any(
            why_not(context.spec, context.probe(each), deliveries[each.address].numerics)
            for each in group
        )

    @contextmanager
    def _scratch(self) -> Iterator[Blobs]:
        name = f"{WORK}/rebuilding/{secrets.token_hex(8)}"
        try:
            yield self._vaults[name].without_copies().unsynced()
        finally:
            self._vaults.delete(name)


def can_run_as_one(group: Sequence[Seat], deliveries: Deliveries) -> bool:
    """Stages take turns as threads, in an order that several ranks would not agree on."""
    claims = (deliveries.get(seat.address) for seat in group)
    return len(group) == 1 or all(each and each.numerics.profile.ranks == 1 for each in claims)
