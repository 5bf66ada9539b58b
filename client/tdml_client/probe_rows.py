"""Choosing the integers in a probe's made-up rows.

Zeros are valid as any index. But a mask or a length of zeros leaves nothing to compute, and a
probe that gives NaN everywhere would pass on any machine.
"""

from collections.abc import Callable, Iterator

import torch
from msgspec import structs

from tdml.core import FormatError, JobError
from tdml.graph.export.sample import Sample
from tdml.graph.ir import Program
from tdml.graph.shapes import BatchShape
from tdml.training.data import Batch


@torch.no_grad()
def with_fillers(program: Program, run: Callable[[Batch], Batch], sample: Sample) -> Program:
    """The first that give finite outputs on the shortest rows, or else the first that run."""
    shortest = tuple(map(min, zip(*(each.lengths for each in sample.shapes), strict=True)))
    batch, working = sample.resized(BatchShape(2, shortest)), []
    for fillers in _candidates(sample.batch):
        filled = {name: torch.full_like(batch[name], value) for name, value in fillers.items()}
        if outputs := _outputs(run, batch | filled):
            if all(each.isfinite().all() for each in outputs.values()):
                working = [fillers]
                break
            working.append(fillers)
    if not working and next(_candidates(sample.batch), None) and _outputs(run, sample.batch):
        raise JobError(
            "The model fails on rows of made-up integers, on which each trainer is tried before it "
            "is hired. It seems to need some token in each row, as `states[ids == mask_id]` does. "
            "Pick by position instead: `states[torch.arange(len(ids)), (ids == mask_id).int()"
            ".argmax(1)]`."
        )
    chosen = working[0] if working else {}
    columns = (structs.replace(c, filler=chosen.get(c.name, 0)) for c in program.columns)
    return structs.replace(program, columns=tuple(columns))


def _outputs(run: Callable[[Batch], Batch], batch: Batch) -> Batch | None:
    try:
        with torch.random.fork_rng(devices=[]):
            return run(batch)
    except (FormatError, IndexError, RuntimeError, ValueError):
        return None


def _candidates(batch: Batch) -> Iterator[dict[str, int]]:
    integers = {
        n: c for n, c in batch.items() if not c.is_floating_point() and c.dtype != torch.bool
    }
    if not integers:
        return
    ones = dict.fromkeys(integers, 1)
    yield ones
    # One may be the id of padding. It is no valid first offset, and no index into a table of one.
    yield ones | {name: 2 for name, column in integers.items() if (column > 2).any()}
    yield from (ones | {name: 0} for name in integers)
    yield dict.fromkeys(integers, 0)
