"""Cross-validation: each pipeline's model is scored on a fold that rotates by round."""

import math
from collections.abc import Mapping

from torch import Tensor

from tdml.aggregation.divergence import Sketch, sketch
from tdml.aggregation.layers import dense
from tdml.aggregation.rules import apply_update, norm, squared_norm
from tdml.core import Blobs, Digest, FormatError
from tdml.judging.combiner import Inspection
from tdml.judging.context import Stores
from tdml.training.evaluation import Score, evaluate
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.training.updates import layers_in, read_layers


def inspect_update(
    spec: JobSpec,
    start: Digest,
    update: Mapping[int, Digest],
    fold: int,
    seed: int,
    stores: Stores,
    device: str,
) -> Inspection:
    """Check a pipeline's update for shape and finiteness, sketch it, and score its model."""
    snapshot = Snapshot.read(start, stores.models)
    sketches: dict[str, Sketch] = {}
    squares: dict[str, float] = {}
    unread = {number for number, part in enumerate(spec.parts) if part.mutable}

    def updated_part(number: int) -> dict[str, Tensor]:
        part = spec.parts[number]
        tensors = part.read(snapshot.parts[number], stores.models)
        if part.mutable:
            unread.discard(number)
            decoded = read_layers(part, update[number], stores.artifacts, spec.recipe.compression)
            for tensor in part.tensors:
                name, value = tensor.name, decoded.pop(tensor.name)
                if tensor.role == "trainable":
                    sketches[name] = sketch(value, seed)
                    squares[name] = squared_norm(value, spec.arithmetic)
                    tensors[name] = apply_update(tensors[name], value)
                    continue
                before, tensors[name] = tensors[name], dense(value)
                if not tensors[name].isfinite().all() and before.isfinite().all():
                    raise FormatError(f"{name} is not finite.")
        return tensors

    if set(update) != unread:
        return Inspection(Score())
    try:
        score = evaluate(spec, updated_part, [spec.folds[fold]], stores.folds, device)
        for number in sorted(unread):  # those that only training uses
            updated_part(number)
    except FormatError:
        return Inspection(Score())
    if not all(each.finite for each in sketches.values()) or math.isinf(sum(squares.values())):
        return Inspection(Score())
    size = None if score.loss is None else math.sqrt(math.fsum(squares.values()))
    return Inspection(score, sketches, size)


def update_norm(spec: JobSpec, update: Mapping[int, Digest], artifacts: Blobs) -> float:
    """As `inspect_update` finds it, to the bit, and with no validation rows."""
    return norm((change for _, change in layers_in(spec, update, artifacts)), spec.arithmetic)
