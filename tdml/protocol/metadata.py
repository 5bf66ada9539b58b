"""The three records that the contracts carry as plain bytes. All of them are public."""

from functools import lru_cache
from typing import Annotated, Literal, cast

from msgspec import Meta

from tdml.core import Digest, FormatError
from tdml.core.records import OpenRecord, Record, decode, digest_record
from tdml.core.versions import AuditName, PortableName
from tdml.privacy.plan import Delta, Epsilon
from tdml.protocol.state import JobState, NodeState, PipelineState, Seat
from tdml.protocol.terms import MAX_PIPELINES, Role, Terms

Size = Annotated[int, Meta(ge=0, le=2**60)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[int, Meta(ge=0)]
Label = Annotated[str, Meta(max_length=120)]
Replay = Literal["exact", "screen"]


class Hardware(OpenRecord, frozen=True):
    device: Label
    memory_bytes: Size
    """What one seat may use."""
    threads: Annotated[int, Meta(ge=1, le=256)]
    gflops: Annotated[float, Meta(gt=0, le=1e9)]


class ListedProfile(OpenRecord, frozen=True):
    """A numeric profile, less the threads and ranks, which whoever replays can adopt."""

    build: Label
    device: Label
    instructions: Label

    def __str__(self) -> str:
        return f"torch {self.build} on {self.device} ({self.instructions})"


@lru_cache(maxsize=256)
def pool_of(execution_version: int, profile: ListedProfile) -> Digest:
    """The name of the pool whose members can replay jobs of that version under that profile."""
    return digest_record(
        ("pool", execution_version, profile.build, profile.device, profile.instructions)
    )


@lru_cache(maxsize=16)
def portable_pool(execution_version: int) -> Digest:
    """The name of the pool whose members can replay portable jobs, whatever their profiles."""
    return digest_record(("pool", execution_version, "portable"))


class Price(OpenRecord, frozen=True):
    """What a node charges, in the smallest unit of the deployment's currency."""

    per_petaflop: Amount
    per_ether: Amount
    """For each ether of gas that it spends."""
    min_wage: Amount = 0
    """For one round."""
    any_budget: bool = False
    """Whether it comes down to what a job can pay, as far as `min_wage`."""


class PrivacyOffer(OpenRecord, frozen=True):
    """A trainer's terms for differential privacy on its own rows."""

    max_epsilon: Epsilon | None = None
    """With one, it takes no job on its rows that has no epsilon."""
    delta: Delta | None = None
    left: dict[str, Annotated[float, Meta(ge=0)]] = {}  # noqa: RUF012
    """By dataset, about the largest epsilon at that delta that one more job can have."""


class Listing(OpenRecord, frozen=True):
    """How to reach a node and what it offers. A trainer has no endpoint: it only dials out."""

    sealing_key: bytes
    hardware: Hardware
    endpoint: Annotated[str, Meta(max_length=260)] = ""
    certificate: bytes = b""
    datasets: tuple[str, ...] = ()
    """The names under which a trainer offers its own rows to federated jobs."""
    execution_versions: tuple[int, ...] = (1,)
    profiles: tuple[ListedProfile, ...] = ()
    """Those that it computes under or, for a validator, can replay."""
    price: Price | None = None
    max_jobs: int | None = None
    trusted_panel: tuple[str, ...] = ()
    any_panel: bool = False
    portable: bool = False
    """Whether it has passed the known-answer tests of portable arithmetic."""
    ranks: Annotated[int, Meta(ge=1, le=2**16)] = 1
    """The processes that a trainer spreads a native stage over."""
    most_threads: int | None = None
    most_ranks: int | None = None
    """A validator replays no native work that was done on more threads or ranks than these."""
    disk_bytes: Size | None = None
    """The most that it stores, of all jobs together."""
    bucket: bool = False
    """Whether it stores in a bucket, where it makes no second copies."""
    serves: bool = False
    """Whether it can do its role's part in a service."""
    privacy: PrivacyOffer | None = None
    """None if it cannot train with differential privacy."""


class Workload(Record, frozen=True):
    flops: Count = 0
    bytes: Count = 0
    """Sent and received."""
    calls: Count = 0
    """Of operators. Each takes time, however small its tensors."""


class Disks(Record, frozen=True):
    """The most bytes that each role holds of a job at any time."""

    trainer: Count = 0
    """In the largest stage of an even cut or, if the number of stages is open, with them all."""
    rows: Count = 0
    """The part of that which no further cut makes smaller."""
    server: Count = 0
    validator: Count = 0
    bucket: Count = 0
    """The validator's, without the second copies that it keeps in a folder."""


class Workloads(Record, frozen=True, kw_only=True):
    """A job's work, by whose it is. Each is for one round, unless it says otherwise."""

    setup: Workload
    """Once for a pipeline's trainers: the probe, the rows and the frozen weights."""
    trainers: Workload
    """Those of one pipeline together."""
    server: Workload
    validator: Workload
    standby: Workload
    hearing: Workload
    """For one member of a panel in one appeal."""
    whole_memory_bytes: Count
    """What one trainer needs to hold the model without stages."""
    disks: Disks = Disks()


class ServiceNotice(Record, frozen=True, kw_only=True):
    """Makes a job a service: its pipelines are replicas, and its rounds are windows of time."""

    window_seconds: Annotated[int, Meta(ge=1, le=2**31)]
    rows_per_window: Annotated[int, Meta(ge=1, le=2**40)]
    """Those for which one replica earns the whole metered part of its wage."""
    replicas: Annotated[int, Meta(ge=1, le=MAX_PIPELINES)]
    """How many the owner wants at first. It can ask for as many as the terms have pipelines."""


class GradientNotice(Record, frozen=True, kw_only=True):
    """How a job in gradient mode takes its steps."""

    trainers: Count
    replicas: Count
    """The servers that hold each parameter."""
    synchronous: bool
    backup_workers: Count = 0
    max_staleness: Count | None = None
    coding: Label | None = None


class Notice(Record, frozen=True, kw_only=True):
    """What applicants know of a job before they are hired, and the rules that it is judged by."""

    name: Annotated[str, Meta(max_length=100)]
    stages: Annotated[int, Meta(ge=1)] | None
    """None for the fewest that fit."""
    memory_bytes: Size
    """The least that any stage needs."""
    replay: Replay
    audit_rate: Annotated[float, Meta(ge=0, le=1)]
    aggregator: str
    top_k: Annotated[int, Meta(ge=1)]
    outer_momentum: Annotated[float, Meta(ge=0, lt=1)]
    dataset: Annotated[str, Meta(max_length=100)] | None = None
    """For a federated job, which no replay can check."""
    execution_version: int = 1
    patience: Annotated[int, Meta(ge=1)] | None = None
    """Rounds without a lower validation loss, after which the job is complete."""
    work: Workloads | None = None
    gas_price: Count | None = None
    """In wei, when the job was posted. All nodes count it, so each can tell what the others ask."""
    arithmetic: PortableName | None = None
    """None for native."""
    audit: AuditName | None = None
    """None if segments are drawn for audit."""
    service: ServiceNotice | None = None
    epsilon: Epsilon | None = None
    delta: Delta | None = None
    """Those of the recipe's `privacy`, if it has any."""
    mode: Label | None = None
    gradient: GradientNotice | None = None
    """Both repeat the spec, which only hired nodes can read."""
    extends: Count | None = None
    """The job that the client says this one goes on from."""

    LATEST_FORMAT = 2

    @property
    def promises_replay(self) -> bool:
        """Otherwise the seats agreed to be judged by statistics, which no panel can refute."""
        return self.replay == "exact" and self.dataset is None

    @property
    def portable(self) -> bool:
        return self.arithmetic is not None

    def servers_compute(self, terms: Terms) -> bool:
        """A service's servers sign commitments too, but only relay."""
        return terms.servers_commit and self.service is None

    def format_version(self) -> int:
        """A node that reads only format 1 takes every job for execution version 1."""
        later: tuple[object, ...]
        later = self.patience, self.work, self.gas_price, self.arithmetic, self.audit, self.service
        later += self.epsilon, self.delta, self.mode, self.gradient, self.extends
        return 1 if self.execution_version == 1 and all(each is None for each in later) else 2


class StagePlan(Record, frozen=True):
    cuts: tuple[int, ...]


def listing_of(node: NodeState) -> Listing | None:
    return cast(Listing | None, _read(node.listing, Listing))


def versions_of(node: NodeState) -> tuple[int, ...]:
    """The execution versions that a node says it runs."""
    return listing.execution_versions if (listing := listing_of(node)) else ()


def notice_of(job: JobState) -> Notice | None:
    return cast(Notice | None, _read(job.notice, Notice))


def service_of(job: JobState) -> ServiceNotice | None:
    return notice.service if (notice := notice_of(job)) else None


def computes(job: JobState, seat: Seat) -> bool:
    """Whether it holds weights, enrols with a probe and can be replayed."""
    return seat.role is Role.TRAINER or (job.terms.servers_commit and service_of(job) is None)


def is_portable(job: JobState) -> bool:
    return (notice := notice_of(job)) is not None and notice.portable


def runs_portable(node: NodeState) -> bool:
    return (listing := listing_of(node)) is not None and listing.portable


def cuts_of(pipeline: PipelineState) -> tuple[int, ...]:
    """Empty unless the server posted a plan with one stage for each trainer."""
    plan = cast(StagePlan | None, _read(pipeline.plan, StagePlan))
    return plan.cuts if plan and len(plan.cuts) == len(pipeline.trainers) else ()


@lru_cache(maxsize=1024)  # every node asks again at each event
def _read(data: bytes, kind: type[Record]) -> Record | None:
    """Anyone can put any bytes on the chain, so a bad record is no error: it is passed over."""
    try:
        return decode(data, kind)
    except FormatError:
        return None
