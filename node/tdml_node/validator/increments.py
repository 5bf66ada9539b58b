"""Which models a seat may read, and which of the updates that they were built from."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from tdml.core import Digest, TdmlError, decode
from tdml.judging.combiner import Combination
from tdml.judging.context import RoundContext
from tdml.judging.report import Report
from tdml.judging.review import committed_deliveries
from tdml.proof.executor import Executor
from tdml.protocol.metadata import cuts_of
from tdml.protocol.state import AttemptState, JobState, Seat, Stamp
from tdml.services.job_vaults import REPORTS
from tdml.training.increments import MAX_INCREMENTS, Increment, saved_bytes
from tdml.training.spec import JobSpec
from tdml_node.validator.job_store import JobStore
from tdml_node.validator.provisional import ProvisionalModels

ContextOf = Callable[[JobState, AttemptState], RoundContext]


@dataclass
class _Memory:
    increments: dict[tuple[Stamp, Digest], Increment | None] = field(default_factory=dict)
    """By an attempt's opening, and the model that it gave."""
    granted: dict[Seat, tuple[object, set[Digest]]] = field(default_factory=dict)
    """The last answer of `readable_updates`, after all that it depends on."""
    reading: threading.Lock = field(default_factory=threading.Lock)


class ModelIncrements:
    """A closed round's increment follows from its report, so a restart or takeover loses none."""

    def __init__(
        self,
        job_store: JobStore,
        provisional: ProvisionalModels,
        context_of: ContextOf,
        executor: Executor,
    ) -> None:
        self._job_store, self._provisional = job_store, provisional
        self._context_of, self._executor = context_of, executor
        self._memories: dict[int, _Memory] = {}

    def forget(self, job: int) -> None:
        self._memories.pop(job, None)

    def readable_models(self, job: JobState, seat: Seat) -> list[Digest]:
        """The one that the seat is to start from, and any that it is offered for the next round."""
        if (attempt := job.attempt_of(seat.address)) and attempt.late:
            return [attempt.start_model]
        offered = self._provisional.offered_to(job, seat.address)
        return [job.model, offered.model] if offered else [job.model]

    def leading_to(self, job: JobState, seat: Seat, model: Digest) -> list[Increment]:
        """All that the seat may read of those before a model, oldest first.

        They go back no further than a round in which the seat had those parts, and they hold only
        the parts for which the other pipelines' updates are smaller than the part itself.
        """
        held = self._job_store.job(job)
        if not held.mode.shares_updates:
            return []
        spec, found, compact = held.spec, list[Increment](), dict[int, set[int]]()
        now = spec.held_parts(cuts_of(job.pipelines[seat.pipeline]), seat.stage)
        offered, entitled = self._provisional.offered_to(job, seat.address), set[int]()
        for attempt, made in reversed([*islice(_lineage(job, model, offered), MAX_INCREMENTS)]):
            entitled |= _parts_held_in(spec, job, attempt, seat).intersection(now)
            if (increment := self._increment(job, attempt, made, offered)) is None:
                found.clear()
                continue
            pipelines = increment.aggregation.pipelines
            others = len(pipelines) - (seat.pipeline in pipelines)
            if others not in compact:
                compact[others] = {n for n in now if saved_bytes(spec, n, others) > 0}
            found.append(increment.only(entitled & compact[others]))
        return found

    def between(
        self, job: JobState, seat: Seat, held: Digest | None, model: Digest
    ) -> tuple[Increment, ...]:
        increments = self.leading_to(job, seat, model) if held else []
        starts = [index for index, each in enumerate(increments) if each.start == held]
        return tuple(increments[starts[-1] :]) if starts else ()

    def readable_updates(self, job: JobState, seat: Seat, round: int, attempt: int) -> set[Digest]:
        """One download by presigned URLs may ask hundreds of times."""
        models, memory = self.readable_models(job, seat), self._memory(job)
        grounds = round, attempt, models, len(job.history), job.pipelines[seat.pipeline]
        last = memory.granted.get(seat)
        if not (last and last[0] == grounds and last[1]):
            increments = (each for model in models for each in self.leading_to(job, seat, model))
            named = (each for each in increments if (each.round, each.attempt) == (round, attempt))
            digests = {d for each in named for part in each.updates.values() for d in part}
            last = memory.granted[seat] = grounds, digests
        return last[1]

    def _memory(self, job: JobState) -> _Memory:
        return self._memories.setdefault(job.id, _Memory())

    def _increment(
        self, job: JobState, attempt: AttemptState, model: Digest, offered: Combination | None
    ) -> Increment | None:
        memory, key = self._memory(job), (attempt.opened, model)
        known = memory.increments
        with memory.reading:  # all seats ask at once
            if key not in known:
                try:
                    made = self._recall(job, attempt) if attempt.outcome else offered
                except TdmlError:  # damage is mended by whoever cannot do without the blob
                    return None
                known[key] = _increment_of(attempt, made) if made else None
                if len(known) > 4 * MAX_INCREMENTS:
                    del known[next(iter(known))]
            return known[key]

    def _recall(self, job: JobState, attempt: AttemptState) -> Combination | None:
        digest = attempt.outcome.report if attempt.outcome else ""
        report = decode(self._job_store.job(job).vaults[REPORTS].get(digest), Report)
        context = self._context_of(job, attempt)
        combiner = context.mode.combiner_type(context, self._executor, report.scales)
        return combiner.recall(committed_deliveries(context, report), report)


def _lineage(
    job: JobState, model: Digest, offered: Combination | None
) -> Iterator[tuple[AttemptState, Digest]]:
    """The attempts that led to a model, latest first, each with the model that it gave."""
    if job.current and offered and offered.model == model:
        yield job.current, model
        model = job.current.start_model
    for attempt in reversed(job.history):
        outcome = attempt.outcome
        if outcome and outcome.advanced and not attempt.undone and outcome.model == model:
            yield attempt, model
            model = attempt.start_model


def _increment_of(attempt: AttemptState, made: Combination) -> Increment | None:
    if (how := made.aggregation) is None:
        return None
    updates = [made.updates[pipeline] for pipeline in how.pipelines]
    by_part = {number: tuple(each[number] for each in updates) for number in updates[0]}
    return Increment(attempt.round, attempt.attempt, attempt.start_model, how, by_part)


def _parts_held_in(spec: JobSpec, job: JobState, attempt: AttemptState, seat: Seat) -> set[int]:
    """Those of the attempt's starting model that the seat's node was given."""
    late = seat.pipeline in attempt.late_pipelines
    own = job.attempt(attempt.round, attempt.attempt, seat.address) if late else attempt
    if not (own and (then := own.seat(seat.address)) and (pipeline := own.pipeline(then.pipeline))):
        return set()
    return set(spec.held_parts(cuts_of(pipeline), then.stage))
