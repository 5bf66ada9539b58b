"""Sets a user's model up for tracing, and afterwards puts back all that was changed."""

import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from tdml.core.torch_internals import copy_buffers, replace_kernel, set_buffers, skip_value_checks
from tdml.graph.export.objective import Objective, Step
from tdml.graph.runtime.stand_ins import FIXED_SHAPES


@contextmanager
def prepared_for_export(objective: Objective, train: bool) -> Iterator[None]:
    """Inside, the model is in the given mode and has copies for buffers."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        _silence(stack)
        stack.enter_context(torch.autocast("cpu", enabled=False))  # the caller's is not the model's
        copies = {id(buffer): buffer.clone() for buffer in objective.buffers()}
        for module in objective.modules():
            stack.enter_context(patch.dict(vars(module)))
            set_buffers(module, copy_buffers(module, lambda buffer: copies[id(buffer)]))
            # A Hugging Face model would build a key-value cache that nothing reads.
            if getattr(getattr(module, "config", None), "use_cache", False):
                config: Any = module.config  # `patch.object` would fail on a property or a dict
                stack.callback(setattr, config, "use_cache", config.use_cache)
                config.use_cache = False
        left_in_eval = objective.left_in_eval()
        objective.train(train)
        for module in left_in_eval:
            module.training = False
        skip_value_checks(stack)
        _keep_len_symbolic(stack, objective)
        yield


@contextmanager
def prepared_for_tracer(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` whenever Python code is attached to the backward pass. A trace drops it."""
    aten = torch.ops.aten
    register: Callable[..., Any] = Tensor.register_hook

    def register_hook(tensor: Tensor, hook: Callable[..., Any]) -> Any:
        notice()
        return register(tensor, hook)

    with ExitStack() as stack, torch.enable_grad():
        stack.enter_context(patch.object(Tensor, "register_hook", register_hook))
        # Each call of a custom Function makes one of these, even through an alias of its `apply`.
        stack.enter_context(patch.object(BackwardCFunction, "__init__", lambda _: notice()))
        stack.enter_context(patch.object(nn.CrossMapLRN2d, "forward", _cross_map_lrn))
        # The tracer records a recurrent layer as one node, but walks every time step for its shape.
        for op in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input):
            replace_kernel(stack, op, _recurrent_shapes)
        for name, stand_in in FIXED_SHAPES.items():
            replace_kernel(stack, attrgetter(name)(aten), stand_in)
        yield


def _recurrent_shapes(
    sequence: Tensor, hidden: Tensor | list[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    *_, bidirectional, _batch_first = settings
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return sequence.new_empty(*sequence.shape[:-1], width), *map(torch.empty_like, states)


def _cross_map_lrn(layer: nn.CrossMapLRN2d, images: Tensor) -> Tensor:
    """PyTorch's own resizes its results, which would fix the batch size."""
    reach, squares = (layer.size - 1) // 2, images.square()
    sums = F.pad(squares, (0, 0, 0, 0, reach, reach)).unfold(1, 2 * reach + 1, 1).sum(-1)
    # Its running sum never drops the first channel, though its gradient does.
    beyond = torch.arange(images.shape[1])[:, None, None] > reach
    sums = sums + squares[:, :1].detach() * beyond
    return images * (layer.k + sums * (layer.alpha / layer.size)) ** -layer.beta


def _silence(stack: ExitStack) -> None:
    """The tracer warns about its own internals, and prints the partial graph when it fails."""
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    stack.enter_context(redirect_stderr(io.StringIO()))
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.CRITICAL)


def _keep_len_symbolic(stack: ExitStack, objective: Objective) -> None:
    """The built-in `len` returns a plain int, which would fix the batch size in the graph."""
    own = objective.loss.code if isinstance(objective.loss, Step) else [objective.loss]
    functions = [*own, *{type(module).forward for module in objective.modules()}]
    for function in functions:
        scope = getattr(function and inspect.unwrap(function), "__globals__", None)
        if scope and "len" not in scope and scope.get("__name__", "").split(".")[0] != "torch":
            scope["len"] = _length
            stack.callback(scope.pop, "len")


def _length(sized: Any) -> int:
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else len(sized)
