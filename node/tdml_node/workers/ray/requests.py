"""What a daemon asks of its Ray client process. Each request comes with a pipe of its own."""

from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, Struct, msgpack

from tdml.core import Record, TdmlError

T = TypeVar("T")

_MAX_ANSWER_BYTES = 16 * 2**20


class RayError(TdmlError):
    """The cluster, or one of its nodes, cannot be used."""


class RayNode(Record, frozen=True):
    id: str
    address: str
    cpus: int
    cards: int
    memory_bytes: int

    def __str__(self) -> str:
        return f"Ray node {self.id[:8]} at {self.address}"


@dataclass(frozen=True)
class ListNodes:
    """Answered with those that are alive."""


@dataclass(frozen=True)
class Lease:
    """Answered with the node's release. The actor and the pipe then end together."""

    name: str
    node: str
    cpus: int
    cards: int
    memory_bytes: int
    children: int
    """The most that run at once."""
    s3: bool


@dataclass(frozen=True)
class Fork:
    """Once it is answered, the pipe is the new child's."""

    lease: str
    target: str
    limit_bytes: int


Request = ListNodes | Lease | Fork


class _Answer(Struct, Generic[T]):
    value: T | None = None
    error: str = ""


def send_answer(pipe: Connection, value: object = None, *, error: str = "") -> None:
    pipe.send_bytes(msgpack.encode(_Answer(value, error)))


def read_answer(pipe: Connection, kind: Any, seconds: float, silence: str) -> Any:
    """Data, and never a pickle. `silence` is the error if none comes in time."""
    try:
        if not pipe.poll(seconds):
            raise RayError(silence)
        answer = msgpack.decode(pipe.recv_bytes(_MAX_ANSWER_BYTES), type=_Answer[kind])
    except (EOFError, OSError, DecodeError):
        raise RayError("the connection to the cluster was lost") from None
    if answer.error:
        raise RayError(answer.error)
    return answer.value
