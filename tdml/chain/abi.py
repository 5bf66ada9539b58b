"""The compiled contracts, and the translation between their values and Python's.

Addresses are checksummed text, `bytes32` is a digest, an enum is its `StrEnum`, and a struct is a
dict with snake-case keys. Going in, a struct can also be a tuple or a record.
"""

import json
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cache
from importlib.resources import files
from typing import Any

from eth_abi.abi import encode
from eth_abi.exceptions import EncodingError
from eth_hash.auto import keccak

from tdml.chain import abi_reading
from tdml.chain.abi_reading import Layout
from tdml.chain.connection import ChainError
from tdml.protocol.state import EndReason, JobStatus
from tdml.protocol.terms import Role, Ruling, Verdict
from tdml.wallet import Address

DEPLOY_ORDER = ("Lifecycle", "Hiring", "Rounds", "Judging", "Appeals", "Jobs")
"""Each links to some before it. `Jobs` creates the registry."""

NOBODY = "0x" + "00" * 20

_ENUMS: dict[str, Sequence[StrEnum | None]] = {
    "Role": list(Role),
    "Verdict": list(Verdict),
    "Ruling": list(Ruling),
    "Status": list(JobStatus),
    "EndReason": [*EndReason, None],
}

_Parameter = Mapping[str, Any]


class Fields:
    """A list of ABI parameters."""

    def __init__(self, parameters: Sequence[_Parameter]) -> None:
        self._parameters = parameters
        self.names = [_snake(parameter["name"]) for parameter in parameters]
        self.types = [_type(parameter) for parameter in parameters]
        self.layout = abi_reading.struct(zip(self.names, map(_layout, parameters), strict=True))

    def encode(self, values: Sequence[object]) -> bytes:
        pairs = zip(self._parameters, values, strict=True)
        return encode(self.types, [_write(parameter, value) for parameter, value in pairs])

    def decode(self, data: bytes) -> dict[str, Any]:
        values: dict[str, Any] = self.layout.read(data, 0)
        return values


class Function:
    def __init__(self, contract: str, entry: Mapping[str, Any]) -> None:
        self.contract = contract
        self._name = entry["name"]
        self._selector = signature_hash(entry)[:4]
        self._inputs = Fields(entry["inputs"])
        self._outputs = Fields(entry["outputs"])

    def encode(self, arguments: Sequence[object]) -> bytes:
        try:
            return self._selector + self._inputs.encode(arguments)
        except (EncodingError, ValueError) as error:
            raise ChainError(f"Cannot send these values to `{self._name}`: {error}") from None

    def decode(self, data: bytes) -> Any:
        values = self._outputs.decode(data)
        return next(iter(values.values())) if len(values) == 1 else values


@cache
def function(name: str, contracts: tuple[str, ...] = ("Jobs", "Registry")) -> Function:
    """From the first of `contracts` that has it."""
    for contract in contracts:
        for entry in _artifact(contract)["abi"]:
            if entry["type"] == "function" and entry["name"] == name:
                return Function(contract, entry)
    raise ChainError(f"The contracts have no function `{name}`.")


def entries(kind: str) -> dict[str, Mapping[str, Any]]:
    """Every `event` or `error` of the deployment, by name."""
    return {
        entry["name"]: entry
        for contract in ("Registry", *DEPLOY_ORDER)
        for entry in _artifact(contract)["abi"]
        if entry["type"] == kind
    }


def signature_hash(entry: Mapping[str, Any]) -> bytes:
    return keccak(f"{entry['name']}({','.join(map(_type, entry['inputs']))})".encode())


def linked_bytecode(contract: str, libraries: Mapping[str, Address]) -> bytes:
    artifact = _artifact(contract)
    code = artifact["bytecode"]
    for library, offsets in artifact["links"].items():
        for offset in offsets:
            code = code[: 2 * offset] + libraries[library][2:] + code[2 * offset + 40 :]
    return bytes.fromhex(code)


@cache
def _artifact(contract: str) -> Any:
    return json.loads((files("tdml.chain") / "artifacts" / f"{contract}.json").read_bytes())


@cache
def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])([A-Z])", r"_\1", name).lower().strip("_")


def _type(parameter: _Parameter) -> str:
    kind: str = parameter["type"]
    if kind.startswith("tuple"):
        return f"({','.join(map(_type, parameter['components']))}){kind.removeprefix('tuple')}"
    return kind


def _element(parameter: _Parameter) -> _Parameter | None:
    """The parameter for one item, if this is an array."""
    kind, bracket, _ = parameter["type"].rpartition("[")
    return {**parameter, "type": kind} if bracket else None


def _members(parameter: _Parameter) -> Sequence[StrEnum | None] | None:
    return _ENUMS.get(parameter["internalType"].removeprefix("enum "))


def _layout(parameter: _Parameter) -> Layout:
    if element := _element(parameter):
        count = parameter["type"].rpartition("[")[2].removesuffix("]")
        return abi_reading.array(_layout(element), int(count) if count else None)
    if members := _members(parameter):
        return abi_reading.word(lambda raw: members[int.from_bytes(raw)])
    if parameter["type"] == "tuple":
        return Fields(parameter["components"]).layout
    return abi_reading.SCALARS[re.sub(r"(?<=int)\d+", "", parameter["type"])]


def _write(parameter: _Parameter, value: Any) -> object:
    if element := _element(parameter):
        return [_write(element, item) for item in value]
    if members := _members(parameter):
        return members.index(value)
    match parameter["type"]:
        case "tuple":
            fields = parameter["components"]
            if not isinstance(value, tuple):
                value = [getattr(value, _snake(field["name"])) for field in fields]
            return [_write(field, item) for field, item in zip(fields, value, strict=True)]
        case "address":
            return _exactly(20, bytes.fromhex(value.removeprefix("0x")))
        case "bytes32":
            return _exactly(32, bytes.fromhex(value) if isinstance(value, str) else value)
        case _:
            return value


def _exactly(size: int, value: bytes) -> bytes:
    if len(value) != size:  # eth_abi would pad it.
        raise ValueError(f"expected {size} bytes, not {len(value)}.")
    return value
