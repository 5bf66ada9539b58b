"""A job, as the API gives it."""

from typing import Literal

from tdml.core import Record
from tdml.protocol.state import EndReason, JobStatus
from tdml.protocol.terms import Role, Ruling, Verdict
from tdml_node.api.schemas.common import Account, Hash, Source, Text, Time, Wei

RoundStatus = Literal["training", "judging", "advanced", "failed", "cut-short"]


class Service(Record, frozen=True):
    """A service's pipelines are replicas, and its rounds windows. An open window is `judging`.

    `replicas` is how many it began by wanting, and `rows_per_window` the most that one is paid for.
    """

    window_seconds: int
    rows_per_window: int
    replicas: int


class Job(Record, frozen=True):
    """`name` is null if the job's notice cannot be read. `loss` is the current model's.

    `validator` is the one that runs the job now, which can be its standby. `stopping` is why a
    job that still runs will end with its open round. If it is `hiring`, it waits for late work.
    `service` is null unless the job serves a model.
    """

    id: int
    contract: Account
    contracts_version: int
    name: Text | None
    service: Service | None
    status: JobStatus
    end_reason: EndReason | None
    stopping: EndReason | None
    client: Account
    validator: Account
    rounds: int
    rounds_done: int
    loss: float | None
    budget: Wei
    convicted: list[Account]
    posted: Source
    updated: Source


class Terms(Record, frozen=True):
    """What the client posted. An empty `allow` means that anyone may be hired.

    With a `panel_pool`, each appeal's panel is drawn. A seat is paid what it asked, at most its
    share of `pipeline_wage`. A `quorum` of 0 means that each round waits for all pipelines.
    """

    validator: Account
    standby: Account | None
    standby_fee: Wei
    panel_pool: Hash | None
    quorum: int
    late_share_bps: int
    metered_bps: int
    panel: list[Account]
    allow: list[Account]
    spec: Hash
    model: Hash
    pipelines: int
    max_trainers: int
    max_attempts: int
    servers_commit: bool
    bond: Wei
    validator_bond: Wei
    validator_fee: Wei
    pipeline_wage: Wei
    server_share_bps: int
    panel_fee: Wei
    appeal_bond: Wei
    hire_timeout_seconds: int
    round_timeout_seconds: int
    judge_timeout_seconds: int
    challenge_timeout_seconds: int
    appeal_window_seconds: int
    hearing_timeout_seconds: int


class Notice(Record, frozen=True):
    """What the client says of its job. `stages` is null for the fewest that fit."""

    stages: int | None
    memory_bytes: int
    arithmetic: str
    replay: str
    audit: str
    audit_rate: float
    aggregator: Text
    top_k: int
    outer_momentum: float


class Stage(Record, frozen=True):
    """`trainer` is null for a vacancy. `share_bps` is its part of the trainers' wage."""

    stage: int
    trainer: Account | None
    device: Text | None
    share_bps: int


class Pipeline(Record, frozen=True):
    """`hiring` means that the server has asked for trainers."""

    pipeline: int
    server: Account | None
    hiring: bool
    stages: list[Stage]


class Applicant(Record, frozen=True):
    address: Account
    role: Role


class Remark(Record, frozen=True):
    """An announcement by `address`, or the reason that it was dismissed."""

    address: Account
    text: Text
    source: Source


class Appeal(Record, frozen=True):
    """`subject` is the seat whose verdict is disputed, or null for the round's aggregate.

    With `round` 0, the client demands its model. `panel` is empty until it is drawn.
    """

    id: int
    appellant: Account
    round: int
    attempt: int
    subject: Account | None
    bond: Wei
    deadline: Time
    panel: list[Account]
    votes: dict[str, Ruling]
    ruling: Ruling | None
    wage_restored: Wei
    filed: Source
    resolved: Source | None


class JobDetail(Job, frozen=True):
    """`payouts`, `slashed` and `refund` are complete at settlement.

    `payouts` come from the budget, and `compensation` from bonds.

    `waiting` is the latest announcement, while the job has opened no round since it was made.
    `announcements` holds the latest 100, and the ledger has them all.
    """

    model: Hash
    deadline: Time | None
    reserve: Wei
    terms: Terms
    notice: Notice | None
    pipelines: list[Pipeline]
    applicants: list[Applicant]
    waiting: Remark | None
    announcements: list[Remark]
    dismissals: list[Remark]
    appeals: list[Appeal]
    end_note: Text
    payouts: dict[str, Wei]
    compensation: dict[str, Wei]
    slashed: dict[str, Wei]
    refund: Wei | None
    accepted: Source | None
    taken_over: Source | None
    ended: Source | None
    settled: Source | None


class Challenge(Record, frozen=True):
    """The validator's demand that a seat open some segments. `answer` is null until it does."""

    segments: int
    deadline: Time
    answer: Hash | None
    source: Source


class Seat(Record, frozen=True):
    """One node's part in an attempt. A server has no `stage`. An appeal can undo `verdict`.

    One that is `late` was left behind by the quorum, and gets its verdict after the others.
    A seat with no verdict is `pending`, unless its work was dropped and will never get one.
    """

    address: Account
    role: Role
    pipeline: int
    stage: int | None
    late: bool
    pending: bool
    committed: bool
    equivocated: bool
    update: Hash | None
    verdict: Verdict | None
    reason: str | None
    reason_code: int | None
    wage: Wei
    challenge: Challenge | None
    appeals: list[Appeal]


class Rollback(Record, frozen=True):
    """The model went back to the start of `round`, which `seat` had forged."""

    round: int
    seat: Account


class Round(Record, frozen=True):
    """One attempt at a round. `failed` did not advance the model; `cut-short` was never judged.

    One that is `undone` is no part of the model, since a `rollback` went back to before it.
    """

    round: int
    attempt: int
    status: RoundStatus
    undone: bool
    rollback: Rollback | None
    loss: float | None
    start_model: Hash
    model: Hash | None
    report: Hash | None
    seats: list[Seat]
    opened: Source
    sealed: Source | None
    closed: Source | None


class Loss(Record, frozen=True):
    """The validation loss after a round."""

    round: int
    loss: float
    source: Source
