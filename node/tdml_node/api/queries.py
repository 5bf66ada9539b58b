"""What each route accepts. A misspelt filter is refused, since ignoring it would return more."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tdml.protocol.state import JobStatus
from tdml.protocol.terms import Role
from tdml.wallet import parse_address
from tdml_node.api.entries import KINDS
from tdml_node.api.schemas import RewardStatus

MAX_LIMIT = 500
MAX_JOB = 2**53 - 1

ADDRESS = r"^\s*(0[xX])?[0-9a-fA-F]{40}\s*$"
ENTRY_ID = "^[0-9]{1,11}-[0-9]{1,7}-[0-9a-f]{8}$"
_TRANSACTION = r"^\s*(0[xX])?[0-9a-fA-F]{64}\s*$"
_PLACE = "^[0-9]{1,15}$"
_TWO_PLACES = "^[0-9]{1,15}-[0-9]{1,4}$"

_A_CURSOR = "give a `next_cursor` from this route"
PATTERN_HINTS = {
    ADDRESS: "give 0x and 40 hex digits, or search for a part with `q`",
    ENTRY_ID: "give the `id` of a ledger entry",
    _TRANSACTION: "give 0x and 64 hex digits, or search for a part with `q`",
    _PLACE: _A_CURSOR,
    _TWO_PLACES: _A_CURSOR,
}

AnyAddress = Annotated[str, Field(pattern=ADDRESS), AfterValidator(parse_address)]
Contract = Annotated[
    AnyAddress | None,
    Field(description="Only this deployment's jobs. After an upgrade two can share a number."),
]
Transaction = Annotated[
    str, Field(pattern=_TRANSACTION), AfterValidator(lambda text: "0x" + text.strip()[-64:].lower())
]
JobId = Annotated[int, Field(ge=1, le=MAX_JOB)]
Order = Literal["asc", "desc"]

_CURSOR = "The `next_cursor` of the page before."
_ORDER = "`asc` for oldest first, `desc` for newest first."


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Paged(_Query):
    limit: int = Field(100, ge=1, le=MAX_LIMIT, description="The most items in the page.")


class Searched(_Paged):
    q: str = Field(
        "",
        max_length=2000,
        description=(
            "A search: an address or a part of one, a job's number, or a transaction's hash or its "
            "start. Jobs are also found by name. Letter case, `0x` and spaces do not matter. "
            "With commas between several, any may match."
        ),
    )


class DeploymentQuery(_Query):
    contract: Contract = None


class JobsQuery(Searched, DeploymentQuery):
    cursor: str | None = Field(None, pattern=_PLACE, description=_CURSOR)
    status: JobStatus | None = Field(None, description="Jobs that have this status.")
    client: AnyAddress | None = Field(None, description="Jobs that this address posted.")
    validator: AnyAddress | None = Field(None, description="Jobs that name this validator.")


class RoundsQuery(_Paged, DeploymentQuery):
    cursor: str | None = Field(None, pattern=_PLACE, description=_CURSOR)
    order: Order = Field("asc", description=_ORDER)
    round: int | None = Field(None, ge=1, description="Only the attempts at this round.")
    offset: int = Field(0, ge=0, description="Leave out this many of the job's first attempts.")


class LossesQuery(DeploymentQuery):
    points: int = Field(500, ge=2, le=5000, description="Longer curves are thinned evenly.")


class NodesQuery(Searched):
    cursor: str | None = Field(None, pattern=_PLACE, description=_CURSOR)
    role: Role | None = Field(None, description="Nodes that have this role.")


class RewardsQuery(Searched, DeploymentQuery):
    cursor: str | None = Field(None, pattern=_TWO_PLACES, description=_CURSOR)
    job: JobId | None = Field(None, description="Only the lines of this job.")
    address: AnyAddress | None = Field(None, description="Its lines. In any letter case.")
    status: RewardStatus | None = Field(None, description="Lines that have this status.")


Kind = StrEnum("Kind", {kind: kind for kind in KINDS})  # type: ignore[misc]


class _EntryFilters(_Query):
    job: JobId | None = Field(None, description="Entries that concern this job.")
    kind: Kind | None = Field(None, description="The event's name in the contracts.")
    address: AnyAddress | None = Field(None, description="Entries that name this address.")


class LedgerQuery(_EntryFilters, Searched):
    transaction: Transaction | None = Field(None, description="Its hash.")
    cursor: str | None = Field(None, pattern=ENTRY_ID, description="The `id` to go on from.")
    order: Order = Field("desc", description=_ORDER)


class StreamQuery(_EntryFilters):
    cursor: str | None = Field(
        None, pattern=ENTRY_ID, description="The `id` to go on from. By default, the present."
    )
