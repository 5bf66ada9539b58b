"""The series in which events are numbered: the registry's, the jobs contract's, and each job's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tdml.core import Record
from tdml.protocol.state import JobStatus
from tdml.wallet import Address

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts

REGISTRY, JOBS_CONTRACT = "the registry", "the jobs contract"

_OUTLINES_PER_CALL = 512


class Outline(Record, frozen=True):
    """What the contracts' state says of a job, without any log."""

    id: int
    status: JobStatus
    validator: Address
    first_validator: Address
    deadline: int
    attempts: int
    event_count: int
    """In its own series, which does not hold its `JobPosted`."""
    posted_at: int
    posted_block: int
    """As the contracts count blocks."""


class Counters(Record, frozen=True):
    events: Mapping[str, int]
    """By series."""
    outlines: Mapping[int, Outline]


def of_job(number: int) -> str:
    return f"job {number}"


def of_event(name: str, job: int | None) -> str:
    """`job` is None for an event that names none."""
    if name in ("JobPosted", "Volunteered"):
        return JOBS_CONTRACT
    return REGISTRY if job is None else of_job(job)


def read_counters(contracts: "Contracts", jobs: Iterable[int], block: int | None) -> Counters:
    """Those of the two contracts, and of those of `jobs` that exist. It usually takes one call."""
    numbers = sorted(jobs)
    found: list[dict[str, Any]] = []
    for first in range(0, len(numbers) or 1, _OUTLINES_PER_CALL):
        some: Sequence[int] = numbers[first : first + _OUTLINES_PER_CALL]
        said = contracts.read("outlines", contracts.address, some, block=block)
        found += said["found"]
    outlines = {each["id"]: Outline(**each) for each in found if each["id"]}
    events = {REGISTRY: said["registry_events"], JOBS_CONTRACT: said["jobs_events"]}
    return Counters(events | {of_job(n): o.event_count for n, o in outlines.items()}, outlines)
