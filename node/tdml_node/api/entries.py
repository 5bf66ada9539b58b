"""An event as a row of the index, and as an entry of the ledger."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from tdml.chain.abi import NOBODY
from tdml.chain.connection import Log
from tdml.chain.contracts import DEPLOYMENTS, decode_event
from tdml.chain.deployment import Event
from tdml.chain.v1 import events
from tdml.chain.v1.transitions import set_bits
from tdml.chain.v2 import events as v2
from tdml.chain.v2 import late_work
from tdml.core import FormatError
from tdml.protocol.state import JobState, Stamp
from tdml.wallet import Address
from tdml_node.api import schemas
from tdml_node.api.path_prefix import link
from tdml_node.api.store import Row

KINDS = tuple({name: None for each in DEPLOYMENTS.values() for name in each.kinds})

_WEI_FIELDS = {"amount", "balance", "budget", "locked", "refund", "reserve", "stake"}
_WEI_FIELDS |= {"wage", "wages", "wage_restored", "pipeline_wage"}
_WEI_FIELDS |= {"bond", "appeal_bond", "validator_bond", "fee", "panel_fee", "validator_fee"}
_WEI_FIELDS |= {"amounts", "ask", "compensation", "credit", "slashed", "standby_fee", "wage_voided"}
# Found by name and not by shape, since a user's text may look like an address.
_ADDRESS_FIELDS = {"node", "nodes", "to", "client", "validator", "panel", "server", "trainers"}
_ADDRESS_FIELDS |= {"seat", "author", "account", "appellant", "subject", "voter"}
_ADDRESS_FIELDS |= {"standby", "seats", "members", "payer", "loser", "forger", "jobs"}
_OF_AN_ATTEMPT = (
    events.RoundOpened,
    events.Committed,
    events.Equivocated,
    events.Delivered,
    events.RoundSealed,
    events.Challenged,
    events.Answered,
    events.RoundClosed,
    events.WagePaid,
    v2.DeadlineExtended,
    v2.AttemptDropped,
    v2.QuorumReached,
)
_OF_AN_APPEAL = (
    events.AppealFiled,
    events.Voted,
    events.AppealResolved,
    v2.PanelConvened,
    v2.VoteCommitted,
    v2.AppealResolved,
)


def row_of(log: Log, event: Event, jobs: Mapping[int, JobState]) -> Row:
    """`jobs` is the state just after the event."""
    if not isinstance(event, events.JobEvent):
        return Row(log, type(event).__name__, None, None)
    job, round = jobs[event.job], None
    if isinstance(event, v2.LateWorkClosed | v2.LateWorkDropped):
        round = job.late_history[-1].round
    elif work := late_work.concerned(event, job):
        round = work.round
    elif isinstance(event, _OF_AN_ATTEMPT):
        round = (job.current or job.history[-1]).round
    elif isinstance(event, _OF_AN_APPEAL):
        round = job.appeals[event.appeal - 1].round or None
    return Row(log, type(event).__name__, job.id, round)


def addresses_in(event: Event) -> list[Address]:
    return list(dict.fromkeys(_addresses("", event)))


def entry_id(log: Log) -> str:
    """Holds part of the block's hash, so that an id from an abandoned branch is known as one."""
    return f"{log.block}-{log.index}-{log.block_hash[2:10]}"


def entry(row: Row, words: schemas.Words | None = None) -> schemas.Entry:
    log = row.log
    event = decode_event(log)
    if event is None:
        raise FormatError(f"The index holds an unknown event, {row.kind}. Delete it to rebuild it.")
    return schemas.Entry(
        id=entry_id(log),
        contract=log.address,
        kind=row.kind,
        job=row.job,
        round=row.round,
        words=words,
        addresses=addresses_in(event),
        details=_details(event),
        source=source(Stamp(log.block, log.timestamp, log.transaction)),
    )


def source(at: Stamp) -> schemas.Source:
    path = link(f"/v1/ledger?transaction={at.transaction}")
    return schemas.Source(at.block, at.timestamp, at.transaction, path)


def _addresses(name: str, value: object) -> Iterator[Address]:
    if isinstance(value, Struct):
        for field, item in asdict(value).items():
            yield from _addresses(field, item)
    elif isinstance(value, tuple):
        for item in value:
            yield from _addresses(name, item)
    elif name in _ADDRESS_FIELDS and isinstance(value, str) and value != NOBODY:
        yield value


def _details(event: Event) -> dict[str, Any]:
    details: dict[str, Any] = as_json("", event)
    details.pop("job", None)
    if not event.number:
        del details["number"]
    # These two take 64 bits, which JavaScript's numbers would round.
    if isinstance(event, events.RoundOpened):
        details["pipelines"] = list(set_bits(event.pipelines))
    elif isinstance(event, events.RoundClosed):
        del details["outcome"]["loss_bits"]
        details["outcome"]["loss"] = event.outcome.loss
    return details


def as_json(name: str, value: object) -> Any:
    """The value of a field called `name`, with wei as text and a stamp as its source."""
    if isinstance(value, Stamp):
        return source(value)
    if isinstance(value, Struct):
        return {field: as_json(field, item) for field, item in asdict(value).items()}
    if isinstance(value, tuple):
        return [as_json(name, item) for item in value]
    if isinstance(value, bytes):
        return "0x" + value.hex()
    if name in _ADDRESS_FIELDS and value == NOBODY:
        return None
    return str(value) if name in _WEI_FIELDS and type(value) is int else value
