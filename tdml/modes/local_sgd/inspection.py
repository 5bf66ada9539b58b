"""Cross-validation: each pipeline's model is scored on a fold that rotates by round."""

from collections.abc import Mapping

from torch import Tensor

from tdml.aggregation.divergence import Sketch, sketch
from tdml.aggregation.rules import outer_step
from tdml.core import Digest, FormatError
from tdml.judging.combiner import Inspection
from tdml.judging.context import Stores
from tdml.training.evaluation import Score, evaluate
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.training.updates import decode_part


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
    unread = {number for number, part in enumerate(spec.parts) if part.mutable}

    def updated_part(number: int) -> dict[str, Tensor]:
        part = spec.parts[number]
        tensors = part.read(snapshot.parts[number], stores.models)
        if part.mutable:
            unread.discard(number)
            decoded = decode_part(part, update[number], stores.artifacts, spec.recipe.compression)
            for tensor in part.tensors:
                name, value = tensor.name, decoded.pop(tensor.name)
                if tensor.role == "trainable":
                    sketches[name] = sketch(value, seed)
                    value, _ = outer_step(tensors[name], value, None, 0)
                elif not value.isfinite().all() and tensors[name].isfinite().all():
                    raise FormatError(f"{name} is not finite.")
                tensors[name] = value
        return tensors

    if set(update) != unread:
        return Inspection(Score())
    try:
        score = evaluate(spec, updated_part, [spec.folds[fold]], stores.folds, device)
        for number in sorted(unread):  # those that only training uses
            updated_part(number)
    except FormatError:
        return Inspection(Score())
    finite = all(each.finite for each in sketches.values())
    return Inspection(score, sketches) if finite else Inspection(Score())
