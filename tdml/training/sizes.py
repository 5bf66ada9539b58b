"""How large a pipeline's update and its carried state are. Both follow from the job's spec."""

from collections.abc import Iterable

from tdml.core.tensors import TensorSpec, packed_bytes
from tdml.training.spec import JobSpec
from tdml.training.state_codec import StateCodec
from tdml.training.updates import update_specs


def update_bytes(spec: JobSpec, parts: Iterable[int] | None = None) -> int:
    """Of an update in local steps, before encryption. `parts` are a stage's; by default all."""
    chosen = spec.parts if parts is None else [spec.parts[number] for number in parts]
    compression = spec.recipe.compression
    return sum(packed_bytes(update_specs(part, compression)) for part in chosen if part.mutable)


def carried_state_bytes(spec: JobSpec, parts: Iterable[int] | None = None) -> int:
    """Of the optimizer's state and the residuals, if they are finite; 0 if a job carries none."""
    if not spec.recipe.carry_state:
        return 0
    chosen = spec.parts if parts is None else [spec.parts[number] for number in parts]
    names = [
        tensor.name for part in chosen for tensor in part.tensors if tensor.role == "trainable"
    ]
    states, specs = StateCodec(spec), dict[str, TensorSpec]()
    for name in names:
        specs |= states.specs(name)
    return packed_bytes(specs)
