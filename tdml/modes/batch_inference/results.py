"""The results of a map job, as one attempt's last stages handed them in."""

from collections.abc import Iterator

from torch import Tensor

from tdml.core import FormatError, Record
from tdml.core.tensors import TensorSpec, unpack
from tdml.judging.context import Deliveries, RoundContext
from tdml.modes.batch_inference.work import batches_of, result_prefix
from tdml.protocol.state import Seat
from tdml.training.work import Tensors, strip_prefix


class ResultSpec(Record, frozen=True):
    spec: TensorSpec
    per_row: bool

    @staticmethod
    def of(result: Tensor) -> "ResultSpec":
        return ResultSpec(TensorSpec.of(result[0] if result.dim() else result), result.dim() > 0)

    def for_rows(self, rows: int) -> TensorSpec:
        return TensorSpec(self.spec.dtype, (rows, *self.spec.shape)) if self.per_row else self.spec


class MapConfig(Record, frozen=True):
    results: dict[str, ResultSpec]
    """What the job gives for each batch."""


def read_results(
    context: RoundContext, deliveries: Deliveries, seat: Seat
) -> Iterator[tuple[int, range, Tensors]]:
    """Each batch's shard, rows and results. Raises `FormatError` if one is missing or misshapen."""
    if seat.address not in deliveries:
        raise FormatError(f"There are no results from {seat.address}.")
    spec, wanted = context.spec, context.spec.read_config(MapConfig).results
    parts = deliveries[seat.address].update.by_name(spec).results
    for segment in range(spec.recipe.segments):
        if segment not in parts:
            raise FormatError(f"There are no results for segment {segment}.")
        kept = unpack(context.stores.artifacts.get(parts[segment]))
        for shard, step, rows in batches_of(spec, context.assignment(seat), segment):
            results = strip_prefix(result_prefix(shard, step), kept)
            found = {name: TensorSpec.of(value) for name, value in results.items()}
            due = {name: each.for_rows(len(rows)) for name, each in wanted.items()}
            if found != due:
                raise FormatError(f"The results for step {step} of shard {shard} are misshapen.")
            yield shard, rows, results


def results_flaw(context: RoundContext, deliveries: Deliveries, seat: Seat) -> str | None:
    try:
        for _ in read_results(context, deliveries, seat):
            pass
    except FormatError as error:
        return str(error)
    return None
