import random

import pytest
from eth_abi.exceptions import DecodingError

from tdml.chain import abi
from tdml.chain.v1 import DEPLOYMENT
from tdml.wallet import checksummed

entries, ENUMS = DEPLOYMENT.artifacts.entries, DEPLOYMENT.artifacts.enums
LISTS = [
    *(each["inputs"] for kind in ("event", "error") for each in entries(kind).values()),
    *(each["outputs"] for name, each in entries("function").items() if name != "eip712Domain"),
]


def made_up(parameter, dice):
    """A value as `encode` takes it, and as `decode` must give it back."""
    kind = parameter["type"]
    if kind.endswith("]"):
        element = parameter | {"type": kind.rpartition("[")[0]}
        count = kind.rpartition("[")[2][:-1] or dice.randrange(4)
        items = [made_up(element, dice) for _ in range(int(count))]
        return [given for given, _ in items], tuple(due for _, due in items)
    if kind == "tuple":
        fields = {abi._snake(each["name"]): made_up(each, dice) for each in parameter["components"]}
        return tuple(given for given, _ in fields.values()), {k: v[1] for k, v in fields.items()}
    if members := ENUMS.get(parameter["internalType"].removeprefix("enum ")):
        value = dice.choice(members)
    elif "int" in kind:
        bits = int(kind.partition("int")[2])
        value = dice.getrandbits(bits) - (2 ** (bits - 1) if kind.startswith("int") else 0)
    else:
        value = {
            "bool": dice.random() < 0.5,
            "address": checksummed("0x" + dice.randbytes(20).hex()),
            "bytes32": dice.randbytes(32).hex(),
            "bytes": dice.randbytes(dice.randrange(70)),
            "string": "é" * dice.randrange(40),
        }[kind]
    return value, value


def test_every_event_error_and_result_reads_back_what_eth_abi_wrote():
    dice = random.Random(0)
    for parameters in LISTS * 5:
        fields, values = abi.Fields(parameters, ENUMS), [made_up(each, dice) for each in parameters]
        data = fields.encode([given for given, _ in values])
        assert list(fields.decode(data).values()) == [due for _, due in values]
        if data:
            with pytest.raises(DecodingError):
                fields.decode(data[:-32])


def test_a_length_is_not_taken_on_trust():
    fields = abi.Fields([{"name": "all", "type": "uint256[]", "internalType": "uint256[]"}], {})
    with pytest.raises(DecodingError):
        fields.decode((32).to_bytes(32) + (2**200).to_bytes(32))
