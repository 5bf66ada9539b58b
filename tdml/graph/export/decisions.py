"""Answers a model's `if`s on values that the tracer does not know, and marks each in the trace."""

import dis
import inspect
import linecache
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from tdml.core import JobError
from tdml.core import torch_internals as internals

MARK_PREFIX = "TDML decision "
_MOST_AT_ONE_SITE = 4096
_MODEL_CODE = ("torch.nn.", "torch.distributions.")
_FILLERS = frozenset({"TO_BOOL", "EXTENDED_ARG"})

Site = tuple[CodeType, int]
"""A place in the source. A loop over layers passes it many times."""


class Answers(NamedTuple):
    """What a site is told the first time, the second time, and then in turn."""

    even: bool = False
    odd: bool = False
    most: int = _MOST_AT_ONE_SITE


class Decision(NamedTuple):
    site: Site
    outcome: bool
    layer: str


class RaisedByModelError(JobError):
    """The model's own code raises an error on the path that was traced."""


def is_raised_by_model(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return _is_models(frame) and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RAISE_VARARGS"]


def control_flow_refusal(layer: str) -> JobError:
    return JobError(
        f"Cannot export layer {layer!r}: its control flow depends on the values in a tensor, in a "
        "way that a graph cannot hold. An `if` may skip some operations or choose between two "
        "results of one shape. It may not end a loop, fill a list or set a Python number. Use "
        "torch.where(condition, a, b) for those."
    )


@contextmanager
def deciding(
    answers: Mapping[Site, Answers], layer_at: Callable[[FrameType], str]
) -> Iterator[list[Decision]]:
    """Gives the decisions made inside. An `if` that only raises an error is taken not to."""
    made: list[Decision] = []
    visits, decided = Counter[Site](), dict[tuple[int, int], tuple[Tensor, bool]]()

    def decide(value: Any, frame: FrameType) -> bool:
        if (passing := _passing_outcome(frame)) is not None:
            return passing
        is_tensor = isinstance(value, Tensor)
        if (key := (id(value), internals.write_count(value) if is_tensor else 0)) in decided:
            return decided[key][1]
        site = frame.f_code, frame.f_lasti
        even, odd, most = answers.get(site, Answers())
        outcome = odd if visits[site] % 2 else even
        visits[site] += 1
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if visits[site] > most or line.lstrip().startswith("while "):
            raise control_flow_refusal(layer_at(frame))
        tensor = value.reshape(()) if is_tensor else torch.scalar_tensor(value, dtype=torch.bool)
        internals.mark(tensor != 0, f"{MARK_PREFIX}{len(made)}")
        made.append(Decision(site, outcome, layer_at(frame)))
        decided[key] = value, outcome
        return outcome

    def asking(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def truth(value: Any) -> bool:
            frame = _asker(inspect.currentframe())
            return (
                decide(value, frame) if frame and internals.is_unknown(value) else original(value)
            )

        return truth

    with ExitStack() as stack:
        for kind in (Tensor, torch.SymBool):
            stack.enter_context(patch.object(kind, "__bool__", asking(kind.__bool__)))
        yield made


def _asker(own: FrameType | None) -> FrameType | None:
    """The frame that wants a truth value, unless that is the tracer's own."""
    frame = own and own.f_back
    if frame and frame.f_code is torch.SymInt.__bool__.__code__:
        frame = frame.f_back
    return frame if frame and _is_models(frame) else None


def _is_models(frame: FrameType) -> bool:
    module: str = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] != "torch" or module.startswith(_MODEL_CODE)


def _passing_outcome(frame: FrameType) -> bool | None:
    """If the frame is at a check, such as an `assert`, the answer that raises no error."""
    code = list(dis.get_instructions(frame.f_code))
    rest = (each for each in code if each.offset >= frame.f_lasti and each.opname not in _FILLERS)
    jump = next(rest)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None

    def raises(start: int) -> bool:
        names = (each.opname for each in code if each.offset >= start)
        ends = ("JUMP", "RETURN", "RAISE", "FOR_ITER")
        return next((n for n in names if any(end in n for end in ends)), "") == "RAISE_VARARGS"

    jumps_on = jump.opname.endswith("_TRUE")
    here, there = raises(jump.offset + 1), raises(jump.argval)
    return None if here == there else jumps_on == here
