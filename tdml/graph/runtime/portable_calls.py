"""A node's call in portable arithmetic, where no result may depend on a tensor's strides.

Strides differ between devices and backends. They decide whether `reshape` is a view or a copy,
which only a write in place can reveal. So a write that nothing else can see makes a new tensor
instead, and memory that is really written starts out as a contiguous copy.
"""

from bisect import bisect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdml.arithmetic import Arithmetic
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.in_place import fitting, overlaps_itself
from tdml.graph.flow import Flow
from tdml.graph.ir import Result
from tdml.graph.operators import aliases, operator, out_of_place, writes
from tdml.graph.runtime.sparse_gradients import with_own_sums

Function = Callable[..., Any]

_MAY_RETURN_SELF = frozenset({"contiguous", "to"})


def portable_call(flow: Flow, index: int, arithmetic: Arithmetic) -> Function:
    node, result = flow.graph.nodes[index], Result(index)
    op, targets = operator(node.op), writes(node)
    if targets and not flow.visible_writes(targets[0]) and (pure := out_of_place(node)):
        return partial(fitting, arithmetic.operator(pure, operator(pure).call))
    call = arithmetic.operator(node.op, op.call)
    if node.args.get("sparse"):
        call = partial(with_own_sums, call)
    if op.family in _MAY_RETURN_SELF:
        call = partial(_never_self, call)
    if node.no_grad and aliases(node) and not targets:
        call = partial(_with_detached_views, call)
    written = flow.visible_writes(result)
    following = written[bisect(written, index) :][:1]
    if following or any(flow.is_overwritten(value, index) for value in flow.reads[index]):
        call = partial(_in_known_memory, call, bool(aliases(node)), bool(following))
    if following and following[0] <= flow.last_use(result):
        call = partial(_without_overlap, call)
    return call


def _never_self(call: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Autograd sums a tensor's gradients in another grouping than those of it and its copy."""
    result: Tensor = call(x, *args, **kwargs)
    return x.view_as(x) if result is x else result


def _with_detached_views(call: Function, *args: Any, **kwargs: Any) -> Any:
    """A view that is made under no_grad says that it requires a gradient, and a copy does not."""
    given = {id(each) for each in _tensors([*args, *kwargs.values()])}
    return _map(lambda each: each if id(each) in given else each.detach(), call(*args, **kwargs))


def _in_known_memory(
    call: Function, is_view: bool, written: bool, *args: Any, **kwargs: Any
) -> Any:
    """A result is a declared view of an argument, or else shares no memory that will change."""
    given = _storages([*args, *kwargs.values()])

    def settled(result: Tensor) -> Tensor:
        stays = is_view if result.untyped_storage() in given else not written
        return result if stays else result.clone(memory_format=torch.contiguous_format)

    return _map(settled, call(*args, **kwargs))


def _without_overlap(call: Function, *args: Any, **kwargs: Any) -> Any:
    """Threads would race to write it, and autograd would sum its gradient in its own order."""
    result = call(*args, **kwargs)
    if any(each.numel() and overlaps_itself(each) for each in _tensors(result)):
        raise NotPortableError(
            "It gives a view that repeats values, and their memory is then changed in place. "
            "Call .clone() on the view."
        )
    return result


def _map(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return [_map(function, each) for each in tree]
    return function(tree) if isinstance(tree, Tensor) else tree


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, list | tuple):
        yield from (tensor for each in tree for tensor in _tensors(each))
    elif isinstance(tree, Tensor):
        yield tree


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in _tensors(tree)}
