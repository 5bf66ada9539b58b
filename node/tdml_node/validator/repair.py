"""Restoring a blob that the validator should hold, once its second copy has failed too.

It is fetched from the standby or from the seats that hold it, or computed again. Until that is over
no deadline is held against a seat, and if it fails, the job is given up and no seat is judged.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import TypeVar, TypeVarTuple

from tdml.chain.watch import StoppedError
from tdml.core import Digest, FormatError, MissingBlobError, StorageError, TdmlError
from tdml.judging.carried_state import starting_blobs
from tdml.judging.context import Deliveries, RoundContext
from tdml.proof.executor import Executor, ExecutorWrapper, WorkerStartError
from tdml.proof.profile import Profile
from tdml.protocol.metadata import notice_of
from tdml.protocol.state import AttemptState, JobState, Seat, Stamp
from tdml.services.job_vaults import (
    FOLDS,
    KEPT_STATES,
    MODELS,
    REPORTS,
    SPEC,
    shard_name,
    state_name,
    work_name,
)
from tdml.training.spec import JobSpec
from tdml_node.runtime.node import Node
from tdml_node.validator.job_store import JobStore, StoredJob
from tdml_node.validator.local_faults import LostBlobError
from tdml_node.validator.mirror import Mirror
from tdml_node.validator.rebuilding import Rebuilder
from tdml_node.validator.scrubbing import Scrubber

T = TypeVar("T")
Args = TypeVarTuple("Args")

Remedy = Callable[[], object]
OpenRemedies = Callable[[str, Digest], list[Remedy] | None]
"""Given a vault's name and a digest: the remedies, if the open attempt had received that blob."""

_MAX_REPAIRS = 10_000
"""For one call. A disk that loses blobs as fast as they are restored must not hold it for ever."""
_MAX_WAIT_SECONDS = 60.0

_log = logging.getLogger(__name__)


class JobRepair:
    """Safe to call from many threads. It restores one blob at a time."""

    def __init__(self, node: Node, job_store: JobStore, executor: Executor, job: int) -> None:
        self._node, self._job_store, self._executor, self._id = node, job_store, executor, job
        self.wanted: dict[Digest, str] = {}
        """What seats are asked to give back, with the vault of each."""
        self.open_remedies: dict[int | None, OpenRemedies] = {}
        """By late pipeline, with None for the open attempt. It is replaced, and never changed."""
        self.fatal: str | None = None
        """Why the job cannot go on, if it cannot."""
        self._lost: set[Digest] = set()
        self._scrubber, self._scrubbing = Scrubber(self.run), threading.Lock()
        self._turn = threading.RLock()
        self._restoring: set[Digest] = set()
        self._unbuildable: set[tuple[Seat, Stamp]] = set()
        self._busy, self._ended, self._counting = 0, 0.0, threading.Lock()

    @property
    def delayed_until(self) -> float:
        """The last moment, by the chain's clock, at which seats may have waited for a repair."""
        return self._node.watch.now() if self._busy else self._ended

    @property
    def restoring(self) -> bool:
        return bool(self._restoring)

    def run(self, call: Callable[[], T]) -> T:
        """Repeat `call` after each repair. A `MissingBlobError` from here is a seat's to answer."""
        for _ in range(_MAX_REPAIRS):
            try:
                return call()
            except MissingBlobError as error:
                if not self.restore(error.vault, error.digest):
                    raise
        raise StorageError("This node's disk loses blobs as fast as they are restored.")

    def restore(self, name: str, digest: Digest) -> bool:
        """False if the validator was never due to hold the blob. Raises `LostBlobError`."""
        if not name:
            return False
        name = self._home_of(name, digest)
        if (remedies := self.run(partial(self._remedies, name, digest))) is None:
            return False
        with self._turn:
            if not self._holds(name, digest):
                self._apply(remedies, name, digest)
        return True

    def was_mirrored(self, attempt: AttemptState) -> bool:
        """Whether this node copied an attempt that the other validator closed."""
        outcome, mirror = attempt.outcome, Mirror(self._node, self._job, self._held)
        return outcome is not None and mirror.holds(attempt, outcome.report)

    def scrub(self) -> None:
        """Call it after each round."""
        if self._scrubbing.acquire(blocking=False):
            try:
                self._scrubber.advance(self._job, self._held)
            finally:
                self._scrubbing.release()

    def supply_state(self, attempt: AttemptState, seat: Seat) -> None:
        """Put the state that a seat starts from where it can fetch it, if that can be done."""
        context, states = self.context(attempt), self._held.vaults[state_name(attempt.round - 1)]

        def lacking() -> list[Digest]:
            return [each for each in starting_blobs(context, seat) if each not in states]

        def rebuild() -> None:
            self._rebuilder.starting_state(context, seat)
            for _ in range(2):  # the update first, which names the state
                for digest in lacking():
                    states.put(context.stores.carried.get(digest))

        if lacking():
            with self._delaying(), self._turn:
                if lacking() and (seat, attempt.opened) not in self._unbuildable:
                    _log.info("Job %d: rebuilding the state of %s.", self._id, seat.address)
                    self._attempt(rebuild)
                    self._drop_states_before(attempt.round - KEPT_STATES, context.spec)
                    if lacking():
                        self._unbuildable.add((seat, attempt.opened))

    def rerun(
        self, context: RoundContext, deliveries: Deliveries, seat: Seat, digest: Digest
    ) -> None:
        wanted = {digest, *deliveries[seat.address].update.digests}
        self._rebuilder.work(context, deliveries, seat, wanted)

    def context(self, attempt: AttemptState) -> RoundContext:
        if (notice := notice_of(self._job)) is None:
            raise FormatError(f"Job {self._id} has a notice that this release cannot read.")
        held, domain = self._held, self._node.contracts.domain
        stores = held.vaults.stores(attempt)
        return RoundContext(domain, self._id, notice, held.spec, attempt, stores)

    def _drop_states_before(self, round: int, spec: JobSpec) -> None:
        """A replay leaves one for each round since the last that was handed in."""
        for number in range(max(1, round - (spec.recipe.state_interval or 0)), round):
            self._held.vaults.delete(state_name(number))

    def _apply(self, remedies: list[Remedy], name: str, digest: Digest) -> None:
        reason = (
            f"The validator's disk has lost the blob {digest[:16]} of the job's "
            f"{name.partition('/')[0]}, and it could be neither fetched again nor rebuilt."
        )
        if digest in self._restoring or digest in self._lost:  # it may be needed to rebuild itself
            raise LostBlobError(reason)
        _log.warning("Job %d: restoring the blob %s of its %s.", self._id, digest, name)
        self._restoring.add(digest)
        try:
            with self._delaying():
                self._held.rewrite_records(self._id)
                for remedy in [*self._other_holder(name, digest), *remedies]:
                    self._attempt(remedy)
                    if self._holds(name, digest):
                        return
        finally:
            self._restoring.discard(digest)
            self._node.watch.note_lapse()
        _log.error("Job %d: %s", self._id, reason)
        if not self._restoring:
            self._lost.add(digest)
            if self._is_vital(name, digest):
                self.fatal = reason
        raise LostBlobError(reason)

    def _other_holder(self, name: str, digest: Digest) -> list[Remedy]:
        if self._job.terms.standby is None:
            return []
        return [partial(Mirror(self._node, self._job, self._held).restore, name, digest)]

    def _attempt(self, remedy: Remedy) -> None:
        try:
            self.run(remedy)
        except (StorageError, WorkerStartError, StoppedError):  # these pass, and prove nothing
            raise
        except (TdmlError, LostBlobError) as error:
            _log.warning("Job %d: one way to restore it fails: %s", self._id, error)

    def _remedies(self, name: str, digest: Digest) -> list[Remedy] | None:
        """In the order in which to try them, or None if the blob is not the validator's to hold."""
        job, ask = self._job, partial(self._ask_seats, name, digest)
        if name == SPEC:
            return [ask] if digest == job.terms.spec else None
        if name == REPORTS:
            reports = (each.outcome.report for each in job.past_work if each.outcome)
            return [] if digest in reports else None
        spec = self._held.spec
        if name == FOLDS:
            return [] if digest in spec.fold_digests else None
        if name == MODELS:
            rebuilder = self._rebuilder
            if (model := rebuilder.first_model_with(digest)) is None:
                return None
            return [partial(rebuilder.model, model), ask]
        for number, shard in enumerate(spec.shards):
            if name == shard_name(number):
                return [ask] if digest in shard.digests else None
        # An attempt shares its vault with its late work, which can still be open.
        closed = (each for each in job.past_work if name == work_name(each) and each.outcome)
        found = chain(
            (self._remedies_in(attempt, digest) for attempt in closed),
            (remedies(name, digest) for remedies in self.open_remedies.values()),
        )
        return next((remedies for remedies in found if remedies is not None), None)

    def _remedies_in(self, attempt: AttemptState, digest: Digest) -> list[Remedy] | None:
        findings = self._rebuilder.report(attempt).findings
        if any(finding.delivery == digest for finding in findings):
            return []
        context, deliveries = self._rebuilder.closed(attempt)
        for finding in findings:
            seat, delivery = attempt.seat(finding.address), deliveries.get(finding.address)
            if seat and delivery and digest in finding.evidence(delivery):
                return [partial(self.rerun, context, deliveries, seat, digest)]
        return None

    def _home_of(self, name: str, digest: Digest) -> str:
        """A task reads several shards as one, and a miss then bears the name of the last."""
        if name in (SPEC, MODELS, FOLDS, REPORTS) or "/" in name:
            return name
        shards = enumerate(self.run(lambda: self._held.spec).shards)
        homes = [shard_name(number) for number, shard in shards if digest in shard.digests]
        return name if name in homes or not homes else homes[0]

    def _ask_seats(self, name: str, digest: Digest) -> None:
        if not self._is_vital(name, digest):  # seats keep nothing else
            return
        watch, vault = self._node.watch, self._held.vaults[name]
        give_up = watch.now() + min(self._job.terms.round_timeout, _MAX_WAIT_SECONDS)
        self.wanted = {digest: name}
        try:
            # The wait holds the ledger's lock, so the store is read between waits.
            while digest not in vault and self._job.running and self._job.seats:
                if watch.passed(give_up):
                    return
                watch.wait(lambda: False, 0.1)
        finally:
            self.wanted = {}

    def _is_vital(self, name: str, digest: Digest) -> bool:
        """Whether the next round needs it. A judgement that needs another ends the job itself."""
        if name != MODELS:
            return name != REPORTS and "/" not in name and digest != self._attachment
        with suppress(MissingBlobError):
            return self._rebuilder.lists(self._job.model, digest)
        return False

    def _holds(self, name: str, digest: Digest) -> bool:
        with suppress(MissingBlobError):
            self._held.vaults[name].verify(digest)
            return True
        return False

    @contextmanager
    def _delaying(self) -> Iterator[None]:
        with self._counting:
            self._busy += 1
        try:
            yield
        finally:
            with self._counting:
                self._busy, self._ended = self._busy - 1, self._node.watch.now()

    @property
    def _job(self) -> JobState:
        return self._node.job(self._id)

    @property
    def _held(self) -> StoredJob:
        return self._job_store.job(self._job)

    @property
    def _attachment(self) -> Digest | None:
        with suppress(MissingBlobError):
            return self._held.spec.attachment
        return None

    @property
    def _rebuilder(self) -> Rebuilder:
        return Rebuilder(self._job, self._held.vaults, self.context, self._executor)


class RepairingExecutor(ExecutorWrapper):
    """A `MissingBlobError` from it is never for a blob that the validator should have had."""

    def __init__(self, repair: JobRepair, executor: Executor) -> None:
        super().__init__(executor)
        self._repair = repair

    def run(
        self, function: Callable[[*Args], T], *arguments: *Args, profile: Profile | None = None
    ) -> T:
        return self._repair.run(partial(self._executor.run, function, *arguments, profile=profile))
