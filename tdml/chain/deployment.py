"""One version of the contracts: its calls, its events and errors, and what each event changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any

import msgspec
from eth_abi.exceptions import DecodingError
from eth_utils.abi import event_abi_to_log_topic, function_abi_to_4byte_selector
from eth_utils.crypto import keccak

from tdml.chain.abi import Artifacts, Fields
from tdml.chain.connection import ChainError, Connection, Log, RevertError
from tdml.chain.jsonrpc.subscription import Topics
from tdml.chain.reading.tally import Tally
from tdml.chain.refusals import ContractError
from tdml.core import FormatError, Record
from tdml.protocol.state import Stamp
from tdml.wallet import Address


class Event(Record, frozen=True, kw_only=True):
    number: int = 0
    """Its place in its series, from 1. Version 1 does not number events."""

    @classmethod
    def from_abi(cls, values: dict[str, Any]) -> "Event":
        return msgspec.convert(values, cls)


@dataclass(frozen=True)
class Parameters:
    """What the owner chooses at deployment. Version 1 has none of these."""

    token: Address | None
    first_block: int
    previous: Address | None
    min_timeout: int
    panel_bond: int


@dataclass
class Deployment:
    """`events` has a record for each event, under its Solidity name, and `messages` has a template
    for each custom error. `apply(ledger, event, at)` changes a ledger."""

    artifacts: Artifacts
    deploy_order: Sequence[str]
    calls: type[Any]
    events: ModuleType
    messages: Mapping[str, str]
    apply: Callable[[Any, Event, Stamp], None]
    constructor_arguments: Callable[[str, Mapping[str, Address], Parameters], bytes] | None = None
    """For a contract, from those that were deployed before it."""
    tally: type[Tally] | None = None
    """How to tell whether logs are missing."""

    def __post_init__(self) -> None:
        declared, enums = self.artifacts.entries("event"), self.artifacts.enums
        self.kinds = {name: kind for name, kind in vars(self.events).items() if name in declared}
        self._decoders: dict[bytes, tuple[type[Event], Fields, Fields]] = {}
        for name, kind in self.kinds.items():
            inputs = declared[name]["inputs"]
            indexed = Fields([each for each in inputs if each["indexed"]], enums)
            plain = Fields([each for each in inputs if not each["indexed"]], enums)
            self._decoders[event_abi_to_log_topic(declared[name])] = (kind, indexed, plain)
        self._errors = {
            function_abi_to_4byte_selector(entry): (name, Fields(entry["inputs"], enums))
            for name, entry in self.artifacts.entries("error").items()
            if name in self.messages
        }

    def creation_code(
        self, name: str, deployed: Mapping[str, Address], chosen: Parameters
    ) -> bytes:
        code, arguments = self.artifacts.linked_bytecode(name, deployed), self.constructor_arguments
        return code + (arguments(name, deployed, chosen) if arguments else b"")

    def topic(self, event: str) -> bytes:
        return event_abi_to_log_topic(self.artifacts.entries("event")[event])

    def concerning(self, seat: Address) -> list[Topics]:
        """Filters for the logs that a seat must see at once: all but other seats' commitments."""
        committed = self.topic("Committed")
        others = self._decoders.keys() - {committed, self.topic("Delivered")}
        own = bytes.fromhex(seat[2:].zfill(64))
        indexed = self._decoders[committed][1].names
        return [[others], [[committed], *([own] if name == "seat" else None for name in indexed)]]

    def event_name(self, log: Log) -> str | None:
        known = self._decoders.get(log.topics[0]) if log.topics else None
        return known[0].__name__ if known else None

    def decode_event(self, log: Log) -> Event | None:
        """None for an event that the contracts do not define. The log's address is not checked."""
        if not log.topics or log.topics[0] not in self._decoders:
            return None
        kind, indexed, plain = self._decoders[log.topics[0]]
        try:
            return kind.from_abi(_decode_topics(indexed, log.topics[1:]) | plain.decode(log.data))
        except (DecodingError, IndexError, OverflowError, msgspec.ValidationError) as error:
            raise FormatError(
                f"Transaction {log.transaction} has a malformed {kind.__name__} event: {error}"
            ) from None

    def explain(self, call: str, error: RevertError) -> ContractError:
        try:
            name, fields = self._errors[error.data[:4]]
            details = fields.decode(error.data[4:])
        except (LookupError, DecodingError):
            cause = f"0x{error.data[:68].hex()}" if error.data else str(error)
            return ContractError(f"`{call}` reverted with no known reason: {cause}", error.data)
        reason = self.messages[name].format(**details)
        message = f"The contract refused `{call}` ({name}): {reason}."
        return ContractError(message, error.data, name, **details)


@lru_cache(maxsize=1024)  # a job's number and its seats come again in every round
def _decode_topics(indexed: Fields, topics: tuple[bytes, ...]) -> dict[str, Any]:
    return indexed.decode(b"".join(topics))


DEPLOYMENTS: dict[int, Deployment] = {}
"""By the answer of the jobs contract's `VERSION()`. `tdml.chain.contracts` lists them."""


def deployment_at(connection: Connection, address: Address) -> Deployment:
    try:
        answer = connection.call(address, keccak(b"VERSION()")[:4])
    except RevertError:
        answer = b""
    if len(answer) != 32:
        raise ChainError(
            f"There is no TDML jobs contract at {address} on chain {connection.chain_id}. "
            "Check the address, or run `tdml-node deploy`."
        )
    if (version := int.from_bytes(answer)) not in DEPLOYMENTS:
        raise ChainError(
            f"The contracts at {address} are version {version}, and this release of TDML knows "
            f"only version {' and '.join(map(str, DEPLOYMENTS))}. Upgrade TDML."
        )
    return DEPLOYMENTS[version]
