"""Sets a user's model up for tracing, and afterwards puts back all that was changed."""

import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn

from tdml.graph.export.objective import Objective


@contextmanager
def prepared_for_export(objective: Objective, train: bool) -> Iterator[None]:
    """Inside, the model is in the given mode and has copies for buffers."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        _silence(stack)
        copies = {id(buffer): buffer.clone() for buffer in objective.buffers()}
        for module in objective.modules():
            stack.callback(_restore, module, dict(vars(module)))
            module._buffers = {name: copies.get(id(b)) for name, b in module._buffers.items()}
            # A Hugging Face model would build a key-value cache that nothing reads.
            if getattr(getattr(module, "config", None), "use_cache", False):
                _override(stack, module.config, "use_cache", False)
        objective.train(train)
        # These look at a tensor's values only to pick a faster kernel, or to check them.
        _override(stack, torch.backends.mha, "_is_fastpath_enabled", False)
        _override(stack, nn.modules.transformer, "_detect_is_causal_mask", _causal_if_told)
        _override(stack, torch.distributions.Distribution, "_validate_args", False)
        _keep_len_symbolic(stack, objective)
        yield


@contextmanager
def recurrent_shapes_only() -> Iterator[None]:
    """The tracer records a recurrent layer as one node, but walks every time step for its shape."""
    aten, key = torch.ops.aten, torch._C.DispatchKey
    with ExitStack() as stack:
        for op in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input):
            kernels = dict.fromkeys(
                (key.CompositeImplicitAutograd, key.Autograd), _recurrent_shapes
            )
            stack.callback(op._dispatch_cache.clear)
            _override(stack, op, "py_kernels", op.py_kernels | kernels)
            op._dispatch_cache.clear()
        yield


def _recurrent_shapes(
    sequence: Tensor, hidden: Tensor | list[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    *_, bidirectional, _batch_first = settings
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return sequence.new_empty(*sequence.shape[:-1], width), *map(torch.empty_like, states)


@contextmanager
def watching_custom_gradients(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` whenever Python code is attached to the backward pass. A trace drops it."""

    def noticing(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            notice()
            return original(*args, **kwargs)

        return call

    function = torch.autograd.Function
    apply = vars(function)["apply"]
    with ExitStack() as stack:
        stack.callback(setattr, function, "apply", apply)
        setattr(function, "apply", classmethod(noticing(apply.__func__)))  # noqa: B010
        _override(stack, Tensor, "register_hook", noticing(Tensor.register_hook))
        yield


def _silence(stack: ExitStack) -> None:
    """The tracer warns about its own internals, and prints the partial graph when it fails."""
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    stack.enter_context(redirect_stderr(io.StringIO()))
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.CRITICAL)


def _keep_len_symbolic(stack: ExitStack, objective: Objective) -> None:
    """The built-in `len` returns a plain int, which would fix the batch size in the graph."""
    functions = [objective.loss, *{type(module).forward for module in objective.modules()}]
    for function in functions:
        scope = getattr(function and inspect.unwrap(function), "__globals__", None)
        if scope and "len" not in scope and scope.get("__name__", "").split(".")[0] != "torch":
            scope["len"] = _length
            stack.callback(scope.pop, "len")


def _length(sized: Any) -> int:
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else len(sized)


def _causal_if_told(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return is_causal is True


def _override(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _restore(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)
