"""How a job in gradient mode shares its parameters among servers and its steps among trainers."""

from bisect import bisect
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from tdml.coding import Code, build, design
from tdml.coding.assignments import Assignment
from tdml.digests import derive_seed
from tdml.records import Record

_POINTS_PER_SERVER = 64


class Coding(Record, frozen=True):
    family: str
    scheme: str
    m: Annotated[int, Meta(ge=1, le=16)]


class ParameterServerConfig(Record, frozen=True, kw_only=True):
    """Peers are numbered with the trainers first, and then the servers."""

    trainers: Annotated[int, Meta(ge=1, le=255)]
    servers: Annotated[int, Meta(ge=1, le=64)]
    replicas: Annotated[int, Meta(ge=1)]
    synchronous: bool
    backup_workers: Annotated[int, Meta(ge=0)] = 0
    max_staleness: Annotated[int, Meta(ge=0)] | None = None
    coding: Coding | None = None

    @property
    def shard_count(self) -> int:
        return len(_design(self.coding, self.trainers)) if self.coding else self.trainers

    def shards_of(self, trainer: int) -> tuple[int, ...]:
        return self.code(0).parts(trainer) if self.coding else (trainer,)

    def code(self, seed: int) -> Code:
        if self.coding is None:
            raise ValueError("The job has no gradient code.")
        return build(_design(self.coding, self.trainers), self.coding.scheme, self.coding.m, seed)

    def holders(self, name: str, servers: Iterable[int]) -> list[int]:
        """A parameter's servers, by consistent hashing: losing one moves only its own."""
        ring = _ring(tuple(servers))
        start = bisect(ring, (derive_seed("parameter", name), 0))
        clockwise = dict.fromkeys(server for _, server in ring[start:] + ring[:start])
        return list(clockwise)[: self.replicas]


@lru_cache(maxsize=16)
def _design(code: Coding, trainers: int) -> Assignment:
    return design(code.family, trainers, code.m)


@lru_cache(maxsize=16)
def _ring(servers: tuple[int, ...]) -> list[tuple[int, int]]:
    points = range(_POINTS_PER_SERVER)
    return sorted((derive_seed("server", server, n), server) for server in servers for n in points)
