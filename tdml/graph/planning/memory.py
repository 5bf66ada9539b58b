"""How much memory a worker needs, above its idle size, to run consecutive blocks as one stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from tdml.graph.ir import StateTensor
from tdml.graph.planning.costs import Block

# Kernel workspaces, thread stacks and the graph itself.
_BASE_BYTES = 64 * 2**20
_FRAGMENTATION = 1.15


@dataclass(frozen=True)
class Need:
    state_bytes: int
    """Weights, gradients and optimizer state, with the temporaries of packing and stepping."""
    working_bytes: int
    """The most that one node needs, forwards or backwards."""
    kept_bytes: int
    """Held for each micro-batch between its forward and its backward pass."""

    def total_bytes(self, in_flight: int, scale: float = 1.0) -> int:
        """`scale` is the size of a micro-batch, relative to the one that was measured."""
        batch_bytes = scale * (self.working_bytes + in_flight * self.kept_bytes)
        return _BASE_BYTES + int(_FRAGMENTATION * (self.state_bytes + batch_bytes))


def needs_by_span(
    blocks: Sequence[Block], tensors: Sequence[StateTensor], optimizer_slots: int
) -> dict[tuple[int, int], Need]:
    """The need of `blocks[start:stop]`, for every start and stop."""
    sizes = {tensor.name: tensor.spec.size_bytes for tensor in tensors}
    trainable = {tensor.name for tensor in tensors if tensor.role == "trainable"}
    needs = {}
    for start in range(len(blocks)):
        held: set[str] = set()
        state_bytes = largest_bytes = largest_trainable_bytes = working_bytes = 0
        kept_bytes = blocks[start - 1].crossing_bytes if start else 0
        for stop, block in enumerate(blocks[start:], start + 1):
            for name in set(block.tensors) - held:
                held.add(name)
                state_bytes += sizes[name] * (2 + optimizer_slots if name in trainable else 1)
                largest_bytes = max(largest_bytes, sizes[name])
                if name in trainable:
                    largest_trainable_bytes = max(largest_trainable_bytes, sizes[name])
            kept_bytes += block.activation_bytes
            working_bytes = max(working_bytes, block.working_bytes)
            needs[start, stop] = Need(
                # Adam makes two temporaries of a weight's size, and so does summing gradients.
                state_bytes=state_bytes + largest_bytes + 2 * largest_trainable_bytes,
                # A boundary is held both as tensors and as a message, and so is its gradient.
                working_bytes=2 * working_bytes + 4 * block.crossing_bytes,
                kept_bytes=kept_bytes + block.crossing_bytes,
            )
    return needs
