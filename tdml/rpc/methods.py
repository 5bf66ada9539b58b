"""The gRPC methods that nodes serve. The one named `job.offer` is at `/tdml.Job/Offer`."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Generic, TypeVar

Q = TypeVar("Q")
R = TypeVar("R")
Up = TypeVar("Up")
Down = TypeVar("Down")


@dataclass(frozen=True)
class _Named:
    name: str

    @cached_property
    def path(self) -> str:
        service, _, verb = self.name.title().replace("_", "").rpartition(".")
        return f"/tdml.{service or 'Node'}/{verb}"


@dataclass(frozen=True)
class Method(_Named, Generic[Q, R]):
    """A request and its reply. It is a unary method, unless a payload follows either."""

    request: type[Q]
    reply: type[R]
    _: KW_ONLY
    uploads: bool = False
    """A payload follows the request: client streaming."""
    downloads: bool = False
    """A payload follows the reply: server streaming."""


@dataclass(frozen=True)
class DuplexMethod(_Named, Generic[Q, Up, Down]):
    """A standing call. After the request, either side sends whenever it likes."""

    request: type[Q]
    upstream: type[Up]
    """The records that the caller sends."""
    downstream: type[Down]
