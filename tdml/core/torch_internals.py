"""Every use of PyTorch's private names, which any release of it may change."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._ops import OpOverload as OpOverload
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.flop_counter import flop_registry as flop_registry

# What the tracer calls the nodes that hold a region, and those that only assert.
GRAD_REGION, AUTOCAST_REGION = "wrap_with_set_grad_enabled", "wrap_with_autocast"
ASSERTIONS = ("_assert", "sym_constrain_range")
MARK = "_assert_async.msg"
LITERAL = "lifted_tensor"
"""In its name for a tensor that the model makes, as with `torch.tensor(0.5)`."""
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def preload_optimizer_imports() -> None:
    """Import now what the first optimizer would, so that forked workers share it."""
    importlib.import_module("torch._dynamo")


def preload_export_imports() -> None:
    """Import now what the first `torch.export` would."""
    importlib.import_module("torch.export._trace")


def int8_product(left: Tensor, right: Tensor) -> Tensor:
    """Of two int8 matrices, in int32."""
    return torch._int_mm(left, right)


def base_of(tensor: Tensor) -> Tensor | None:
    """What it is a view of, if it is one."""
    return tensor._base


def schema_of(overload: Any) -> Any:
    return overload._schema


def native_call(overload: Any) -> Any:
    """The operator without the Python wrapper around it."""
    return overload._op


def has_kernel(overload: Any) -> bool:
    return torch._C._dispatch_has_kernel(overload.name())


def has_autocast_rule(overload: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "AutocastCPU")


def sample_dirichlet(concentration: Tensor) -> Tensor:
    """With the gradient that `rsample` has, and the bare operator lacks."""
    return torch.distributions.dirichlet._Dirichlet.apply(concentration)  # type: ignore[no-any-return]


def is_unknown(value: Tensor | torch.SymBool) -> bool:
    """Whether it is being traced, and only the data could say what it holds."""
    from torch._subclasses import FakeTensor
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if isinstance(value, Tensor):
        return isinstance(value, FakeTensor) and value.constant is None
    expression = expression_of(value)
    undecided = free_unbacked_symbols(expression)
    return bool(undecided) and value.node.shape_env._maybe_evaluate_static(expression) is None


def mark(condition: Tensor, text: str) -> None:
    """Leave a node in the trace that nothing removes. Its name is `MARK`."""
    torch.ops.aten._assert_async.msg(condition, text)


def write_count(tensor: Tensor) -> int:
    """How often the tensor's memory has been changed in place."""
    return tensor._version


def has_backward_hooks(owner: nn.Module | Tensor) -> bool:
    return bool(owner._backward_hooks or getattr(owner, "_backward_pre_hooks", None))


def has_global_backward_hooks() -> bool:
    return bool(nn.modules.module._global_backward_hooks) or bool(
        nn.modules.module._global_backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def accumulation_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    tables = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    shared = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return [hook for table in (*tables, *shared) for hook in table.values()]


def is_bookkeeping(attribute: str) -> bool:
    """Whether PyTorch itself keeps this attribute of a module."""
    return attribute in _MODULE_ATTRIBUTES or attribute.startswith("_flat_weight")


def parts_of(scheduler: Any) -> list[tuple[Any, int]]:
    """The schedulers that go on to the end of a compound one, each with its first step."""
    parts = list(getattr(scheduler, "_schedulers", ()))
    if milestones := getattr(scheduler, "_milestones", None):
        return [(parts[-1], milestones[-1])]
    return [(part, 0) for part in parts]


def copy_buffers(module: nn.Module, copy: Callable[[Tensor], Tensor]) -> dict[str, Tensor | None]:
    return {name: b if b is None else copy(b) for name, b in module._buffers.items()}


def set_buffers(module: nn.Module, buffers: dict[str, Tensor | None]) -> None:
    """The module gets a new table, so that the old one can be put back."""
    module._buffers = dict(module._buffers.items()) | buffers


def expression_of(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return size.node.expr


def assumptions_of_trace(size: torch.SymInt) -> set[Any]:
    """What the trace that made `size` took to be true of its sizes, as SymPy expressions.

    Symbols that were found equal later on are written as the one that stands for them all.
    """
    shapes = size.node.shape_env
    return {shapes.replace(guard.expr) for guard in shapes.guards}


def skip_value_checks(stack: ExitStack) -> None:
    """These look at a tensor's values only to pick a faster kernel, or to check them."""
    mha, distribution = torch.backends.mha, torch.distributions.Distribution
    stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
    stack.callback(distribution.set_default_validate_args, distribution._validate_args)
    distribution.set_default_validate_args(False)
    stack.enter_context(patch.object(nn.modules.transformer, "_detect_is_causal_mask", _if_told))


def _if_told(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return is_causal is True


def replace_kernel(stack: ExitStack, overload: Any, kernel: Callable[..., Any]) -> None:
    """Until `stack` closes, the tracer gets the operator's results from `kernel`."""
    keys = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
    stack.callback(overload._dispatch_cache.clear)
    stack.enter_context(patch.dict(overload.py_kernels, dict.fromkeys(keys, kernel)))
    overload._dispatch_cache.clear()
