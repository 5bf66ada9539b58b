"""Reads the parameters of JSON-RPC methods."""

import re
from functools import lru_cache
from typing import Any

import msgspec
from eth.vm.forks.london.transactions import UnsignedDynamicFeeTransaction
from eth.vm.spoof import SpoofTransaction
from eth_typing import Address

from tdml.chain.dev import DEV_CHAIN_ID, DEV_GAS_LIMIT
from tdml_node.devchain.database import StoredLog
from tdml_node.devchain.transactions import Transaction


class LogFilter:
    """The `address` and `topics` of a query. Call it to learn whether a log matches."""

    def __init__(self, query: Any) -> None:
        self._addresses = _choices(dict(query).get("address"), 20)
        self._topics = [_choices(topic, 32) for topic in dict(query).get("topics") or ()]

    def __call__(self, log: StoredLog) -> bool:
        if self._addresses and log.address not in self._addresses:
            return False
        topics = _topics_of(log.entry) if self._topics else ()
        return len(topics) >= len(self._topics) and all(
            not choices or topic in choices
            for topic, choices in zip(topics, self._topics, strict=False)
        )


@lru_cache(maxsize=64)  # every subscriber asks of the same new logs
def _topics_of(entry: bytes) -> tuple[bytes, ...]:
    return tuple(map(as_bytes, msgspec.json.decode(entry)["topics"]))


def as_call(fields: Any) -> Transaction:
    """A call pays no fee, so its prices are ignored."""
    given = {name: value for name, value in dict(fields).items() if value is not None}
    gas = min(as_number(given.get("gas", 0)) or DEV_GAS_LIMIT, DEV_GAS_LIMIT)
    to = as_address(given["to"]) if "to" in given else b""
    value = as_number(given.get("value", 0))
    data = as_bytes(given.get("input") or given.get("data") or "0x")
    access = [
        (as_address(entry["address"]), [as_number(slot) for slot in entry["storageKeys"]])
        for entry in given.get("accessList", ())
    ]
    call = UnsignedDynamicFeeTransaction(DEV_CHAIN_ID, 0, 0, 0, gas, to, value, data, access)
    return SpoofTransaction(call, from_=as_address(given.get("from", "0x" + "00" * 20)))


def as_bytes(text: Any, size: int | None = None) -> bytes:
    if not isinstance(text, str) or not text.startswith("0x"):
        raise ValueError("expected 0x and hex digits")
    data = bytes.fromhex(text[2:])
    if size is not None and len(data) != size:
        raise ValueError(f"expected {size} bytes, got {len(data)}")
    return data


def as_address(text: Any) -> Address:
    return Address(as_bytes(text, 20))


def as_number(value: Any) -> int:
    if isinstance(value, str) and re.fullmatch("0x[0-9a-fA-F]{1,64}", value):
        return int(value, 16)
    if type(value) is int and 0 <= value < 2**256:
        return value
    raise ValueError("expected a number from 0 to 2**256 - 1, in hex")


def _choices(value: Any, size: int) -> set[bytes]:
    listed = [] if value is None else value if isinstance(value, list) else [value]
    return {as_bytes(choice, size) for choice in listed}
