"""How many bytes a seat moves and stores in a round. A mode states them, and scheduling adds up."""

from collections.abc import Iterable
from dataclasses import dataclass

from tdml.training.optimizers import state_slots
from tdml.training.spec import Cuts, JobSpec, span_of


@dataclass(frozen=True, kw_only=True)
class Volumes:
    update: int = 0
    """What it hands in, but for carried state."""
    download: int = 0
    """What it fetches to have the round's model, if it has the one before."""
    model: int = 0
    """What it stores of that model, but for frozen weights."""
    state: int = 0
    """What it carries to the next round."""
    checkpoint: int = 0
    sent: int = 0
    """To other seats, through a server."""
    received: int = 0


def bytes_of(spec: JobSpec, parts: Iterable[int] | None = None, *roles: str) -> int:
    """Of the tensors in those parts, by default all, that have one of those roles."""
    chosen = spec.parts if parts is None else [spec.parts[number] for number in parts]
    return sum(t.spec.size_bytes for part in chosen for t in part.tensors if t.role in roles)


def mutable_bytes(spec: JobSpec, parts: Iterable[int] | None = None) -> int:
    return bytes_of(spec, parts, "trainable", "buffer")


def optimizer_bytes(spec: JobSpec, parts: Iterable[int] | None = None) -> int:
    return state_slots(spec.recipe) * bytes_of(spec, parts, "trainable")


def boundary_bytes(spec: JobSpec, cuts: Cuts, stage: int) -> tuple[int, int]:
    """What enters a stage and what leaves it in a round's forward passes."""
    crossing = {block.stop: block.crossing_bytes for block in spec.blocks[:-1]}
    passes = spec.recipe.steps_per_round * spec.recipe.micro_batches
    start, stop = span_of(cuts, stage)
    return passes * crossing.get(start, 0), passes * crossing.get(stop, 0)
