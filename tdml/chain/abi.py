"""Compiled contracts, with eth_abi's values turned into TDML's.

Addresses are checksummed text, `bytes32` is a digest, an enum is its `StrEnum`, and a struct is a
dict with snake-case keys. Going in, a struct can also be a tuple or a record.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

from eth_abi.abi import decode, encode
from eth_abi.exceptions import EncodingError
from eth_utils.abi import collapse_if_tuple, function_abi_to_4byte_selector

from tdml.chain.connection import ChainError
from tdml.wallet import Address, checksummed

NOBODY = "0x" + "00" * 20
NO_DIGEST = "00" * 32

Enums = Mapping[str, Sequence[object]]
"""The members of each Solidity enum, in order."""

_READERS: dict[str, Callable[[Any], object]] = {
    "address": lambda number: checksummed(f"0x{number:040x}"),
    "bytes32": bytes.hex,
    # Anyone can put invalid UTF-8 in a string, and that must not stop a reader of the chain.
    "string": lambda raw: raw.decode(errors="replace"),
}


class Fields:
    """A list of ABI parameters. Every node decodes every event, so its readers are built once."""

    def __init__(self, parameters: Sequence[Any], enums: Enums) -> None:
        self.names = [_snake(each["name"]) for each in parameters]
        self._types = [collapse_if_tuple(each) for each in parameters]
        self._raw_types = [
            each.replace("string", "bytes").replace("address", "uint160") for each in self._types
        ]
        converters = [_converters(each, enums) for each in parameters]
        self._readers = dict(zip(self.names, (read for read, _ in converters), strict=True))
        self._writers = [write for _, write in converters]

    def encode(self, values: Sequence[object]) -> bytes:
        return encode(self._types, self.write(tuple(values)))

    def decode(self, data: bytes) -> dict[str, Any]:
        return self.read(decode(self._raw_types, data))

    def read(self, values: Sequence[object]) -> dict[str, Any]:
        pairs = zip(self._readers.items(), values, strict=True)
        return {name: read(value) for (name, read), value in pairs}

    def write(self, struct: object) -> list[object]:
        values = struct if isinstance(struct, tuple) else [getattr(struct, n) for n in self.names]
        return [write(value) for write, value in zip(self._writers, values, strict=True)]


class Function:
    def __init__(self, contract: str, entry: Any, enums: Enums) -> None:
        self.contract = contract
        self.name: str = entry["name"]
        self.selector = function_abi_to_4byte_selector(entry)
        self._inputs = Fields(entry["inputs"], enums)
        self._outputs = Fields(entry["outputs"], enums)

    def encode(self, arguments: Sequence[object]) -> bytes:
        try:
            return self.selector + self._inputs.encode(arguments)
        except (EncodingError, ValueError) as error:
            raise ChainError(f"Cannot send these values to `{self.name}`: {error}") from None

    def decode(self, data: bytes) -> Any:
        values = self._outputs.decode(data)
        return next(iter(values.values())) if len(values) == 1 else values


class Artifacts:
    """The contracts in a package's `artifacts` folder."""

    def __init__(self, package: str, enums: Enums) -> None:
        self.enums = enums
        self._compiled = {
            path.name.removesuffix(".json"): json.loads(path.read_bytes())
            for path in (files(package) / "artifacts").iterdir()
            if path.name.endswith(".json")
        }
        self._functions = {
            (contract, name): Function(contract, entry, enums)
            for contract in ("Jobs", "Registry")
            for name, entry in self.entries("function", contract).items()
        }

    def function(self, name: str, contracts: Sequence[str] = ("Jobs", "Registry")) -> Function:
        """From the first of `contracts` that has it."""
        for contract in contracts:
            if found := self._functions.get((contract, name)):
                return found
        raise ChainError(f"The contracts have no function `{name}`.")

    def entries(self, kind: str, *contracts: str) -> dict[str, Any]:
        """Each `function`, `event` or `error` of the contracts, by default of all."""
        every = (entry for c in contracts or self._compiled for entry in self._compiled[c]["abi"])
        return {entry["name"]: entry for entry in every if entry["type"] == kind}

    def linked_bytecode(self, contract: str, libraries: Mapping[str, Address]) -> bytes:
        code = self._compiled[contract]["bytecode"]
        for library, offsets in self._compiled[contract]["links"].items():
            for offset in offsets:
                code = code[: 2 * offset] + libraries[library][2:] + code[2 * offset + 40 :]
        return bytes.fromhex(code)


def _converters(parameter: Any, enums: Enums) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """From eth_abi's value to TDML's, and back."""
    kind = parameter["type"]
    if kind.endswith("]"):
        read, write = _converters({**parameter, "type": kind.rpartition("[")[0]}, enums)
        return lambda items: tuple(map(read, items)), lambda items: list(map(write, items))
    if kind == "tuple":
        struct = Fields(parameter["components"], enums)
        return struct.read, struct.write
    if members := enums.get(parameter["internalType"].removeprefix("enum ")):
        return members.__getitem__, members.index
    size = {"address": 20, "bytes32": 32}.get(kind)
    return _READERS.get(kind, lambda raw: raw), lambda given: _sized(size, given) if size else given


def _sized(size: int, value: str | bytes) -> bytes:
    raw = bytes.fromhex(value.removeprefix("0x")) if isinstance(value, str) else value
    if len(raw) != size:  # eth_abi would pad it.
        raise ValueError(f"expected {size} bytes, not {len(raw)}.")
    return raw


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])([A-Z])", r"_\1", name).lower().strip("_")
