"""A device that is not the CPU, for machines that have no card.

Its tensors say that they are on "meta", and hold real values. As on a card, they cannot be mixed
with the CPU's or handed to NumPy, and integers have no matrix product. The values are computed by
the CPU's kernels, so this says nothing of what a card's would give.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, _CPU = torch.device("meta"), torch.device("cpu")
_TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FLOATS_ONLY = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution"}


class WrongDeviceError(AssertionError):
    pass


class OnCard(torch.Tensor):
    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        made = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        made.held = held
        return made

    def __repr__(self):
        return f"OnCard({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """PyTorch would drop the values of a list that is put on "meta"."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            function, kwargs = (
                torch.tensor,
                {"dtype": args[0].dtype, "device": args[0].device} | kwargs,
            )
            args = args[1:]
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") in (DEVICE, "meta"):
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        return function(*args, **kwargs)


@contextmanager
def mock_card():
    with _Literals(), _Kernels():
        yield DEVICE


def _run(function, args, kwargs):
    name, target = function.overloadpacket.__name__, kwargs.get("device")
    operands = [args[0], args[2:3]] if name in _TAKE_CPU_INDICES else [args, kwargs]
    tensors = [each for each in tree_leaves(operands) if isinstance(each, torch.Tensor)]
    on_card = any(isinstance(each, OnCard) for each in tree_leaves([args, kwargs]))
    if on_card and name != "copy_":
        written = tensors[:1] if function._schema.is_mutable or name in _TAKE_CPU_INDICES else []
        if any(not isinstance(t, OnCard) for t in (*written, *(t for t in tensors if t.ndim))):
            raise WrongDeviceError(f"{function} is given tensors of both devices.")
        if name in _FLOATS_ONLY and not tensors[0].is_floating_point():
            raise WrongDeviceError(f"A card has no {function} for {tensors[0].dtype}.")
    if not on_card and target != DEVICE:
        return function(*args, **kwargs)
    held, named = tree_map_only(OnCard, lambda each: each.held, (args, kwargs))
    result = function(*held, **named | ({"device": _CPU} if target else {}))
    if target == _CPU or (name == "copy_" and not isinstance(args[0], OnCard)):
        return result
    return return_and_correct_aliasing(
        function, args, kwargs, tree_map_only(torch.Tensor, OnCard, result)
    )
