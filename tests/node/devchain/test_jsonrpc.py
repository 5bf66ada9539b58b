"""Whatever a caller sends, the answer is a result or a refusal, and never an internal error."""

import asyncio
import contextlib
import json
import random

import pytest
from eth_account import Account

from tdml.chain.dev import DEV_CHAIN_ID, dev_wallet
from tdml_node.devchain import jsonrpc
from tdml_node.devchain.chain import Chain
from tdml_node.devchain.database import Database
from tdml_node.devchain.methods import Methods
from tdml_node.devchain.subscriptions import Subscriptions
from tests.chain.counter import assemble

SEEDS = [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(3, 20))]
WORDS = [0, 0, 0, 1, 2, 3, 4, 5, 9, 10, 32, 64, 192, 1000, 2**64, 2**255, 2**256 - 1]


@pytest.fixture
def ask(tmp_path):
    def ask(method, *params):
        request = json.dumps({"method": method, "params": params})
        answer = json.loads(runner.run(jsonrpc.answer(methods, request.encode())))
        assert answer.get("error", {}).get("code") != -32603, request
        return answer

    with contextlib.closing(Database(tmp_path)) as database, asyncio.Runner() as runner:
        chain = Chain(database)
        methods = Methods(chain).table | Subscriptions(chain).table
        ask.names = list(methods)
        yield ask


@pytest.mark.parametrize(
    "raw",
    [
        "0xd3" + "b7" * 19,  # An address that reads as a list whose first item overruns it.
        "0xc1b7",
        "0x02c1b7",
        "0x01c2c1b7",
        "0xc1b8",
        "0xf8",
        "0x0280",
        "0x028b" + "01" * 11,
        "0xc9" + "c0" * 9,
    ],
)
def test_bytes_that_start_like_a_transaction_are_refused(ask, raw):
    for method in ("eth_sendRawTransaction", "tdml_mineIfSuccessful"):
        assert "invalid transaction" in ask(method, raw)["error"]["message"]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_parameter_causes_an_internal_error(ask, seed):
    draw = random.Random(seed)
    address, word = ("0x" + draw.randbytes(size).hex() for size in (20, 32))
    junk = [None, -5, 2**63, 1.5, "", "0x", "0xc0", "0x02c0", "0x" + "f" * 64, address, [], [7], {}]
    junk += [{"fromBlock": "0x" + "f" * 40}, {"to": address, "accessList": [1]}, {"value": "0x1"}]
    junk += [word, "0xd3" + address[4:], [address], {"gas": 1}, {"blockHash": word}, True]
    fields = ["from", "to", "value", "data", "gas", "accessList", "address", "topics", "toBlock"]
    junk += [{name: draw.choice(junk) for name in draw.sample(fields, 2)} for _ in range(8)]
    for method in [*ask.names, "nonsense"]:
        for x in junk:
            shapes = [[x], [address, x], [{}, x], [1, "latest", x], [[], x, None, 0], ["logs", x]]
            for params in [*shapes, draw.choices(junk, k=draw.randrange(4))]:
                ask(method, *params)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_damaged_transaction_causes_an_internal_error(ask, seed):
    draw, wallet = random.Random(seed), dev_wallet(2)
    access = [{"address": wallet.address, "storageKeys": ["0x" + "11" * 32]}]
    fields = {"chainId": DEV_CHAIN_ID, "nonce": 0, "gas": 99_000, "to": wallet.address}
    dynamic = {"maxFeePerGas": 10**9, "maxPriorityFeePerGas": 1, "accessList": access}
    for style in ({"gasPrice": 10**9}, {"gasPrice": 10**9, "accessList": access}, dynamic):
        signed = Account.sign_transaction(fields | style, wallet.secret).raw_transaction
        for _ in range(100):
            raw = bytearray(signed)
            raw[draw.randrange(len(raw))] ^= draw.randrange(1, 256)
            assert "error" in ask("eth_sendRawTransaction", "0x" + raw.hex())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore:SELFDESTRUCT")
def test_no_program_causes_an_internal_error(ask, seed):
    draw = random.Random(seed)
    for opcode in [*range(256), *[0xF0, 0xF1, 0xF2, 0xF4, 0xF5, 0xFA] * 10]:
        pushes = " ".join(str(draw.choice(WORDS)) for _ in range(7))
        code = assemble(pushes) + bytes([opcode]) + draw.randbytes(draw.randrange(4))
        ask("eth_estimateGas", {"data": "0x" + code.hex(), "gas": 200_000})
