"""One stage's forward pass. Replicas and replays both run it, so they get the same bits."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tdml.arithmetic.portable.dtypes import with_plain_nans
from tdml.core import Blobs, Bytes, Digest, FormatError, TdmlError, derive_seed
from tdml.core.tensors import TensorSpec, pack, unpack
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Input
from tdml.graph.runtime.card_kernels import set_card_precision
from tdml.graph.runtime.distributed import build_stage
from tdml.graph.shapes import BatchShape, longest, spec_of
from tdml.proof.executor import LOCAL_FAULTS, is_out_of_memory
from tdml.proof.probe import Probe
from tdml.training.parts import Snapshot
from tdml.training.spec import Cuts, JobSpec, span_of
from tdml.training.work import Tensors


class GraphError(TdmlError):
    """The graph fails on this input, as it would on any sound machine."""


def batch_shape(spec: JobSpec, rows: int) -> BatchShape:
    """A service's batches differ only in their rows, so that a probe can cover them all."""
    if not 1 <= rows <= spec.recipe.batch_size:
        raise FormatError(f"A batch has 1 to {spec.recipe.batch_size} rows, and this has {rows}.")
    return BatchShape(rows, longest(spec.program.columns))


def column_specs(spec: JobSpec, rows: int) -> dict[str, TensorSpec]:
    """What the owner packs for the first stage."""
    shape = batch_shape(spec, rows)
    return {column.name: spec_of(column, shape) for column in spec.program.columns}


def serving_probe(spec: JobSpec, cuts: Cuts, stage: int) -> Probe:
    """It takes every batch size, since a native kernel is chosen by the shape."""
    sizes = range(1, spec.recipe.batch_size + 1)
    return Probe(cuts, stage, tuple((batch_shape(spec, rows),) for rows in sizes))


def stage_tensors(
    spec: JobSpec, cuts: Cuts, stage: int, model: Digest, blobs: Blobs
) -> Iterator[tuple[str, Tensor]]:
    """A stage's weights, read a part at a time."""
    snapshot = Snapshot.read(model, blobs)
    for number in spec.held_parts(cuts, stage):
        yield from spec.parts[number].read(snapshot.parts[number], blobs).items()


class ServedStage:
    """A stage with its weights loaded. For one thread at a time.

    No batch affects the next, since `check_program` refuses an eval graph that writes to a weight,
    a buffer or a column.
    """

    def __init__(
        self,
        spec: JobSpec,
        cuts: Cuts,
        stage: int,
        tensors: Iterable[tuple[str, Tensor]],
        device: str = "cpu",
    ) -> None:
        program, graph = spec.program, spec.program.eval
        self._spec, self._first, self._last = spec, stage == 0, stage == len(cuts) - 1
        self._stage = build_stage(program, graph, *span_of(cuts, stage), device, spec.arithmetic)
        set_card_precision(device, spec.execution_version)
        # Some kernels are chosen by `requires_grad`, which the probe and the owner's model set.
        trainable = {tensor.name for tensor in program.tensors if tensor.role == "trainable"}
        wanted = set(self._stage.tensors)
        self._state = {
            name: self._stage.prepare(name, tensor).requires_grad_(name in trainable)
            for name, tensor in tensors
            if name in wanted
        }
        flow, tail = Flow(graph), max(graph.cuts, default=0)
        self._keys = {column.name: name_of(Input(column.name)) for column in program.columns}
        # In training the last stage reads these from its shard. Here they must travel to it.
        self._passed_on = [name for name in self._keys if flow.last_use(Input(name)) >= tail]
        self._inputs: dict[int, dict[str, TensorSpec]] = {}

    def inputs(self, rows: int) -> dict[str, TensorSpec]:
        """What its packed input must hold for a batch of so many rows."""
        if rows not in self._inputs:
            specs = column_specs(self._spec, rows)
            if not self._first:
                passed_on = {self._keys[name]: specs[name] for name in self._passed_on}
                specs = self._stage.inputs(batch_shape(self._spec, rows)) | passed_on
            self._inputs[rows] = specs
        return self._inputs[rows]

    def run(self, number: int, rows: int, packed: Bytes) -> bytes:
        """The packed input of the next stage or, from the last, the graph's packed outputs.

        `GraphError` is an answer too. `FormatError` means that `packed` is no input of this stage,
        and any other error is the machine's. Neither may be signed or convicted on.
        """
        given = unpack(packed, self.inputs(rows))
        try:
            return self._forward(number, rows, given)
        except Exception as error:
            if _is_machine_fault(error):
                raise
        # A library that runs short of memory raises what looks like any other error. So the input
        # is to blame only if another of its shape passes, and it then fails again.
        self.warm_up(rows)
        try:
            return self._forward(number, rows, given)
        except Exception as error:
            if _is_machine_fault(error):
                raise
            raise GraphError(_describe(error)) from error

    def warm_up(self, rows: int) -> None:
        """Run a made-up batch. The first of each size is slow."""
        columns = self._spec.program.columns
        fillers = {
            key: each.filler for each in columns for key in (each.name, self._keys[each.name])
        }
        blank = {
            name: _blank(spec, fillers.get(name, 0)) for name, spec in self.inputs(rows).items()
        }
        self._forward(0, rows, blank)

    @torch.no_grad()
    def _forward(self, number: int, rows: int, given: Tensors) -> bytes:
        stage, keys = self._stage, self._keys
        if self._first:
            given = {keys[name]: column for name, column in given.items()}
        columns = {name: given[keys[name]] for name in stage.columns}
        seed = derive_seed(self._spec.recipe.seed, number)
        outputs = stage.forward(self._state, columns, given, batch_shape(self._spec, rows), seed)
        if not self._last:
            outputs |= {keys[name]: given[keys[name]] for name in self._passed_on}
        # The owner chooses the input, and could pick NaNs that two machines pass on differently.
        return b"".join(pack({name: with_plain_nans(each) for name, each in outputs.items()}))


def _blank(spec: TensorSpec, filler: int) -> Tensor:
    dtype = spec.torch_dtype
    value = 0.5 if dtype.is_floating_point else dtype == torch.bool or filler
    return torch.full(spec.shape, value, dtype=dtype)


def _is_machine_fault(error: Exception) -> bool:
    """After an error on a card, no later result of that process can be trusted."""
    return isinstance(error, (*LOCAL_FAULTS, torch.AcceleratorError)) or is_out_of_memory(error)


def _describe(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0][:200]
    return " ".join([f"{type(error).__name__}: {cause}", *getattr(error, "__notes__", ())])[:300]
