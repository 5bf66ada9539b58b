"""How a job in gradient mode shares its parameters among servers and its steps among trainers."""

import math
import re
from bisect import bisect
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.coding import Code, build, design
from tdml.coding.assignments import Assignment
from tdml.core import JobError, Record, derive_seed
from tdml.modes.base import Settings
from tdml.protocol.terms import MAX_TRAINERS

DEFAULT_SERVERS = 3
_POINTS_PER_SERVER = 64


class Coding(Record, frozen=True):
    family: str
    scheme: str
    m: Annotated[int, Meta(ge=1, le=16)]


class ParameterServerConfig(Record, frozen=True, kw_only=True):
    """Ranks count the trainers first, and then the servers."""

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

    def code(self, seed: int, arithmetic: Arithmetic = NATIVE) -> Code:
        if self.coding is None:
            raise ValueError("The job has no gradient code.")
        holdings, code = _design(self.coding, self.trainers), self.coding
        return build(holdings, code.scheme, code.m, seed, arithmetic=arithmetic)

    def holders(self, name: str, servers: Iterable[int]) -> list[int]:
        """A parameter's servers, by consistent hashing: losing one moves only its own."""
        ring = _ring(tuple(servers))
        start = bisect(ring, (derive_seed("parameter", name), 0))
        clockwise = dict.fromkeys(server for _, server in ring[start:] + ring[:start])
        return list(clockwise)[: self.replicas]


def configure(job: Settings, trainers: int, servers_available: int) -> ParameterServerConfig:
    fewest = math.ceil(trainers / MAX_TRAINERS)
    servers = job.servers or max(fewest, min(DEFAULT_SERVERS, servers_available, trainers))
    if not fewest <= servers <= trainers:
        raise JobError(
            f"{trainers} trainers need {fewest} to {trainers} servers, and servers is {servers}."
        )
    code = _coding(job.coding, trainers) if job.coding else None
    if (backups := job.backup_workers) is None:
        backups = max(1, trainers // 4) if code else 0
    if backups >= trainers:
        raise JobError(
            f"backup_workers is {backups}, which leaves none of {trainers} trainers to wait for."
        )
    return ParameterServerConfig(
        trainers=trainers,
        servers=servers,
        replicas=min(job.replicas, servers),
        synchronous=job.consistency == "sync",
        backup_workers=backups,
        max_staleness=None if isinstance(job.consistency, str) else job.consistency,
        coding=code,
    )


def _coding(text: str, trainers: int) -> Coding:
    parsed = re.fullmatch(r"([a-z]+)(?::([a-z]+))?(?::([1-9]|1[0-6]))?", str(text))
    if parsed is None:
        raise JobError(
            f'coding is {text!r}. Give "family[:scheme][:m]", such as "coset" or "bibd:stacked:2".'
        )
    family, scheme, m = parsed.groups()
    default = "hadamard" if family == "biregular" else "diagonal"
    code = Coding(family, scheme or default, int(m or 2))
    build(design(code.family, trainers, code.m), code.scheme, code.m)
    return code


@lru_cache(maxsize=16)
def _design(code: Coding, trainers: int) -> Assignment:
    return design(code.family, trainers, code.m)


@lru_cache(maxsize=16)
def _ring(servers: tuple[int, ...]) -> list[tuple[int, int]]:
    points = range(_POINTS_PER_SERVER)
    return sorted((derive_seed("server", server, n), server) for server in servers for n in points)
