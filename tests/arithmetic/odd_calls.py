"""Calls that a graph may hold and no model would: the cases, with their arguments changed."""

import math
import random
from functools import cache

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.portable.dtypes import DTYPES
from tdml.arithmetic.portable.examples import answer_of, noise
from tdml.core import FormatError
from tdml.graph.operators import LOCAL_PARAMETERS, operator
from tests.arithmetic.cases import Case, all_cases
from tests.arithmetic.checks import awkward, frozen, portable, results

RAISES = "raises"
_DTYPES = sorted(DTYPES, key=str)
_SMALL = (0, 1, 1, 2, 2, 3, 5, -1, -1, -2, -3, 17, True, False)
_HUGE = (255, 256, -129, 2**60 + 2**36 + 1, 2**63 - 1, -(2**63))
"""As a size, each is small, or else too large for any machine to try."""
_FLOATS = (0.0, -0.0, 0.5, -0.5, 0.1, 1.0, 2.5, -3.0, 1e-30, 1e-42, 1e-60, 3e38, 1e39, -1e300)
_NOT_FINITE = (math.inf, -math.inf, math.nan)
_MOST_VALUES = 50_000


@cache
def _families():
    found = {}
    for case in all_cases().values():
        if sum(x.numel() for x in _tensors((case.args, case.kwargs))) < _MOST_VALUES:
            found.setdefault(case.name, []).append(case)
    return [found[name] for name in sorted(found)]


def odd_call(seed):
    """A case with a few changes, each of which the check of a graph allows."""
    dice = random.Random(seed)
    case = dice.choice(dice.choice(_families()))
    name = _in_place(case.name) if dice.random() < 0.15 else case.name
    parameters = operator(name).parameters
    given = dict(zip((each.name for each in parameters), case.args, strict=False)) | case.kwargs
    free = [each for each in parameters if each.name not in LOCAL_PARAMETERS]
    for _ in range(dice.choice((1, 2, 2, 3, 4))):
        if dice.random() < 0.45:
            given = tree_map_only(torch.Tensor, _change_of_tensors(dice, given), given)
        else:
            chosen = dice.choice(free)
            given[chosen.name] = tree_map(
                chosen.number, _changed(dice, given.get(chosen.name), chosen.type)
            )
    args = []
    for each in parameters:
        if each.keyword_only or each.name not in given:
            break
        args.append(given.pop(each.name))
    return Case(name, *args, bits_only=case.bits_only, arithmetic=case.arithmetic, **given)


def passes_dry_run(case):
    """Whether PyTorch takes it on tensors with no values, and gives something small."""
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (case.args, case.kwargs))
    op = operator(case.name)
    if any(each.name == "device" for each in op.parameters[len(args) :]):
        kwargs["device"] = torch.device("meta")
    try:
        shapes = [x.shape for x in _tensors(op.call(*args, **kwargs))]
    except NotImplementedError:  # its shape depends on the data
        return True
    except Exception:
        return False
    return sum(math.prod(filter(None, shape)) for shape in shapes) < _MOST_VALUES


def outcome(case, change=lambda x: x):
    """A digest of its results and gradients, or `RAISES`. `change` is applied to each tensor."""
    call = portable(case.name, case.arithmetic)

    def run(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, change, (args, kwargs))
        return call(*args, **kwargs)

    with arithmetic_named(case.arithmetic).seeded(0, torch.device("cpu")):
        try:
            found = results(run, case.args, case.kwargs)
        except AssertionError:
            raise
        except Exception:
            return RAISES
    return answer_of(lambda: [each.cpu().to_dense() for each in found], [()])


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _in_place(name):
    try:
        operator(changing := name.replace(".", "_."))
    except FormatError:
        return name
    return changing


def _changed(dice, value, kind):
    kind = kind.removeprefix("Optional[")
    if kind.startswith("List["):
        items = list(value) if isinstance(value, list | tuple) else [value]
        if not items or dice.random() < 0.2:
            return dice.choice((items[1:], items + items[:1], items[0] if items else []))
        place = dice.randrange(len(items))
        items[place] = _changed(dice, items[place], kind.removeprefix("List["))
        return items
    whole = dice.choice(_SMALL if dice.random() < 0.7 else _HUGE)
    number = dice.choice((whole, dice.choice(_FLOATS + _NOT_FINITE)))
    if isinstance(value, torch.Tensor):
        return number if dice.random() < 0.08 else _change_of_tensors(dice, value)(value)
    if kind.startswith("Tensor") and value is None:
        return None
    choices = {"int": whole, "SymInt": whole, "bool": dice.random() < 0.5}
    choices |= dict.fromkeys(("Tensor", "number", "float"), number)
    return (choices | {"ScalarType": dice.choice(_DTYPES)}).get(kind.rstrip("]"), value)


def _change_of_tensors(dice, tree):
    """One change, such that tensors that fitted each other often still do."""
    seed, dtype = dice.randrange(1000), dice.choice(_DTYPES)
    old = dice.choice([size for x in _tensors(tree) for size in x.shape] or [1])
    new = dice.choice((0, 1, 1, 2, 3, 16, 17, 33))

    def resized(x):
        shape = [new if size == old else size for size in x.shape]
        if not x.numel() or math.prod(shape) > _MOST_VALUES:
            return x
        return x.flatten()[torch.arange(math.prod(shape)) % x.numel()].view(shape)

    def converted(x):
        values = x.nan_to_num(0, 0, 0).clamp(-9, 9) * 2.5 if x.is_floating_point() else x
        return (x if dtype.is_floating_point else values.long()).to(dtype)

    def of_floats(make):
        return lambda x: make(x).to(x.dtype) if x.is_floating_point() else x

    change = dice.choice(
        (
            *(resized, resized, resized, converted),
            lambda x: converted(x) if x.is_floating_point() else x,
            lambda x: x if x.is_floating_point() else converted(x),
            of_floats(lambda x: awkward(*x.shape, seed=seed + dice.randrange(9))),
            of_floats(lambda x: noise(*x.shape, seed=seed + dice.randrange(9), scale=1.4).round()),
            lambda x: x[0] if x.ndim and len(x) else x,
            lambda x: x.flatten()[0] if x.numel() else x,
            lambda x: x[None],
        )
    )
    return lambda x: frozen(change(x).clone()) if getattr(x, "frozen", False) else change(x)
