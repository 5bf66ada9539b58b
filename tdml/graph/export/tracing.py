"""Runs a user's model, eagerly or under `torch.export`, and says which layer fails if one does."""

import inspect
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from tdml.core import JobError
from tdml.core import torch_internals as internals
from tdml.graph.export.decisions import (
    Answers,
    Decision,
    RaisedByModelError,
    Site,
    deciding,
    is_raised_by_model,
)
from tdml.graph.export.objective import LOSS_LAYER, Objective
from tdml.graph.export.patches import prepared_for_export, prepared_for_tracer
from tdml.graph.export.sample import Sample
from tdml.graph.ir import Formula
from tdml.graph.runtime.interpreter import evaluate
from tdml.graph.shapes import BatchShape

CHECK_SEED = 0

_ROWS = Formula("rows")
_LARGE_BATCH_ROWS = 4096
_PROBED_ROWS = range(2, 66)
_CAUSES = {
    "data-dependent": (
        "it needs a Python number that depends on the values in a tensor, as `int(x)`, "
        "`x.tolist()`, `one_hot` without num_classes and a loop over a selection do. Keep it a "
        "tensor, loop over a fixed range, and select with a mask, as in `x[mask]`."
    ),
    "fake tensor in the exported program": (
        "it reaches a tensor by a way that cannot be traced. Use `.detach()` or torch.no_grad() "
        "in place of `.data`."
    ),
}

Named = dict[str, Tensor]


@dataclass(frozen=True)
class Trace:
    exported: ExportedProgram
    sizes: dict[Any, Formula]
    """What each SymPy symbol stands for: the rows, or a length. Each column may have its own."""
    doubtful_shapes: set[BatchShape]
    """For each thing that the tracer assumed of a batch's shape, some for which it is untrue."""
    custom_gradient_layers: list[str]
    """The layers that attach Python code to the backward pass."""
    decisions: list[Decision]


class SampleError(JobError):
    """The model itself raises an error on the sample."""

    def __str__(self) -> str:
        return f"{self.args[0]} Check the data's shapes, types and labels against the model."


@contextmanager
def eager(objective: Objective, train: bool) -> Iterator[None]:
    """Inside, `call` runs the model step after step. None of that is left in the model."""
    with prepared_for_export(objective, train):
        with torch.enable_grad():
            for attributes in map(vars, objective.modules()):
                attributes |= {k: v.clone() for k, v in attributes.items() if type(v) is Tensor}
        with torch.no_grad():
            yield


def call(objective: Objective, columns: Iterable[Tensor]) -> Named:
    torch.default_generator.manual_seed(CHECK_SEED)
    torch.clear_autocast_cache()  # as leaving the outermost autocast would
    try:
        outputs: Named = objective(*(column.clone() for column in columns))[0]
    except JobError:
        raise
    except Exception as error:
        raise SampleError(
            f"Layer {_failing_layer(objective, error)!r} fails on a sample of the data: "
            f"{_summary(error)}"
            + " A dict's keys become keyword arguments of forward."
            * objective.keywords
        ) from error
    return outputs


def trace(
    objective: Objective, sample: Sample, train: bool, answers: Mapping[Site, Answers]
) -> Trace:
    columns = list(sample.batch.values())
    axes = [
        {0: _ROWS} | {axis + 1: Formula("length", (n,)) for axis, n in column.lengths.items()}
        for column in sample.columns
    ]
    shapes = (tuple(dict.fromkeys(each, Dim.AUTO) for each in axes),)
    owners = (*objective.model.named_modules(), *objective.model.named_parameters())
    custom = [name or "model" for name, owner in owners if internals.has_backward_hooks(owner)]
    custom += ["model"] * internals.has_global_backward_hooks()

    def notice() -> None:
        custom.append(layer_at(objective, inspect.currentframe()))

    try:
        with (
            prepared_for_export(objective, train),
            prepared_for_tracer(notice),
            deciding(answers, partial(layer_at, objective)) as decisions,
        ):
            copies = tuple(c.clone(memory_format=torch.contiguous_format) for c in columns)
            traced = torch.export.export(objective, copies, dynamic_shapes=shapes, strict=False)
    except JobError:
        raise
    except Exception as error:
        cause = next((v for k, v in _CAUSES.items() if k in str(error)), _summary(error))
        layer = _failing_layer(objective, error)
        kind = RaisedByModelError if is_raised_by_model(error) else JobError
        raise kind(f"Cannot export layer {layer!r}: {cause}") from error
    names, inputs = traced.graph_signature.user_inputs, traced.graph.find_nodes(op="placeholder")
    given = [node.meta["val"].shape for node in inputs if node.name in names]
    if not all(_is_open_ended(traced, shape[0]) for shape in given):
        raise shape_refusal(sample.shape, sample.shape._replace(rows=_LARGE_BATCH_ROWS))
    sizes: dict[Any, Formula] = {}
    for shape, varying in zip(given, axes, strict=True):
        for axis, meaning in varying.items():
            if (symbol := _symbol(shape[axis])) is None or sizes.setdefault(
                symbol, meaning
            ) != meaning:
                other = next(s for s in sorted(sample.shapes) if s.lengths != sample.shape.lengths)
                raise shape_refusal(sample.shape, other._replace(rows=sample.shape.rows))
    assumed = internals.assumptions_of_trace(given[0][0])
    return Trace(traced, sizes, _doubtful_shapes(assumed, sizes, sample), custom, decisions)


def shape_refusal(traced: BatchShape, other: BatchShape) -> JobError:
    if traced.lengths != other.lengths:
        return JobError(
            f"Cannot export layer 'model': what it computes for {traced} does not hold for "
            f"{other}, and the data has both lengths. Pad every batch to one length, as a "
            'tokenizer does with padding="max_length", or neither loop over a length nor branch '
            "on it. If no length should vary, check that train and validation have one shape."
        )
    return JobError(
        f"Cannot export layer 'model': what it computes for {traced} does not hold for every "
        "batch size. Take sizes from `x.shape[0]`, not from a constant, and neither loop over the "
        "rows nor branch on their number."
    )


def _doubtful_shapes(
    assumed: set[Any], sizes: dict[Any, Formula], sample: Sample
) -> set[BatchShape]:
    """Any number of rows may come, and only the lengths that the data has."""
    traced, doubtful = sample.shape, set[BatchShape]()
    by_rows = [traced._replace(rows=rows) for rows in _PROBED_ROWS]
    by_length = sorted({traced._replace(lengths=each.lengths) for each in sample.shapes})
    for guard in (each for each in assumed if each.free_symbols <= sizes.keys()):
        meanings = {symbol: sizes[symbol] for symbol in guard.free_symbols}

        @cache
        def holds(*values: float, guard: Any = guard, symbols: Any = tuple(meanings)) -> bool:
            return bool(guard.subs(dict(zip(symbols, values, strict=True))))

        for shapes in (by_rows, by_length, by_length[::-1], sorted(sample.shapes)):
            failing = (s for s in shapes if not holds(*(evaluate(m, s) for m in meanings.values())))
            doubtful.update(islice(failing, 1))
    # The tracer also assumes, without saying so, that no size is 0 or 1.
    for number in range(len(traced.lengths)):
        doubtful.update(islice((each for each in by_length if each.lengths[number] < 2), 1))
    return doubtful


def _symbol(size: Any) -> Any:
    """None if the tracer has fixed the size, or tied it to another."""
    free = isinstance(size, torch.SymInt) and internals.expression_of(size).is_Symbol
    return internals.expression_of(size) if free else None


def _is_open_ended(traced: ExportedProgram, size: Any) -> bool:
    if (symbol := _symbol(size)) is None:
        return False
    bounds = traced.range_constraints[symbol]
    return bool(bounds.lower <= 2 and bounds.upper >= _LARGE_BATCH_ROWS)


def layer_at(objective: Objective, frame: FrameType | None) -> str:
    """The innermost of the user's modules that is running at `frame`."""
    return _layer(objective, reversed(list(traceback.walk_stack(frame))))


def _failing_layer(objective: Objective, error: BaseException) -> str:
    return _layer(objective, traceback.walk_tb(error.__traceback__))


def _layer(objective: Objective, frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost of the user's modules in a call stack, which is given outermost first."""
    names = {id(module): name or "model" for name, module in objective.model.named_modules()}
    layer = "model"
    for frame, _ in frames:
        if frame.f_code is Objective.score.__code__:
            layer = LOSS_LAYER
        layer = names.get(id(frame.f_locals.get("self")), layer)
    return layer


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:400].rstrip(".")
    return f"{type(error).__name__}: {first_line}."
