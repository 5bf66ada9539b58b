"""A trainer's life in a service: once enrolled, it loads its stage and answers batches."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial

from tdml.chain.watch import StoppedError
from tdml.core import AbandonedError, Bytes, FormatError
from tdml.proof.profile import Profile
from tdml.protocol.metadata import ServiceNotice, service_of
from tdml.protocol.state import AttemptState, JobState, PipelineState, Seat
from tdml.rpc import Duplex
from tdml.rpc.errors import retry_while
from tdml.services.job_vaults import WORK
from tdml.services.messages import POLL_SECONDS, JobId
from tdml.services.serving import BATCH_STREAM, BatchFrame
from tdml.serving.answers import Request
from tdml.serving.limits import batches_in_flight, payload_limit_bytes
from tdml.serving.metering import rows_paid, rows_payable
from tdml.training.spec import Cuts
from tdml_node.compute.seat_worker import Wanted
from tdml_node.compute.serving.credit import Credit
from tdml_node.compute.serving.stage_stream import StageSeat, StageStream
from tdml_node.compute.serving.stage_worker import StageWorker
from tdml_node.compute.serving.window_polls import WindowPolls
from tdml_node.compute.session import Session
from tdml_node.runtime.node import Duty
from tdml_node.runtime.provider import ProviderNode
from tdml_node.workers.pool import Worker

_DIAL_SECONDS = 3 * POLL_SECONDS


class ReplicaSession(Session[StageWorker]):
    """It stores nothing but its weights, so a restart is the same as taking the seat."""

    def __init__(self, node: ProviderNode, job: JobState, profile: Profile, worker: Worker) -> None:
        super().__init__(node, job, StageWorker(node, job, profile, worker))
        if (service := service_of(job)) is None:
            raise FormatError(f"Job {job.id} is no service.")
        self._service: ServiceNotice = service
        self._credit = Credit()
        self._polls = WindowPolls(node, job.id, lambda: self._credit.tally)
        self._window: AttemptState | None = None

    def forward(self, request: Request, payload: Bytes) -> bytes | None:
        """The stage's packed output, or None if the graph fails on this input."""
        return self._runner.forward(request, payload)

    def _enrol(self, job: JobState, seat: Seat, cuts: Cuts) -> None:
        self._runner.unload()  # the probe of another stage needs its memory
        super()._enrol(job, seat, cuts)

    def _prepare(self, seat: Seat, cuts: Cuts, wanted: Wanted) -> None:
        self._runner.fetch(seat, cuts, wanted)

    def _work_duties(self, job: JobState, seat: Seat, cuts: Cuts) -> Iterator[Duty]:
        window = job.attempt_of(seat.address)
        if (window and window.key) != (self._window and self._window.key):
            yield "enter the window", partial(self._enter, job, seat, cuts)
        if self._runner.loaded != (cuts, seat.stage):
            yield "load its stage", partial(self._load, seat, cuts)
            return
        yield (
            "poll the validator",
            partial(self._polls.run, seat, partial(self._serves, seat, cuts)),
        )
        if (line_up := job.pipelines[seat.pipeline]).staffed:
            yield "answer batches", partial(self._answer_batches, job, seat, cuts, line_up)

    def _serves(self, seat: Seat, cuts: Cuts) -> bool:
        return self._holds(seat, cuts) and self._runner.loaded == (cuts, seat.stage)

    def _load(self, seat: Seat, cuts: Cuts) -> None:
        wanted = partial(self._holds, seat, cuts)
        try:
            self._runner.load(seat, cuts, wanted)
        except AbandonedError:
            self.node.watch.wait(lambda: not wanted())

    def _enter(self, job: JobState, seat: Seat, cuts: Cuts) -> None:
        per_window, batch_rows = self._service.rows_per_window, self.remote.spec.recipe.batch_size
        window = job.attempt_of(seat.address)
        # A validator that puts its audits off can keep a seat that has resigned in later windows.
        if window and seat.address not in job.resigned:
            # Room for all that can be in flight, and for as much again that a cut stream lost.
            limit = max(batch_rows, min(2 * batches_in_flight(len(cuts)) * batch_rows, per_window))
            paid = rows_paid(job, seat.pipeline, per_window)
            self._credit.open_window(paid, rows_payable(job, seat.pipeline, per_window), limit)
        else:
            self._credit.close_window()
        self._window = window

    def _answer_batches(
        self, job: JobState, seat: Seat, cuts: Cuts, line_up: PipelineState
    ) -> None:
        """For as long as it serves in this line-up. A stream that is cut is dialled again."""
        node, spec = self.node, self.remote.spec

        def wanted() -> bool:
            now = node.job(job.id).pipelines[seat.pipeline]
            return self._serves(seat, cuts) and now.seats == line_up.seats

        own = StageSeat(
            job=job.id,
            owner=job.client,
            pipeline=seat.pipeline,
            trainers=line_up.trainers,
            cuts=cuts,
            stage=seat.stage,
            numerics=self._runner.numerics,
            domain=node.contracts.domain,
            wallet=node.wallet,
            vault=self.remote.vaults[WORK],
            batch_rows=spec.recipe.batch_size,
            limit_bytes=payload_limit_bytes(spec, len(cuts)),
        )

        def dial_and_serve() -> None:
            server = node.directory.peer(line_up.seats[0].address)
            with server.open(BATCH_STREAM, JobId(job.id), timeout=_DIAL_SECONDS) as duplex:
                threading.Thread(target=close_unwanted, args=(duplex,), daemon=True).start()
                try:
                    StageStream(duplex, own, self._credit, self.forward).serve()
                finally:
                    node.watch.notify()

        def close_unwanted(duplex: Duplex[BatchFrame, BatchFrame]) -> None:
            with duplex, contextlib.suppress(StoppedError):
                node.watch.wait(lambda: duplex.closed or not wanted())

        with contextlib.suppress(AbandonedError):
            retry_while(dial_and_serve, wanted)
