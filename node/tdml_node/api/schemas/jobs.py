"""A job, in brief and in full."""

from tdml.core import Record
from tdml.protocol.state import EndReason, JobStatus
from tdml.protocol.summary.modes import JobMode
from tdml.protocol.terms import Role
from tdml_node.api.schemas.appeals import Appeal, Penalty
from tdml_node.api.schemas.common import Account, Hash, Source, Text, Time, Wei
from tdml_node.api.schemas.terms import Notice, Service, Terms


class Words(Record, frozen=True):
    """What a job's mode calls things. The API's field names are the same in every mode."""

    round: str
    """`round`, or `window` in a service."""
    pipeline: str
    """`pipeline`, `group`, `member` or `replica`."""
    server: str
    """`server`, or `parameter server` in gradient mode."""
    trainer: str
    """`trainer`, or `member` in a federated job."""
    update: str | None
    """What a seat commits to, such as `update` or `results`. Null in a service."""
    trains: bool
    """Whether its rounds change a model, and report a loss."""
    staged: bool
    """Whether a pipeline's trainers each run a stage, and not all the whole model."""


class Job(Record, frozen=True):
    """A job in brief."""

    id: int
    """Its number in its deployment."""
    contract: Account
    """The jobs contract of that deployment."""
    contracts_version: int
    """The version of those contracts."""
    name: Text | None
    """Null if the job's notice cannot be read."""
    mode: JobMode
    """If it is `unknown`, the job's own route gives the reason in `mode_note`."""
    mode_title: str
    """The mode with its kind, such as `asynchronous gradient mode`."""
    words: Words
    """What that mode calls things."""
    service: Service | None
    """Null unless the job serves a model."""
    status: JobStatus
    """The contracts' own state. It is `hiring` whenever no round is open."""
    state: str
    """Where it stands, in words for people, such as `between rounds` or `cancelled`."""
    end_reason: EndReason | None
    """Null while it runs."""
    stopping: EndReason | None
    """Why a job that still runs will end with its open round, or its late work."""
    client: Account
    """Who posted it."""
    validator: Account
    """The validator that runs it now, which can be its standby."""
    rounds: int
    """The rounds that its terms ask for."""
    rounds_done: int
    """The rounds that have succeeded, and were not undone."""
    loss: float | None
    """The current model's validation loss."""
    budget: Wei
    """What the client put in escrow."""
    convicted: list[Account]
    """Whose convictions stand now."""
    posted: Source
    """Its posting."""
    updated: Source
    """Its latest event."""


class Pay(Record, frozen=True):
    """What a seat is paid for a whole round."""

    wage: Wei
    """Its ask, for its share of the work. In contracts of version 1 that is always the cap."""
    cap: Wei
    """The most that the terms let it ask."""


class Stage(Record, frozen=True):
    """A trainer's place in a pipeline. Only some modes cut the model into stages."""

    stage: int
    """Its place among the pipeline's trainers, from 0."""
    label: str
    """That place in the words of the job's mode."""
    trainer: Account | None
    """Null for a vacancy."""
    device: Text | None
    """What the trainer says that it computes on."""
    share_bps: int
    """Its part of the trainers' wage, in ten-thousandths."""
    pay: Pay | None
    """Null for a vacancy."""


class Pipeline(Record, frozen=True):
    """A server and the trainers that it hired."""

    pipeline: int
    """Its number, from 0."""
    server: Account | None
    """Null for a vacancy."""
    server_pay: Pay | None
    """Null for a vacancy."""
    hiring: bool
    """Whether the server has asked for trainers, and the job can still take them."""
    stages: list[Stage]
    """Its trainers' places. Empty until it is first staffed."""


class Applicant(Record, frozen=True):
    """A node that applied, and was not hired."""

    address: Account
    """The node."""
    role: Role
    """The role that it applied in."""
    ask: Wei | None
    """What it asks for a round, with a whole share. Null in contracts of version 1."""


class Remark(Record, frozen=True):
    """An announcement, or the reason for a dismissal."""

    address: Account
    """Who announced it, or was dismissed."""
    text: Text
    """The words."""
    source: Source
    """Where they were said."""


class Undoing(Record, frozen=True):
    """Rounds that a rollback undid, since the model held forged work."""

    first_round: int
    """The forged round."""
    last_round: int
    """The last that had been built on it."""
    forger: Account
    """The seat that was convicted of it."""
    payer: Account
    """Whose bond pays: the forger's or, if it was cleared on appeal, the validator's."""
    credit: Wei
    """What that bond pays of the undone rounds. The budget pays any rest."""
    source: Source
    """The rollback."""


class JobDetail(Job, frozen=True):
    """A job in full."""

    mode_note: Text | None
    """Why its mode is `unknown`."""
    state_note: str | None
    """Why it ended short of its last round, or is about to."""
    settings: dict[str, Text]
    """By label, those of its notice's settings that mean something in its mode, in words."""
    extends: int | None
    """The earlier job that this one goes on from, by the client's word."""
    model: Hash
    """The digest of the current model."""
    deadline: Time | None
    """For its next step or, once it has ended, for appeals. Null once it is settled."""
    deadline_extensions: int
    """How often the validator has taken more time to judge a round."""
    attempts: int
    """How many attempts at rounds it has had."""
    late_work: int
    """How often the quorum went on without a pipeline."""
    cost: Wei
    """What its budget has paid or, until settlement, what it owes as things stand."""
    reserve: Wei
    """The part of the budget that nothing has a claim on yet."""
    terms: Terms
    """As the client posted them."""
    notice: Notice | None
    """Null if it cannot be read."""
    pipelines: list[Pipeline]
    """Who sits where now, or sat there at the end."""
    applicants: list[Applicant]
    """In order of application."""
    waiting: Remark | None
    """The latest announcement, while the job has opened no round since it was made."""
    announcements: list[Remark]
    """The latest 100. The ledger has them all."""
    dismissals: list[Remark]
    """The seats that were dismissed, with the reason."""
    appeals: list[Appeal]
    """In order of filing."""
    penalties: list[Penalty]
    """One for each address whose bond is or was at stake, those that stand first."""
    rollbacks: list[Undoing]
    """Earliest first."""
    end_note: Text
    """The validator's words, if it declined the job or gave it up."""
    payouts: dict[str, Wei]
    """By address, what the budget paid at settlement."""
    compensation: dict[str, Wei]
    """By address, what the bonds of others have paid. Complete at settlement."""
    slashed: dict[str, Wei]
    """By address, what its bond has lost. Complete at settlement."""
    refund: Wei | None
    """What went back to the client. Null until settlement."""
    accepted: Source | None
    """The validator's acceptance."""
    taken_over: Source | None
    """The standby's takeover."""
    ended: Source | None
    """The end of its rounds."""
    settled: Source | None
    """Its settlement, which pays everyone."""
