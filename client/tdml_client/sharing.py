"""How a job in gradient mode divides its trainers, servers and code."""

import math
import re
from typing import TYPE_CHECKING

from tdml.coding import build, design
from tdml.errors import JobError
from tdml.modes.parameter_server.config import Coding, ParameterServerConfig
from tdml.protocol import terms

if TYPE_CHECKING:
    from tdml_client.job import Job

DEFAULT_SERVERS = 3


def share(job: "Job", trainers: int, servers_at_hand: int) -> ParameterServerConfig:
    fewest = math.ceil(trainers / terms.MAX_TRAINERS)
    servers = job.servers or max(fewest, min(DEFAULT_SERVERS, servers_at_hand, trainers))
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
    code = Coding(
        family, scheme or ("hadamard" if family == "biregular" else "diagonal"), int(m or 2)
    )
    build(design(code.family, trainers, code.m), code.scheme, code.m)
    return code
