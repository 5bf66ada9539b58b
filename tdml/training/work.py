"""What every kind of seat's work has in common, so that one mechanism traces and replays it."""

from collections.abc import Collection, Mapping
from typing import Protocol

from torch import Tensor

from tdml.core import Blobs, Digest
from tdml.core.tensors import TensorSpec
from tdml.training.checksums import GradientChecksums
from tdml.training.spec import Task
from tdml.training.updates import Update

Tensors = Mapping[str, Tensor]


class StageChannel(Protocol):
    """A stage's channel to the others. Messages between two stages arrive in the order sent."""

    def send(self, receiver: int, tensors: Tensors) -> None: ...

    def receive(self, sender: int, specs: Mapping[str, TensorSpec]) -> Tensors: ...


class Channel(StageChannel, Protocol):
    """A channel that also takes messages as they come, and keeps results."""

    def receive_any(self, senders: Collection[int]) -> tuple[int, Tensors | None]:
        """The next message from any of them; None if its sender is gone or talks nonsense."""

    def keep(self, tensors: Tensors) -> Digest: ...


class Work(Protocol):
    """Call `begin` or `restore`, then `run_segment` in order, then `write_update`.

    The result depends on nothing but the task and the messages that it receives.
    """

    task: Task
    checksums: GradientChecksums

    def begin(self) -> None: ...

    def restore(self, checkpoint: Tensors) -> None: ...

    def checkpoint(self) -> dict[str, Tensor]: ...

    def run_segment(self, segment: int, channel: Channel) -> None: ...

    def write_update(self, blobs: Blobs) -> Update: ...


def strip_prefix(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    """The tensors whose names begin with `prefix`, by the rest of their names."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def with_prefix(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {prefix + name: value for name, value in tensors.items()}
