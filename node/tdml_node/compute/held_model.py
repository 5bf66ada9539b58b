"""A seat's share of the model: built from the one before where that is cheaper, or else fetched."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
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
from tdml.training.aggregate import NextPart, next_snapshot
from tdml.training.increments import (
    MAX_INCREMENTS,
    Increment,
    apply_increment,
    cheaper_parts,
    saved_bytes,
)
from tdml.training.parts import Snapshot
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec, Task

T = TypeVar("T")
Wanted = Callable[[], bool]

_CODES, _DRAFTS = f"{WORK}/increments", f"{MODELS}/drafts"
_MAX_FAILURES = 2
"""In a row. The cause is then likely to stay, as too little memory does, and trying only costs."""
_LOOK_SECONDS = 0.25

_log = logging.getLogger(__name__)


class InWorker(Protocol):
    def __call__(self, function: Callable[..., T], *arguments: object, wanted: Wanted) -> T: ...


class HeldModel:
    """Whatever goes wrong in building a part, that part is fetched whole."""

    def __init__(self, remote: RemoteJob, job: Callable[[], JobState], in_worker: InWorker) -> None:
        self._remote, self._job, self._in_worker = remote, job, in_worker
        self._blobs: dict[Digest, set[Digest]] = {}
        """By model, those of its blobs that may be here."""
        self._obtaining, self._failures = threading.Lock(), 0
        self._prefetching: threading.Thread | None = None

    def obtain(self, context: RoundContext, task: Task, wanted: Wanted) -> set[Digest]:
        """See to it that what the task reads of its model is here, and return those digests."""
        model, needs = task.assignment.model, partial(context.mode.model_blobs, task)
        with self._obtaining:
            follows = self._may_follow(context) and self._follow(task, needs, wanted)
            snapshot = retry_while(partial(self._remote.fetch_model, model, needs), wanted)
            self._note(model, snapshot, needs)
            if follows and self._failures < _MAX_FAILURES:
                self._prefetch_velocities(context, task, snapshot)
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
        outcome, work = attempt.outcome, self._remote.vaults[work_name(attempt)]
        due = outcome and outcome.advanced and outcome.model not in self._blobs
        if due and self._may_follow(self._remote.context(attempt)) and (delivery := read()):
            for digest in delivery.update.parts.values():
                with suppress(TdmlError):
                    work.move(digest, self._codes)

    @property
    def _models(self) -> Vault:
        return self._remote.vaults[MODELS]

    @property
    def _codes(self) -> Vault:
        return self._remote.vaults[_CODES].unsynced()

    def _may_follow(self, context: RoundContext) -> bool:
        """Whether an increment could be smaller than a part. If not, the validator is not asked."""
        spec, others = context.spec, min(len(context.attempt.pipelines), context.notice.top_k) - 1
        if not getattr(context.mode, "shares_updates", False) or self._failures >= _MAX_FAILURES:
            return False
        return any(p.mutable and saved_bytes(spec, n, others) > 0 for n, p in enumerate(spec.parts))

    def _follow(
        self, task: Task, needs: Callable[[Snapshot], list[Digest]], wanted: Wanted
    ) -> bool:
        """Build what can be built. True if the validator was asked, and deals in increments."""
        model = task.assignment.model
        try:
            if model in self._models and all(
                digest in self._models for digest in needs(Snapshot.read(model, self._models))
            ):
                return False
            held = self._latest_held(model)
            offered = retry_while(partial(self._ask, model, held), wanted)
            target = decode(offered.snapshot, Snapshot)
            self._note(self._models.put(offered.snapshot), target, needs)
            if held:
                self._note(held, start := Snapshot.read(held, self._models), needs)
                self._await_prefetch(wanted)
                self._build(task, start, offered.increments, target, wanted)
        except (AbandonedError, StorageError):
            raise
        except RefusedError:  # as by a validator of the first release
            return False
        except TdmlError as error:
            _log.warning("Job %d: fetching whole parts. %s", self._job().id, error)
        finally:
            for name in (_CODES, _DRAFTS):
                self._remote.vaults.delete(name)
        return True

    def _latest_held(self, but: Digest) -> Digest | None:
        recent = islice(reversed(self._job().attempts), 4 * MAX_INCREMENTS)
        models = dict.fromkeys(attempt.start_model for attempt in recent if not attempt.undone)
        return next((model for model in models if model != but and model in self._models), None)

    def _ask(self, model: Digest, held: Digest | None) -> Increments:
        request, seconds = IncrementRequest(self._job().id, model, held), messages.CALL_SECONDS
        _, payload = self._remote.validator.stream(GET_INCREMENTS, request, timeout=seconds)
        offered = decode(collect(payload, limit_bytes=MAX_SPEC_BYTES), Increments)
        if digest_of(offered.snapshot) != model:
            raise FormatError("The validator sent another model than was asked for.")
        return offered

    def _build(
        self,
        task: Task,
        start: Snapshot,
        increments: Sequence[Increment],
        target: Snapshot,
        wanted: Wanted,
    ) -> None:
        if not increments:
            return
        spec, models = task.spec, self._models
        first = start.optimizer_state if increments[0].aggregation.momentum else {}
        parts = [
            number
            for number in _mutable_parts(task)
            if target.parts[number] not in models
            and all(digest in models for digest in start.digests_of([number], first))
        ]
        here = {
            digest
            for each in increments
            for digests in each.only(parts).updates.values()
            for digest in digests
            if digest in self._codes_of(each)
        }
        if not (parts := cheaper_parts(spec, increments, parts, here)):
            return
        for each in increments:
            lacking = [d for n in parts for d in each.updates[n] if d not in here]
            retry_while(partial(self._remote.fetch_into, _CODES, work_name(each), lacking), wanted)
        try:
            self._keep(
                *self._apply(spec, start, [e.only(parts) for e in increments], wanted), target
            )
        except TdmlError as error:
            self._failures += not isinstance(error, AbandonedError | StorageError)
            raise
        self._failures = 0

    def _keep(self, built: Mapping[int, NextPart], drafts: Vault, target: Snapshot) -> None:
        sound = [
            each
            for number, each in built.items()
            if each == NextPart(target.parts[number], target.optimizer_state.get(number))
        ]
        for digest in {d for each in sound for d in (each.weights, each.velocity) if d}:
            drafts.move(digest, self._models)
        if len(sound) < len(built):
            raise FormatError("The round's updates do not give the model that was published.")

    def _apply(
        self, spec: JobSpec, start: Snapshot, increments: Sequence[Increment], wanted: Wanted
    ) -> tuple[dict[int, NextPart], Vault]:
        """The parts of the last model, and the vault that has them."""
        vaults, drafts, built = self._remote.vaults, self._models, dict[int, NextPart]()
        for index, increment in enumerate(increments):
            if index:
                increment, start = increment.only(built), next_snapshot(start, built)
            before, drafts = (
                JoinedBlobs(drafts, self._models),
                vaults[f"{_DRAFTS}/{index}"].unsynced(),
            )
            arguments = spec, increment, start, before, self._codes_of(increment), drafts
            built = self._in_worker(apply_increment, *arguments, wanted=wanted)
            if index:
                vaults.delete(f"{_DRAFTS}/{index - 1}")
        return built, drafts

    def _codes_of(self, increment: Increment) -> JoinedBlobs:
        """While its attempt is open, the seat's own update still lies with that attempt's work."""
        return JoinedBlobs(self._remote.vaults[work_name(increment)], self._codes)

    def _note(
        self, model: Digest, snapshot: Snapshot, needs: Callable[[Snapshot], list[Digest]]
    ) -> None:
        self._blobs[model] = {model, *needs(snapshot), *snapshot.optimizer_state.values()}

    def _prefetch_velocities(self, context: RoundContext, task: Task, snapshot: Snapshot) -> None:
        """The next increment needs them and this round does not, so they come meanwhile."""
        spec, others = task.spec, len(context.attempt.pipelines) - 1
        rounds_left = spec.recipe.rounds - context.attempt.round
        lacking = [
            velocity
            for number in _mutable_parts(task)
            if (velocity := snapshot.optimizer_state.get(number))
            and rounds_left * saved_bytes(spec, number, others) > spec.parts[number].size_bytes
            and velocity not in self._models
        ]

        def fetch() -> None:
            with suppress(TdmlError):
                self._remote.fetch(MODELS, lacking)

        if lacking and not (self._prefetching and self._prefetching.is_alive()):
            self._prefetching = threading.Thread(target=fetch, name="velocities", daemon=True)
            self._prefetching.start()

    def _await_prefetch(self, wanted: Wanted) -> None:
        while self._prefetching and self._prefetching.is_alive():
            if not wanted():
                raise AbandonedError("The time for it has passed.")
            self._prefetching.join(_LOOK_SECONDS)


def _mutable_parts(task: Task) -> list[int]:
    spec, place = task.spec, task.assignment
    return [n for n in spec.held_parts(place.cuts, place.stage) if spec.parts[n].mutable]
