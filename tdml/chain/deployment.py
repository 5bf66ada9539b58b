"""One version of the contracts: its calls, its events and errors, and what each event changes."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import msgspec
from eth_abi.exceptions import DecodingError
from eth_utils.abi import event_abi_to_log_topic, function_abi_to_4byte_selector

from tdml.chain.abi import Artifacts, Fields
from tdml.chain.connection import Log, RevertError
from tdml.chain.refusals import ContractError
from tdml.errors import FormatError
from tdml.protocol.state import Stamp
from tdml.records import Record


class Event(Record, frozen=True):
    @classmethod
    def from_abi(cls, values: dict[str, Any]) -> "Event":
        return msgspec.convert(values, cls)


class Deployment:
    """`events` has a record for each event, under its Solidity name, and `messages` has a template
    for each custom error. `apply(ledger, event, at)` changes a ledger."""

    def __init__(
        self,
        artifacts: Artifacts,
        deploy_order: Sequence[str],
        calls: type,
        events: ModuleType,
        messages: Mapping[str, str],
        apply: Callable[[Any, Event, Stamp], None],
    ) -> None:
        self.artifacts = artifacts
        self.deploy_order = deploy_order
        self.calls = calls
        self.apply = apply
        declared, enums = artifacts.entries("event"), artifacts.enums
        self.events = {name: kind for name, kind in vars(events).items() if name in declared}
        self._decoders: dict[bytes, tuple[type[Event], Fields, Fields]] = {}
        for name, kind in self.events.items():
            inputs = declared[name]["inputs"]
            indexed = Fields([each for each in inputs if each["indexed"]], enums)
            plain = Fields([each for each in inputs if not each["indexed"]], enums)
            self._decoders[event_abi_to_log_topic(declared[name])] = (kind, indexed, plain)
        self._messages = messages
        self._errors = {
            function_abi_to_4byte_selector(entry): (name, Fields(entry["inputs"], enums))
            for name, entry in artifacts.entries("error").items()
            if name in messages
        }

    def decode_event(self, log: Log) -> Event | None:
        """None for an event that the contracts do not define. The log's address is not checked."""
        if not log.topics or log.topics[0] not in self._decoders:
            return None
        kind, indexed, plain = self._decoders[log.topics[0]]
        try:
            return kind.from_abi(indexed.decode(b"".join(log.topics[1:])) | plain.decode(log.data))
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
        reason = self._messages[name].format(**details)
        message = f"The contract refused `{call}` ({name}): {reason}."
        return ContractError(message, error.data, name, details)
