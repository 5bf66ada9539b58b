"""Which micro-batches a step has, whether a loader made them or the recipe does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, zip_longest

from tdml.core import Blobs, derive_seed
from tdml.graph.ir import Program
from tdml.graph.shapes import BatchShape, longest
from tdml.training.data import Batch, Batches, BatchList, Shard, join, read_in_order, rows_in
from tdml.training.recipe import Recipe
from tdml.training.stored_batches import StoredBatches

Reader = Callable[[int], list[Batch]]
"""From a step of the job to its micro-batches."""


def shapes_at(recipe: Recipe, shard: Shard, step: int) -> list[BatchShape]:
    """It reads no rows. A step has no micro-batch if a short batch left the shard no row."""
    position = recipe.first_step + step
    if listed := shard.batches:
        return [listed.shapes[place] for place in listed.steps[position % len(listed.steps)]]
    epoch = recipe.epoch(shard.rows)
    return micro_shapes(recipe, len(epoch[position % epoch.count]), shard.lengths)


def listed_shapes(recipe: Recipe, listed: BatchList) -> set[BatchShape]:
    """Those of the steps that the job takes. An extension may take only a few."""
    count, first = len(listed.steps), recipe.first_step
    taken = {listed.steps[n % count] for n in range(first, first + min(recipe.total_steps, count))}
    return {listed.shapes[place] for step in taken for place in step}


def micro_shapes(recipe: Recipe, rows: int, lengths: tuple[int, ...] = ()) -> list[BatchShape]:
    return [BatchShape(size, lengths) for size in recipe.micro_sizes(rows)]


def open_shard(recipe: Recipe, program: Program, shard: Shard, number: int, blobs: Blobs) -> Reader:
    if shard.batches:
        stored = StoredBatches(shard, program.columns, blobs)
        return lambda step: stored.micro_batches(recipe.first_step + step)
    seed = derive_seed(recipe.seed, "order", number)
    shuffled = Batches(shard, blobs, recipe.epoch(shard.rows), seed)

    def read(step: int) -> list[Batch]:
        batch = shuffled.batch(recipe.first_step + step)
        return split(batch, recipe.micro_sizes(rows_in(batch)))

    return read


def split(batch: Batch, sizes: Sequence[int]) -> list[Batch]:
    spans = zip(sizes, accumulate(sizes), strict=True)
    return [{name: c[stop - size : stop] for name, c in batch.items()} for size, stop in spans]


def shapes_in(recipe: Recipe, shards: Iterable[Shard]) -> set[BatchShape]:
    """Those that memory is planned for. A job that has no shards has rows of one shape."""
    shapes: set[BatchShape] = set()
    for shard in shards:
        full = micro_shapes(recipe, min(recipe.batch_size, shard.rows), shard.lengths)[:1]
        shapes.update(shard.batches.shapes if shard.batches else full)
    return shapes or set(micro_shapes(recipe, recipe.batch_size)[:1])


def validation_batches(
    recipe: Recipe, program: Program, folds: Sequence[Shard], blobs: Blobs
) -> Iterator[Batch]:
    """A loader's own, in its order. Rows are batched as in training, or as the loss needs."""
    if folds and folds[0].batches:
        for turn in zip_longest(*(_listed(program, fold, blobs) for fold in folds)):
            yield from filter(None, turn)
        return
    size = recipe.micro_sizes(recipe.batch_size)[0]
    batches = (batch for fold in folds for batch in read_in_order(fold, blobs, size))
    if not program.coupled:
        yield from batches
        return
    rows, size = join(list(batches)), recipe.batch_size * recipe.batch_shares
    for first in range(0, rows_in(rows), size):
        yield {name: column[first : first + size].clone() for name, column in rows.items()}


def _listed(program: Program, fold: Shard, blobs: Blobs) -> Iterator[Batch]:
    stored = StoredBatches(fold, program.columns, blobs)
    for step in range(len(fold.batches.steps) if fold.batches else 0):
        yield from stored.micro_batches(step)


def is_sound(recipe: Recipe, program: Program, shard: Shard) -> bool:
    """Whether a stranger's shard keeps to the program's shapes, and lists only what it has."""
    most, ranks = longest(program.columns), {c.name: len(c.spec.shape) for c in program.columns}

    def fits(shape: BatchShape) -> bool:
        within = (0 <= size <= limit for size, limit in zip(shape.lengths, most, strict=False))
        return 0 < shape.rows <= 2**31 and len(shape.lengths) == len(most) and all(within)

    if (listed := shard.batches) is None:
        return fits(BatchShape(1, shard.lengths))
    return (
        all(map(fits, listed.shapes))
        and all(len(step) <= recipe.micro_batches for step in listed.steps)
        and all(0 <= place < len(listed.shapes) for step in listed.steps for place in step)
        and 0 < listed.rows == sum(page.rows for page in listed.order)
        and all(each.axis < ranks.get(name, 0) for name, each in listed.padding.items())
    )
