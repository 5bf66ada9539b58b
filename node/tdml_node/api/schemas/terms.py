"""What a client posts with a job."""

from tdml.core import Record
from tdml_node.api.schemas.common import Account, Hash, Text, Wei


class Terms(Record, frozen=True):
    """A job's money, deadlines and judges. Basis points (`bps`) are ten-thousandths."""

    validator: Account
    """The validator that the client chose."""
    standby: Account | None
    """A second validator, which takes over if the first is lost."""
    standby_fee: Wei
    """What the standby earns in a round."""
    panel_pool: Hash | None
    """If set, each appeal's panel is drawn from this pool's volunteers."""
    quorum: int
    """The pipelines with which a round can go on, or 0 if it waits for all."""
    late_share_bps: int
    """The part of a wage that work after the quorum earns."""
    metered_bps: int
    """The part of a wage that depends on usage."""
    round_interval_seconds: int
    """In a metered job, the least mean time between closes. Otherwise 0."""
    panel: list[Account]
    """The validators that the client named to hear appeals."""
    allow: list[Account]
    """Who may be hired. Empty means anyone."""
    spec: Hash
    """The digest of the job's full description, which only hired nodes can read."""
    model: Hash
    """The digest of the starting model."""
    pipelines: int
    """How many pipelines it hires at most. Each has one server."""
    max_trainers: int
    """The most trainers in one pipeline."""
    max_attempts: int
    """How often one round may fail."""
    servers_commit: bool
    """Whether servers sign commitments of their own."""
    bond: Wei
    """What each seat locks, and loses if it is convicted."""
    validator_bond: Wei
    """What the validator locks, and loses if it is convicted."""
    validator_fee: Wei
    """What the validator earns in a round."""
    pipeline_wage: Wei
    """The most that the seats of one pipeline can ask for a round, together."""
    server_share_bps: int
    """The server's part of `pipeline_wage`."""
    panel_fee: Wei
    """What a member of a panel earns for a vote."""
    appeal_bond: Wei
    """What an appellant puts up, and loses if the validator was right."""
    hire_timeout_seconds: int
    """The time to accept the job, and then to open each round."""
    round_timeout_seconds: int
    """The time that seats have to commit their work."""
    judge_timeout_seconds: int
    """The time that the validator has to close a sealed round."""
    challenge_timeout_seconds: int
    """The time that a seat has to answer a challenge."""
    appeal_window_seconds: int
    """How long after the job's end an appeal can be filed."""
    hearing_timeout_seconds: int
    """The time that a panel has to vote."""


class Service(Record, frozen=True):
    """A service's pipelines are replicas, and its rounds windows. An open window is `judging`."""

    window_seconds: int
    """The length of a window, which ends in one payment."""
    rows_per_window: int
    """The most rows that one replica is paid for in a window."""
    replicas: int
    """How many replicas its owner wanted at first."""


class Gradient(Record, frozen=True):
    """How a job in gradient mode takes its steps."""

    trainers: int
    """How many trainers compute gradients, each on the whole model."""
    replicas: int
    """How many parameter servers hold each parameter."""
    synchronous: bool
    """Whether each step waits for the trainers' gradients."""
    backup_workers: int
    """How many trainers a synchronous step does not wait for."""
    max_staleness: int | None
    """The job's bound on how many steps a trainer may lag, if it has one."""
    coding: Text | None
    """The gradient code, as `family:scheme:m`."""


class Notice(Record, frozen=True):
    """What the client says of its job. A field that the job's mode does not use has a default."""

    stages: int | None
    """The stages of each pipeline, or null for the fewest that fit."""
    memory_bytes: int
    """The least memory that a trainer needs, or 0 if that depends on the stages."""
    arithmetic: str
    """`native`, `portable` or `portable-fast`."""
    replay: str
    """`exact`, or `screen` if replays are compared to a tolerance and never slash."""
    audit: str
    """What an audit draws: `segments` or `rounds`."""
    audit_rate: float
    """The share of the work that is replayed."""
    aggregator: Text
    """How updates are combined. Only for `local-steps` and `federated`."""
    top_k: int
    """The most updates that the aggregator keeps. Only for `local-steps` and `federated`."""
    outer_momentum: float
    """The outer optimizer's momentum, if the client set one."""
    execution_version: int
    """The version of the rules that decide the job's bits."""
    patience: int | None
    """Rounds without a lower loss, after which the job is complete."""
    dataset: Text | None
    """The name of the members' own rows, in a federated job."""
    epsilon: float | None
    """The most of each member's privacy budget that the job spends."""
    delta: float | None
    """The delta at which `epsilon` holds."""
    gradient: Gradient | None
    """Null outside gradient mode, and in execution version 1."""
