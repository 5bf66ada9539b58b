"""Memory layouts. Kernels round differently on different layouts, so a graph fixes its own.

Every value that crosses one of the graph's cuts is *pinned*: it and its gradient are put in a known
layout, whether or not a stage ends there. A tensor that travelled therefore looks exactly like one
that did not, and the result cannot depend on which cuts were taken.

Portable kernels give the same bits in every layout, so there a tensor stays as its kernel left it.
"""

from functools import lru_cache

import torch
from torch import Tensor

from tdml.arithmetic import Arithmetic
from tdml.graph.flow import Flow, name_of
from tdml.graph.ir import Result, State, Value
from tdml.graph.operators import aliases, operator, values_in, writes

_ALIGNMENT_BYTES = 64
_CONVOLUTIONS = frozenset({"conv2d", "conv_transpose2d"})
# Each is a view in one layout and a copy in another.
_RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "contiguous"})
_NO_LONGER_IMAGES = _RESHAPES - {"contiguous"} | {"permute", "transpose", "unflatten", "movedim"}


class Layout:
    """Where a stage's tensors lie in memory, in native arithmetic. Names are by `name_of`."""

    def __init__(self, flow: Flow, device: torch.device) -> None:
        self._channels_last = {name_of(value) for value in channels_last_values(flow, device)}
        # A hook on a view is lost if the view is changed in place, so such values are copied.
        self.pins = {
            name_of(value): flow.writer(value) is not None
            for cut in flow.graph.cuts
            for value in flow.crossing(cut)
        }
        """The values that cross a cut, each with whether it is changed in place later."""

    def state(self, name: str, tensor: Tensor) -> Tensor:
        return arrange(tensor, name in self._channels_last, copy=True)

    def column(self, tensor: Tensor) -> Tensor:
        return arrange(tensor, False)

    def received(self, name: str, tensor: Tensor) -> Tensor:
        return arrange(tensor, name in self._channels_last, self.pins[name])

    def pinned(self, name: str, tensor: Tensor) -> Tensor:
        return pin(tensor, name in self._channels_last, self.pins[name])


class _PortableLayout(Layout):
    def __init__(self, flow: Flow) -> None:
        self._channels_last = set()
        self.pins = {
            name_of(value): flow.is_overwritten(
                value, value.node if isinstance(value, Result) else -1
            )
            for cut in flow.graph.cuts
            for value in flow.crossing(cut)
        }

    def column(self, tensor: Tensor) -> Tensor:
        return tensor

    def received(self, name: str, tensor: Tensor) -> Tensor:
        return arrange(tensor, False, copy=True) if self.pins[name] else tensor

    def pinned(self, name: str, tensor: Tensor) -> Tensor:
        """It gathers its own gradients even if it is its node's argument, as after travelling."""
        return arrange(tensor, False, copy=True) if self.pins[name] else tensor.view_as(tensor)


def layout_for(flow: Flow, device: torch.device, arithmetic: Arithmetic) -> Layout:
    return _PortableLayout(flow) if arithmetic.portable else Layout(flow, device)


def channels_last_values(flow: Flow, device: torch.device) -> frozenset[Value]:
    """The convolution kernels and feature maps to keep channels-last, which CPUs run faster."""
    if device.type != "cpu":
        return frozenset()
    chosen: set[Value] = set()
    for index, node in enumerate(flow.graph.nodes):
        family = operator(node.op).family
        if family == "view_as_complex" or (family in _RESHAPES and _shares_writes(flow, index)):
            return frozenset()
        if family in _CONVOLUTIONS:
            chosen.update(v for v in values_in(node.args["weight"]) if isinstance(v, State))
            chosen.add(Result(index))
        elif family not in _NO_LONGER_IMAGES and not chosen.isdisjoint(flow.reads[index]):
            chosen.add(Result(index))
    return frozenset(chosen)


def _shares_writes(flow: Flow, index: int) -> bool:
    """Whether it could matter that node `index` copies its argument in place of viewing it."""
    if flow.writer(Result(index)) is None:
        return False
    sources = aliases(flow.graph.nodes[index])
    while sources:
        source = sources.pop()
        if not isinstance(source, Result) or flow.last_use(source) > index:
            return True
        node = flow.graph.nodes[source.node]
        if aliases(node) and not writes(node):
            return True
    return False


@lru_cache(maxsize=1024)
def _strides(shape: torch.Size, layout: torch.memory_format) -> tuple[int, ...]:
    return torch.empty(shape, device="meta", memory_format=layout).stride()


def arrange(tensor: Tensor, channels_last: bool, copy: bool = False) -> Tensor:
    """The tensor with exactly the strides and alignment of a fresh one in the given layout."""
    layout = torch.channels_last if channels_last and tensor.ndim == 4 else torch.contiguous_format
    if (
        copy
        or tensor.stride() != _strides(tensor.shape, layout)
        or tensor.data_ptr() % _ALIGNMENT_BYTES
    ):
        return tensor.clone(memory_format=layout)
    return tensor


def pin(tensor: Tensor, channels_last: bool, copy: bool) -> Tensor:
    """Arrange the tensor now, and its gradient when that arrives."""
    tensor = arrange(tensor, channels_last, copy)
    if tensor.grad_fn is not None:
        tensor.register_hook(lambda grad: None if grad is None else arrange(grad, channels_last))
    return tensor
