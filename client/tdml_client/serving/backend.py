"""What the gateway asks of one replica. It knows nothing else of the network."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tdml.core import TdmlError
from tdml.serving.answers import SignedAnswer


@dataclass(frozen=True, slots=True)
class Batch:
    rows: int
    payload: bytes
    """The columns, as `tdml.core.tensors.pack` gives them."""
    request_ids: tuple[str, ...]
    """Of the requests that have rows in it: each caller's `id`, or one that the gateway drew."""


@dataclass(frozen=True, slots=True)
class Reply:
    outputs: dict[str, Tensor]
    """Checked against the answers and the model's signature, with one entry for each row."""
    answers: tuple[SignedAnswer, ...]
    """One for each stage."""


class GraphError(TdmlError):
    """The replica signed that the model raises an error on this batch."""


class QuotaError(TdmlError):
    """The replica cannot be paid for more rows yet. The batch was not sent."""

    def __init__(self, text: str, retry_seconds: float) -> None:
        super().__init__(text)
        self.retry_seconds = retry_seconds


class ReplicaError(TdmlError):
    """The replica refused the batch, is cut off, or gave an answer that does not check out."""


class Backend(Protocol):
    @property
    def name(self) -> str:
        """What responses and metrics call the replica."""

    @property
    def stages(self) -> int:
        """The gateway keeps at most `stages + 1` batches in flight."""

    async def infer(self, batch: Batch) -> Reply:
        """Raise `GraphError`, `QuotaError` or `ReplicaError`, the last as soon as the link is lost.

        It runs on the gateway's event loop, and must not block. The same batch may go to several
        replicas, or twice to one. A call that takes too long is cancelled.
        """


class Backends(Protocol):
    """How replicas come and go. Any thread may call these, and neither waits."""

    def add(self, backend: Backend) -> None:
        """It can take batches. Adding it twice changes nothing."""

    def remove(self, backend: Backend) -> None:
        """Send it no more batches. Calls under way go on, and one more may be just starting."""
