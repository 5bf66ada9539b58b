"""Runs a user's model, eagerly or under `torch.export`, and says which layer fails if one does."""

import inspect
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from tdml.core import JobError
from tdml.graph import torch_internals as internals
from tdml.graph.export.objective import LOSS_LAYER, Objective
from tdml.graph.export.patches import prepared_for_export, prepared_for_tracer

CHECK_SEED = 0

_LARGE_BATCH_ROWS = 4096
_PROBED_ROWS = range(2, 66)
_CAUSES = {
    "data-dependent": (
        "its control flow or its shapes depend on the values in a tensor. Use torch.where or a "
        "mask in place of `if`, `.item()` and boolean indexing."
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
    row_symbols: set[Any]
    """The SymPy symbols that stand for the batch size. Each column may have its own."""
    doubtful_rows: set[int]
    """For each thing that the tracer assumed of the batch size, a size for which it is untrue."""
    custom_gradient_layers: list[str]
    """The layers that attach Python code to the backward pass."""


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
        raise JobError(
            f"Layer {_failing_layer(objective, error)!r} fails on a sample of the data: "
            f"{_summary(error)} Check the data's shapes, types and labels against the model."
        ) from error
    return outputs


def trace(objective: Objective, columns: list[Tensor], train: bool) -> Trace:
    shapes = (tuple({0: Dim.AUTO} for _ in columns),)
    owners = (*objective.model.named_modules(), *objective.model.named_parameters())
    custom = [name or "model" for name, owner in owners if internals.has_backward_hooks(owner)]
    custom += ["model"] * internals.has_global_backward_hooks()

    def notice() -> None:
        custom.append(layer_at(objective, inspect.currentframe()))

    try:
        with prepared_for_export(objective, train), prepared_for_tracer(notice):
            copies = tuple(c.clone(memory_format=torch.contiguous_format) for c in columns)
            traced = torch.export.export(objective, copies, dynamic_shapes=shapes, strict=False)
    except JobError:
        raise
    except Exception as error:
        cause = next((v for k, v in _CAUSES.items() if k in str(error)), _summary(error))
        layer = _failing_layer(objective, error)
        raise JobError(f"Cannot export layer {layer!r}: {cause}") from error
    names, inputs = traced.graph_signature.user_inputs, traced.graph.find_nodes(op="placeholder")
    sizes = [node.meta["val"].shape[0] for node in inputs if node.name in names]
    if not all(_is_open_ended(traced, size) for size in sizes):
        raise batch_size_refusal(len(columns[0]))
    return Trace(traced, set(map(internals.expression_of, sizes)), _doubtful_rows(sizes[0]), custom)


def batch_size_refusal(rows: int) -> JobError:
    return JobError(
        f"Cannot export layer 'model': what it computes for {rows} rows does not hold for every "
        "batch size. Take sizes from `x.shape[0]`, not from a constant, and neither loop over the "
        "rows nor branch on their number."
    )


def _doubtful_rows(size: torch.SymInt) -> set[int]:
    failing = (
        next((n for n in _PROBED_ROWS if not guard.subs(dict.fromkeys(guard.free_symbols, n))), 0)
        for guard in internals.assumptions_of_trace(size)
    )
    return set(failing) - {0}


def _is_open_ended(traced: ExportedProgram, size: Any) -> bool:
    if not isinstance(size, torch.SymInt) or not internals.expression_of(size).is_Symbol:
        return False
    bounds = traced.range_constraints[internals.expression_of(size)]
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
