"""A replica's worker, which keeps one stage loaded from batch to batch."""

from functools import partial

from tdml.core import Blobs, Bytes, Digest, FormatError, TdmlError
from tdml.core.records import digest_record
from tdml.proof.profile import Profile
from tdml.protocol.state import JobState, Seat
from tdml.rpc.errors import retry_while
from tdml.services.job_vaults import MODELS
from tdml.serving.answers import Request
from tdml.serving.inference import GraphError, ServedStage, stage_tensors
from tdml.training.spec import Cuts, JobSpec
from tdml_node.compute.seat_worker import SeatWorker, Wanted
from tdml_node.runtime.provider import ProviderNode
from tdml_node.workers.pool import Worker

_held: list[ServedStage] = []
"""In the worker's process, the stage that it has loaded."""


class StageWorker(SeatWorker):
    def __init__(self, node: ProviderNode, job: JobState, profile: Profile, worker: Worker) -> None:
        super().__init__(node, job, profile, worker)
        self._model = job.terms.model
        self._wanted: Wanted = lambda: False
        self.loaded: tuple[Cuts, int] | None = None
        """The stage plan and the stage. None again after any fault of the machine."""

    @property
    def numerics(self) -> Digest:
        return digest_record(self._numerics)

    def fetch(self, seat: Seat, cuts: Cuts, wanted: Wanted) -> None:
        own = partial(self._remote.mode.placement.readable_model, seat, cuts)
        retry_while(partial(self._remote.fetch_model, self._model, own), wanted)

    def load(self, seat: Seat, cuts: Cuts, wanted: Wanted) -> None:
        self.fetch(seat, cuts, wanted)  # again, since a blob that was found damaged is gone
        spec, models = self._remote.spec, self._remote.vaults[MODELS]
        arguments = spec, cuts, seat.stage, self._model, models, self._node.settings.device
        with self._reporting_failure(wanted):
            self._in_worker(_load, *arguments, wanted=wanted)
        self._wanted, self.loaded = wanted, (cuts, seat.stage)

    def forward(self, request: Request, packed: Bytes) -> bytes | None:
        """The packed output, or None if the graph fails. What is raised must not be signed."""
        with self._busy:
            if not self.loaded:
                raise TdmlError("The stage is not loaded.")
            try:
                arguments = request.number, request.rows, packed
                return self._worker.call(_forward, *arguments, wanted=self._wanted)
            except FormatError:
                raise
            except TdmlError:
                self.loaded = None
                self._node.watch.notify()
                raise

    def unload(self) -> None:
        was_loaded, self.loaded = self.loaded, None
        if was_loaded:
            self.close()


def _load(spec: JobSpec, cuts: Cuts, stage: int, model: Digest, models: Blobs, device: str) -> None:
    _held.clear()
    served = ServedStage(spec, cuts, stage, stage_tensors(spec, cuts, stage, model, models), device)
    for rows in range(1, spec.recipe.batch_size + 1):
        served.warm_up(rows)
    _held.append(served)


def _forward(number: int, rows: int, packed: Bytes) -> bytes | None:
    if not _held:
        raise TdmlError("The worker was replaced, and its stage is gone.")
    try:
        return _held[0].run(number, rows, packed)
    except GraphError:
        return None
