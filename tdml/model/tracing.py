"""Runs a user's model, eagerly or under `torch.export`, and leaves no mark on it."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from tdml.errors import JobError
from tdml.model.objective import LOSS_LAYER, Objective

CHECK_SEED = 0
_LARGE_BATCH_ROWS = 4096


def run_eagerly(objective: Objective, columns: Sequence[Tensor], train: bool) -> dict[str, Tensor]:
    with _borrowed(objective, train), torch.no_grad():
        torch.default_generator.manual_seed(CHECK_SEED)
        try:
            results: dict[str, Tensor] = objective(*(column.clone() for column in columns))
        except JobError:
            raise
        except Exception as error:
            raise JobError(
                f"Layer {_failing_layer(objective, error)!r} fails on a sample of the data: "
                f"{_summary(error)} Check the data's shapes, types and labels against the model."
            ) from error
    return results


def trace(objective: Objective, columns: Sequence[Tensor], train: bool) -> ExportedProgram:
    shapes = (tuple({0: Dim.AUTO} for _ in columns),)
    try:
        with _borrowed(objective, train), torch.enable_grad():
            copies = tuple(c.clone(memory_format=torch.contiguous_format) for c in columns)
            traced = torch.export.export(objective, copies, dynamic_shapes=shapes, strict=False)
    except JobError:
        raise
    except Exception as error:
        # A model that cannot run at all has a plainer story to tell.
        run_eagerly(objective, columns, train)
        cause = _summary(error)
        if "DataDependent" in type(error).__name__:
            cause = (
                "its control flow or its shapes depend on the values in a tensor. Use "
                "torch.where or a mask in place of `if`, `.item()` and boolean indexing."
            )
        layer = _failing_layer(objective, error)
        raise JobError(f"Cannot export layer {layer!r}: {cause}") from error
    _check_any_batch_size(traced, len(columns[0]))
    return traced


def _check_any_batch_size(traced: ExportedProgram, rows: int) -> None:
    names = traced.graph_signature.user_inputs
    inputs = [node for node in traced.graph.find_nodes(op="placeholder") if node.name in names]
    for size in (node.meta["val"].shape[0] for node in inputs):
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            bounds = size.node.shape_env.var_to_range[size.node.expr]
            if bounds.lower <= 2 and bounds.upper >= _LARGE_BATCH_ROWS:
                continue
        raise JobError(
            f"Cannot export layer 'model': what it computes for {rows} rows does not hold for "
            "every batch size. Take sizes from `x.shape[0]`, not from `len(x)` or a constant, and "
            "neither loop over the rows nor branch on their number."
        )


@contextmanager
def _borrowed(objective: Objective, train: bool) -> Iterator[None]:
    """Set the model up for tracing, and afterwards put back all that it or the tracer changed."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        copies = {id(buffer): buffer.clone() for buffer in objective.buffers()}
        for module in objective.modules():
            stack.callback(_restore, module, dict(vars(module)))
            module._buffers = {
                name: copies.get(id(buffer)) for name, buffer in module._buffers.items()
            }
            # A Hugging Face model would build a key-value cache that nothing reads.
            if getattr(getattr(module, "config", None), "use_cache", False):
                _override(stack, module.config, "use_cache", False)
        objective.train(train)
        # PyTorch's transformer layers look at the values in a mask only to pick a faster kernel.
        _override(stack, torch.backends.mha, "_is_fastpath_enabled", False)
        _override(stack, nn.modules.transformer, "_detect_is_causal_mask", _causal_if_told)
        # The tracer prints the partial graph when it fails.
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield


def _causal_if_told(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return is_causal is True


def _override(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _restore(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


def _failing_layer(objective: Objective, error: BaseException) -> str:
    """The innermost of the user's modules that was running when `error` was raised."""
    names = {id(module): name or "model" for name, module in objective.model.named_modules()}
    layer = "model"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is Objective._score.__code__:
            layer = LOSS_LAYER
        layer = names.get(id(frame.f_locals.get("self")), layer)
    return layer


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:400].rstrip(".")
    return f"{type(error).__name__}: {first_line}."
