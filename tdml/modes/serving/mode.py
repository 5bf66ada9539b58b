"""The mode behind `Client.serve`. A pipeline is a replica, and a round a window of time."""

from tdml.core import FormatError
from tdml.modes.base import Mode
from tdml.modes.placement import Pipelines, Placement
from tdml.modes.volumes import Volumes
from tdml.proof.probe import Probe
from tdml.protocol.metadata import Notice
from tdml.protocol.state import Seat
from tdml.protocol.terms import Terms
from tdml.serving.inference import serving_probe
from tdml.serving.limits import MAX_BATCH_BYTES, batch_bytes
from tdml.serving.signature import MAX_BATCH_ROWS, ServiceConfig, Signature
from tdml.training.spec import Cuts, Task
from tdml.training.work import Work


class _Placement(Placement):
    def shard_count(self, pipelines: int) -> int:
        return 0

    def shards(self, seat: Seat, present: Pipelines) -> tuple[int, ...]:
        return ()

    def probe(self, seat: Seat, cuts: Cuts) -> Probe:
        return serving_probe(self.spec, cuts, seat.stage)


class Serve(Mode):
    label, serves, retries = "a service", True, 0
    settings = frozenset({"stages", "audit_rate"})
    placement_type, config_type = _Placement, ServiceConfig
    receipt_summary = "A secret sample of its answers was replayed."
    config: ServiceConfig

    def rules(self, terms: Terms, notice: Notice) -> dict[str, bool]:
        spec, program = self.spec, self.spec.program
        return super().rules(terms, notice) | {
            "has graphs that do not suit its mode": program.train is None,
            "has servers that do not suit its mode": terms.servers_commit,
            "has no validation set": True,
            "has validation rows, and trains nothing": not spec.folds,
            "has no audits, which a service must": notice.audit_rate > 0,
            "has a standby, which a service lacks": terms.standby is None,
            "has larger batches than a service may": spec.recipe.batch_size <= MAX_BATCH_ROWS,
            "has batches too large to relay": batch_bytes(spec, terms.max_trainers)
            <= MAX_BATCH_BYTES,
            "pays for less than a batch in a window": notice.service is None
            or notice.service.rows_per_window >= spec.recipe.batch_size,
            "cuts its batches, which a service does not": spec.recipe.micro_batches == 1,
            "has an input that is not by row": not any(each.whole for each in program.columns),
            "has a loss, and trains nothing": "loss" not in program.eval.outputs,
            "has weights that change": not any(part.mutable for part in spec.parts),
            "lists other outputs than its graph": self.config.outputs.keys()
            == program.eval.outputs.keys(),
        }

    def work(self, task: Task, device: str) -> Work:
        raise FormatError("A service has no rounds to run or replay: its replicas answer batches.")

    def trainer_volumes(self, cuts: Cuts, stage: int, notice: Notice, pipelines: int) -> Volumes:
        return Volumes()

    def round_model_bytes(self, notice: Notice) -> int:
        return 0

    def max_update_blobs(self, task: Task) -> int:
        return 0

    def blob_limit_bytes(self) -> int:
        """The model, or a batch anywhere on its way. Inputs may travel on to the last stage."""
        spec, signature = self.spec, Signature.of(self.spec)
        row = signature.input_row_bytes + signature.output_row_bytes
        boundary = max(block.crossing_bytes for block in spec.blocks)
        return max(spec.state_bytes, 2 * boundary + row * signature.batch_rows) + 2**20
