"""The computing side of a seat: its worker, and the rows and weights that the worker needs."""

import contextlib
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from tdml.core import AbandonedError, Digest, MissingBlobError, TdmlError
from tdml.core.retry import retry
from tdml.judging.carried_state import starting_blobs
from tdml.judging.context import RoundContext
from tdml.modes import work_for
from tdml.proof.profile import Profile
from tdml.proof.recording import StageTransport, record_round
from tdml.proof.trace import Delivery, Numerics
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.rpc.errors import retry_while
from tdml.services import messages
from tdml.services.job_vaults import MODELS, shard_name, state_name, work_name
from tdml.training.spec import Task
from tdml_node.compute.held_model import HeldModel
from tdml_node.compute.own_rows import OwnRows
from tdml_node.compute.parameter_server_transport import ParameterServerTransport
from tdml_node.compute.playback_transport import PlaybackTransport
from tdml_node.compute.relay_transport import RelayTransport
from tdml_node.compute.seat_worker import SeatWorker, Wanted
from tdml_node.privacy.accounts import PrivacyLimitError
from tdml_node.runtime.provider import ProviderNode
from tdml_node.workers.pool import Worker

RoundFunction = Callable[[Task, Numerics, str, StageTransport], Delivery]

_log = logging.getLogger(__name__)


def train(task: Task, numerics: Numerics, device: str, transport: StageTransport) -> Delivery:
    return record_round(work_for(task, device), numerics, transport)


class RoundRunner(SeatWorker):
    def __init__(self, node: ProviderNode, job: JobState, profile: Profile, worker: Worker) -> None:
        super().__init__(node, job, profile, worker)
        self.own_rows = OwnRows(node, job.id)
        self.model = HeldModel(self._remote, partial(node.job, job.id), self._in_worker)
        self._rebuild_due = False

    def close(self) -> None:
        super().close()
        self.own_rows.close()

    def fetch_rows(self, shards: Collection[int]) -> None:
        if any(shard_name(shard) not in self._remote.vaults for shard in shards):
            self._remote.fetch_keys()
        for shard in shards:  # in every round, since a blob that was found damaged is gone
            self._remote.fetch_shard(shard)

    def run(
        self, function: RoundFunction, context: RoundContext, seat: Seat, wanted: Wanted
    ) -> Delivery:
        return self._run(function, context, seat, wanted, self._reporting_failure(wanted))

    def run_early(
        self, function: RoundFunction, context: RoundContext, seat: Seat, wanted: Wanted
    ) -> Delivery:
        """For an attempt that is not open yet. It reports no failure, and yields to `rebuild`."""

        def free() -> bool:
            return not self._rebuild_due and wanted()

        return self._run(function, context, seat, free, contextlib.nullcontext())

    def fetch(self, context: RoundContext, seat: Seat, wanted: Wanted) -> None:
        self._gather(context, seat, wanted)

    def release_models(self, attempt: AttemptState) -> None:
        """Delete all but the attempt's and the job's latest."""
        self.model.release(keep={attempt.start_model, self._node.job(self._job).model})

    def _run(
        self,
        function: RoundFunction,
        context: RoundContext,
        seat: Seat,
        wanted: Wanted,
        on_failure: contextlib.AbstractContextManager[None],
    ) -> Delivery:
        node, remote = self._node, self._remote
        task, parts_held = self._gather(context, seat, wanted)
        if context.mode.elastic:
            self._check_inputs(context, task, parts_held)
            self._start_once(context)
        kind = ParameterServerTransport if context.mode.elastic else RelayTransport
        with self._busy, contextlib.closing(kind(node, context, seat, wanted)) as transport:
            if not wanted():  # woken late, it would delete the next round's model
                raise AbandonedError("The round was sealed first.")
            self.release_models(context.attempt)
            # Checkpoints and sent messages can be made again: only the update waits for the disk.
            work = remote.vaults[work_name(context.attempt)].unsynced()
            with on_failure:
                task = self.own_rows.for_run(replace(task, artifacts=work), context.attempt)
                arguments = task, self._numerics, node.settings.device
                delivery = self._worker.call(
                    function, *arguments, transport=transport, wanted=wanted
                )
            transport.flush()
        work.sync(delivery.update.digests)
        self._warn_of_limit(context.attempt)
        return delivery

    def rebuild(
        self, context: RoundContext, seat: Seat, delivery: Delivery, wanted: Wanted
    ) -> None:
        """Run a finished round again on the same inputs, for lost blobs. Nothing is sent."""
        if context.spec.recipe.privacy:
            raise AbandonedError("Its update is lost, and secret noise cannot be drawn again.")
        _log.warning("Job %d: running round %d again.", self._job, context.attempt.round)

        def run() -> None:
            task = self.own_rows.for_run(self._gather(context, seat, wanted)[0], context.attempt)
            transport = PlaybackTransport(self._node, context, seat, delivery, wanted)
            with self._busy, contextlib.closing(transport):
                arguments = task, delivery.numerics, self._node.settings.device
                self._worker.call(train, *arguments, transport=transport, wanted=wanted)

        self._rebuild_due = True
        try:
            # A try may find a damaged row or weight, which the next one fetches.
            retry(run, on=MissingBlobError, stop_if=lambda _: not wanted())
        finally:
            self._rebuild_due = False

    def _before_probe(self, job: JobState) -> None:
        self.own_rows.load(self._remote.spec)

    def _gather(
        self, context: RoundContext, seat: Seat, wanted: Wanted
    ) -> tuple[Task, set[Digest]]:
        """Fetch what the round reads. Returns its task, and the model's blobs that it holds."""
        attempt, cuts = context.attempt, context.cuts(seat.pipeline)
        shards = context.mode.placement.readable_shards(seat, cuts, attempt.pipelines)
        retry_while(partial(self.fetch_rows, shards), wanted)
        task = self._remote.context(attempt).task(seat)  # afresh, for it may have more keys now
        self.own_rows.load(context.spec)
        retry_while(partial(self._fetch_state, context, seat), wanted)
        return task, self.model.obtain(context, task, wanted)

    def _fetch_state(self, context: RoundContext, seat: Seat) -> None:
        """After damage or a rollback. The validator holds all that a replay of it needs."""
        name = state_name(context.attempt.round - 1)
        for _ in range(2):  # the update first, which names the state
            lacking = [d for d in starting_blobs(context, seat) if d not in context.stores.carried]
            self._remote.fetch(name, lacking)

    def _check_inputs(self, context: RoundContext, task: Task, model: Collection[Digest]) -> None:
        """For work that cannot begin twice, and so must not find damage in its midst."""
        shards = {shard_name(n): context.spec.shards[n].digests for n in task.assignment.shards}
        for name, digests in (shards | {MODELS: list(model)}).items():
            for digest in digests:
                self._remote.vaults[name].verify(digest)

    def _warn_of_limit(self, attempt: AttemptState) -> None:
        """Told now, the validator opens no round that would wait for this seat in vain."""
        with contextlib.suppress(TdmlError):
            try:
                self.own_rows.check_next(attempt)
            except PrivacyLimitError as error:
                self._note_limit(error)
                failure = messages.Failure(self._job, privacy_limit=True)
                self._remote.call(messages.REPORT_FAILURE, failure, messages.POLL_SECONDS)

    def _start_once(self, context: RoundContext) -> None:
        """Messages would come in another order, and a second run would contradict the first."""
        store, name = self._remote.vaults.store, f"{work_name(context.attempt)}/started"
        if store.exists(name):
            raise AbandonedError("It was interrupted, and sits this attempt out.")
        store.write(name, b"")
