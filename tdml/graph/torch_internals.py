"""Every use of PyTorch's private names, which any release of it may change."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.flop_counter import flop_registry as flop_registry

# What the tracer calls the nodes that hold a region, and those that only assert.
GRAD_REGION, AUTOCAST_REGION = "wrap_with_set_grad_enabled", "wrap_with_autocast"
ASSERTIONS = ("_assert", "sym_constrain_range")


def preload_optimizer_imports() -> None:
    """Import now what the first optimizer would, so that forked workers share it."""
    importlib.import_module("torch._dynamo")


def preload_export_imports() -> None:
    """Import now what the first `torch.export` would."""
    importlib.import_module("torch.export._trace")


def schema_of(overload: Any) -> Any:
    return overload._schema


def native_call(overload: Any) -> Any:
    """The operator without the Python wrapper around it."""
    return overload._op


def has_kernel(overload: Any) -> bool:
    return torch._C._dispatch_has_kernel(overload.name())


def has_autocast_rule(overload: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "AutocastCPU")


def write_count(tensor: Tensor) -> int:
    """How often the tensor's memory has been changed in place."""
    return tensor._version


def has_backward_hooks(owner: nn.Module | Tensor) -> bool:
    return bool(owner._backward_hooks)


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return dict(module._buffers.items())


def replace_buffers(module: nn.Module, buffers: dict[str, Tensor | None]) -> None:
    module._buffers = buffers


def expression_of(size: torch.SymInt | torch.SymFloat) -> Any:
    return size.node.expr


def bounds_of(size: torch.SymInt) -> Any:
    return size.node.shape_env.var_to_range[size.node.expr]


def assumptions_of_trace(size: torch.SymInt) -> set[Any]:
    """What the trace that made `size` took to be true of its sizes, as SymPy expressions."""
    return {guard.expr for guard in size.node.shape_env.guards}


@contextmanager
def without_value_checks() -> Iterator[None]:
    """These look at a tensor's values only to check them, or to pick a faster kernel."""

    def causal_if_told(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
        return is_causal is True

    distribution = torch.distributions.Distribution
    validated = distribution._validate_args  # It has a setter, and no getter.
    distribution.set_default_validate_args(False)
    try:
        with patch.object(nn.modules.transformer, "_detect_is_causal_mask", causal_if_told):
            yield
    finally:
        distribution.set_default_validate_args(validated)


@contextmanager
def traced_with(overload: Any, kernel: Callable[..., Any]) -> Iterator[None]:
    """Inside, the tracer gets the operator's results from `kernel`."""
    keys = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
    overload._dispatch_cache.clear()
    try:
        with patch.dict(overload.py_kernels, dict.fromkeys(keys, kernel)):
            yield
    finally:
        overload._dispatch_cache.clear()
