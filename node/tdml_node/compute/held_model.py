"""A seat's share of the model: built from the one before where that is cheaper, or else fetched."""

import logging
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Protocol, TypeVar

from tdml.core import (
    AbandonedError,
    Digest,
    FormatError,
    StorageError,
    TdmlError,
    decode,
    digest_of,
)
from tdml.core.blobs import JoinedBlobs
from tdml.core.streams import collect
from tdml.judging.context import RoundContext
from tdml.proof.trace import Delivery
from tdml.protocol.state import AttemptState, JobState
from tdml.rpc.errors import RefusedError, retry_while
from tdml.services import messages
from tdml.services.increments import GET_INCREMENTS, IncrementRequest, Increments
from tdml.services.job_vaults import MODELS, WORK, work_name
from tdml.services.remote_job import RemoteJob
from tdml.storage.vault import Vault
from tdml.training.increments import (
    MAX_INCREMENTS,
    Rebuild,
    plan_rebuild,
    rebuild_parts,
    saved_bytes,
)
from tdml.training.parts import Snapshot
from tdml.training.spec import MAX_SPEC_BYTES, Task

T = TypeVar("T")
Wanted = Callable[[], bool]

_MAX_FAILURES = 2
"""In a row. The cause is then likely to stay, as too little memory does, and trying only costs."""
_LOOK_SECONDS = 0.25

_log = logging.getLogger(__name__)


class InWorker(Protocol):
    def __call__(self, function: Callable[..., T], *arguments: object, wanted: Wanted) -> T: ...


class HeldModel:
    """Whatever goes wrong in building a part, that part is fetched whole.

    It finds what it holds by the chain and its store, so it goes on as before after a restart.
    """

    def __init__(self, remote: RemoteJob, job: Callable[[], JobState], in_worker: InWorker) -> None:
        self._remote, self._job, self._in_worker = remote, job, in_worker
        self._blobs: dict[Digest, set[Digest]] = {}
        """By model, the blobs that stay for as long as it does."""
        self._obtaining, self._failures, self._swept_round = threading.Lock(), 0, 0
        self._prefetching: threading.Thread | None = None

    def obtain(self, context: RoundContext, task: Task, wanted: Wanted) -> set[Digest]:
        """See to it that what the task reads of its model is here, and return those digests."""
        model, needs = task.assignment.model, partial(context.mode.model_blobs, task)
        with self._obtaining:
            fetched = self._follow(task, wanted) if self._may_follow(context) else []
            snapshot = retry_while(partial(self._remote.fetch_model, model, needs), wanted)
            self._note(task, model, snapshot)
            self._prefetch_velocities(context, snapshot, fetched)
            return {model, *needs(snapshot)}

    def release(self, keep: Collection[Digest]) -> None:
        """Delete all but those models."""
        known = self._blobs.copy()
        kept = set[Digest]().union(*(known.pop(model, ()) for model in keep))
        for model, digests in known.items():
            for digest in digests - kept:
                self._models.delete(digest)
            self._blobs.pop(model, None)

    def keep_update(self, attempt: AttemptState, read: Callable[[], Delivery | None]) -> None:
        """Before an attempt's work is deleted, set aside the seat's own share of its increment."""
        vaults, advanced = self._remote.vaults, attempt.outcome and attempt.outcome.advanced
        if not advanced or attempt.round <= self._swept_round:
            return
        if (delivery := read()) and self._may_follow(self._remote.context(attempt)):
            codes = vaults[_codes_name(attempt.round)].unsynced()
            for digest in delivery.update.parts.values():
                with suppress(TdmlError):
                    vaults[work_name(attempt)].move(digest, codes)

    @property
    def _models(self) -> Vault:
        return self._remote.vaults[MODELS]

    def _may_follow(self, context: RoundContext) -> bool:
        """Whether an increment could be smaller than a part. If not, the validator is not asked."""
        spec, others = context.spec, min(len(context.attempt.pipelines), context.notice.top_k) - 1
        if not context.mode.shares_updates or self._failures >= _MAX_FAILURES:
            return False
        return any(p.mutable and saved_bytes(spec, n, others) > 0 for n, p in enumerate(spec.parts))

    def _follow(self, task: Task, wanted: Wanted) -> list[int]:
        """Build what can be built. Returns the parts that are left, if a later round may build."""
        model, round, parts = task.assignment.model, task.assignment.round, _mutable_parts(task)
        try:
            if model in self._models and not self._lacking(task.snapshot(), parts):
                return []
            self._await_prefetch(wanted)
            bases = self._bases(task)
            offered = retry_while(partial(self._ask, model, next(iter(bases), None)), wanted)
            target = decode(offered.snapshot, Snapshot)
            self._note(task, self._models.put(offered.snapshot), target)
            if bases and (plan := self._plan(task, bases, offered, target)):
                if target.optimizer_state:  # one that is not stored follows from the one before
                    self._blobs[model] |= {[*bases][-1], *plan.start.optimizer_state.values()}
                self._build(task, plan, wanted)
            self._sweep_codes(round - 2 if target.optimizer_state else round - 1)
            return self._lacking(target, parts)
        except (AbandonedError, StorageError):
            raise
        except RefusedError:  # as by a validator of the first release
            parts = []
        except TdmlError as error:
            _log.warning("Job %d: fetching whole parts. %s", self._job().id, error)
        self._sweep_codes(round - 1)
        return parts if self._failures < _MAX_FAILURES else []

    def _lacking(self, snapshot: Snapshot, parts: list[int]) -> list[int]:
        return [number for number in parts if snapshot.parts[number] not in self._models]

    def _bases(self, task: Task) -> dict[Digest, Snapshot]:
        """The latest other model that is here, after the one before it if that is here too."""
        recent = islice(reversed(self._job().attempts), 4 * MAX_INCREMENTS)
        starts = dict.fromkeys(attempt.start_model for attempt in recent if not attempt.undone)
        held = [each for each in starts if each != task.assignment.model and each in self._models]
        snapshots = {model: Snapshot.read(model, self._models) for model in held}
        for model, snapshot in snapshots.items():
            self._note(task, model, snapshot)
        adjacent = len(held) > 1 and [*starts].index(held[1]) == [*starts].index(held[0]) + 1
        has_velocities = held and snapshots[held[0]].optimizer_state
        return {m: snapshots[m] for m in reversed(held[: 2 if adjacent and has_velocities else 1])}

    def _ask(self, model: Digest, held: Digest | None) -> Increments:
        request, seconds = IncrementRequest(self._job().id, model, held), messages.CALL_SECONDS
        _, payload = self._remote.validator.stream(GET_INCREMENTS, request, timeout=seconds)
        offered = decode(collect(payload, limit_bytes=MAX_SPEC_BYTES), Increments)
        if digest_of(offered.snapshot) != model:
            raise FormatError("The validator sent another model than was asked for.")
        return offered

    def _plan(
        self, task: Task, bases: dict[Digest, Snapshot], offered: Increments, target: Snapshot
    ) -> Rebuild | None:
        *earlier, start = bases.values()
        starts = [each.start for each in offered.increments]
        if starts[: len(bases)] != [*bases]:
            return None
        previous = offered.increments[0] if earlier else None
        whole = Rebuild(start, target, offered.increments[len(earlier) :], previous)
        before, parts = next(iter(earlier), None), _mutable_parts(task)
        return plan_rebuild(task.spec, whole, before, parts, self._models, self._codes(whole))

    def _build(self, task: Task, plan: Rebuild, wanted: Wanted) -> None:
        if not plan.parts:
            return
        codes = self._codes(plan)
        for each in filter(None, [plan.previous, *plan.increments]):
            read = (d for n in plan.parts if each in plan.steps_of(n) for d in each.updates[n])
            lacking = [digest for digest in read if digest not in codes]
            names = _codes_name(each.round), work_name(each)
            retry_while(partial(self._remote.fetch_into, *names, lacking), wanted)
        try:
            # What a power cut takes is fetched again, so the round need not wait for the disk.
            arguments = task.spec, plan, self._models.unsynced(), codes
            built = self._in_worker(rebuild_parts, *arguments, wanted=wanted)
            written = {d for each in built.values() for d in (each.weights, each.velocity) if d}
            self._blobs[task.assignment.model] |= written  # so that wrong ones are deleted too
            if not written.issubset(plan.target.digests):
                raise FormatError("The round's updates do not give the model that was published.")
        except TdmlError as error:
            self._failures += not isinstance(error, AbandonedError | StorageError)
            raise
        self._failures = 0

    def _codes(self, plan: Rebuild) -> JoinedBlobs:
        """While its attempt is open, the seat's own update still lies with that attempt's work."""
        rounds = (each.round for each in (plan.previous, *plan.increments) if each)
        names = work_name(plan.increments[-1]), *map(_codes_name, rounds)
        return JoinedBlobs(*(self._remote.vaults[name] for name in names))

    def _sweep_codes(self, through_round: int) -> None:
        first = max(1, min(self._swept_round + 1, through_round), through_round - MAX_INCREMENTS)
        for round in range(first, through_round + 1):
            self._remote.vaults.delete(_codes_name(round))
        self._swept_round = through_round

    def _note(self, task: Task, model: Digest, snapshot: Snapshot) -> None:
        read = self._remote.mode.model_blobs(task, snapshot)
        self._blobs.setdefault(model, set()).update(
            [model, *read], snapshot.optimizer_state.values()
        )

    def _prefetch_velocities(
        self, context: RoundContext, model: Snapshot, parts: list[int]
    ) -> None:
        """The next increment needs them and this round does not, so they come meanwhile."""
        spec, others = context.spec, len(context.attempt.pipelines) - 1
        rounds_left = spec.recipe.rounds - context.attempt.round
        velocities = [
            velocity
            for number in parts
            if (velocity := model.optimizer_state.get(number))
            and rounds_left * saved_bytes(spec, number, others) > spec.parts[number].size_bytes
        ]

        def fetch() -> None:
            with suppress(TdmlError):
                self._remote.fetch(MODELS, velocities)

        if velocities:
            self._prefetching = threading.Thread(target=fetch, name="velocities", daemon=True)
            self._prefetching.start()

    def _await_prefetch(self, wanted: Wanted) -> None:
        while self._prefetching and self._prefetching.is_alive():
            if not wanted():
                raise AbandonedError("The time for it has passed.")
            self._prefetching.join(_LOOK_SECONDS)


def _codes_name(round: int) -> str:
    return f"{WORK}/increment-{round}"


def _mutable_parts(task: Task) -> list[int]:
    spec, place = task.spec, task.assignment
    return [n for n in spec.held_parts(place.cuts, place.stage) if spec.parts[n].mutable]
