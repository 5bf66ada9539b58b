"""What a served model takes and gives."""

from collections.abc import Mapping

from tdml.core import Record
from tdml.core.tensors import TensorSpec
from tdml.training.spec import JobSpec

MAX_BATCH_ROWS = 256
"""The probe runs a batch of every size."""


class ServiceConfig(Record, frozen=True):
    outputs: dict[str, TensorSpec]
    """One row of each of the graph's outputs."""


class Signature(Record, frozen=True):
    """By name, the type and shape of one row. The graph, the packed batches and the gateway all
    use these names. In a batch, every tensor has the rows as a further, first dimension."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    batch_rows: int
    """The most in one batch."""

    @classmethod
    def of(cls, spec: JobSpec) -> "Signature":
        inputs = {column.name: column.spec for column in spec.program.columns}
        return cls(inputs, spec.read_config(ServiceConfig).outputs, spec.recipe.batch_size)

    def inputs_for(self, rows: int) -> dict[str, TensorSpec]:
        return _batched(self.inputs, rows)

    def outputs_for(self, rows: int) -> dict[str, TensorSpec]:
        return _batched(self.outputs, rows)

    @property
    def input_row_bytes(self) -> int:
        return sum(each.size_bytes for each in self.inputs.values())

    @property
    def output_row_bytes(self) -> int:
        return sum(each.size_bytes for each in self.outputs.values())


def _batched(row: Mapping[str, TensorSpec], rows: int) -> dict[str, TensorSpec]:
    return {name: TensorSpec(each.dtype, (rows, *each.shape)) for name, each in row.items()}
