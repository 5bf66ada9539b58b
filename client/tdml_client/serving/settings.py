"""What `Client.serve` can be told, and refusing what makes no sense."""

from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

from torch import nn

from tdml.core import JobError, TdmlError
from tdml.core.units import parse_seconds
from tdml.protocol.terms import MAX_PIPELINES, MAX_SEATS, MAX_TIMEOUT_SECONDS
from tdml.scheduling.admission import DAY_SECONDS
from tdml.serving.signature import MAX_BATCH_ROWS
from tdml_client.job import Job
from tdml_client.serving.gateway import MAX_REQUEST_BYTES, TIMEOUT_SECONDS
from tdml_client.settings import check_number

_OF_A_JOB = frozenset(
    {"name", "batch_size", "stages", "arithmetic", "seed", "audit_rate", "budget", "bond"}
    | {"validator", "panel", "allow", "hire_timeout", "appeal_window"}
)
_DEFAULTS = {"batch_size": 32, "audit_rate": 0.02}


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """docs/reference/sdk.md lists them, and docs/how-to/serve.md explains them."""

    job: Job
    """Holds those that a service shares with a job. Its pipelines are the first replicas."""
    replicas: int
    max_replicas: int = 0
    outputs: tuple[str, ...] | None = None
    rows_per_second: float | None = None
    duration: float | None = None
    window: float = 60
    host: str = "127.0.0.1"
    port: int = 0
    token: str | None = field(default=None, repr=False)
    timeout: float = TIMEOUT_SECONDS
    max_request_bytes: int = MAX_REQUEST_BYTES

    @classmethod
    def of(cls, model: nn.Module, replicas: int, given: dict[str, Any]) -> Self:
        """None leaves a setting to its default."""
        known = _OF_A_JOB | {each.name for each in fields(cls)} - {"job"}
        if unknown := sorted(set(given) - known):
            raise JobError(
                f"A service has no setting {unknown[0]!r}. It has: {', '.join(sorted(known))}."
            )
        given = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
        check_number("replicas", replicas, Integral, 1, MAX_PIPELINES)
        check_number("batch_size", given["batch_size"], Integral, 1, MAX_BATCH_ROWS)
        check_number("audit_rate", given["audit_rate"], Real, 1e-5, 1)
        shared = {name: given.pop(name) for name in _OF_A_JOB & given.keys()}
        job = Job(model, train=None, loss=None, pipelines=replicas, **shared)
        return cls(job=job, replicas=int(replicas), **_checked(given, job, int(replicas)))


def _checked(own: dict[str, Any], job: Job, replicas: int) -> dict[str, Any]:
    seats = 1 + (1 if job.stages == "auto" else job.stages)
    most = min(MAX_PIPELINES, MAX_SEATS // seats)
    own = {"max_replicas": min(2 * replicas, most)} | own
    for name in own.keys() & {"window", "duration", "timeout"}:
        if isinstance(own[name], str):
            try:
                own[name] = parse_seconds(own[name])
            except TdmlError as error:
                raise JobError(f"{name}: {error}") from None
    limits: dict[str, tuple[type, float, float]] = {
        "max_replicas": (Integral, replicas, most),
        "max_request_bytes": (Integral, 1, 2**40),
        "port": (Integral, 0, 2**16 - 1),
        "rows_per_second": (Real, 1e-3, 1e7),
        "window": (Real, 1, DAY_SECONDS),
        "duration": (Real, 1, MAX_TIMEOUT_SECONDS),
        "timeout": (Real, 1e-3, DAY_SECONDS),
    }
    for name, (kind, low, high) in limits.items():
        if name in own:
            check_number(name, own[name], kind, low, high)
            own[name] = int(own[name]) if kind is Integral else float(own[name])
    for name in own.keys() & {"host", "token"}:
        if not isinstance(own[name], str) or not own[name]:
            raise JobError(f"{name} must be text, and not empty.")
    if "outputs" in own:
        names = [own["outputs"]] if isinstance(own["outputs"], str) else own["outputs"]
        if not (isinstance(names, list | tuple) and names and all(type(n) is str for n in names)):
            raise JobError('outputs must name some of the model\'s outputs, as in ["logits"].')
        own["outputs"] = tuple(names)
    return own
