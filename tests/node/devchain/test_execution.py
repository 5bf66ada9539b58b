"""The dev chain's shortcuts must not show: it is held to stock py-evm and to anvil."""

import random

import pytest
from eth.constants import BLANK_ROOT_HASH
from eth.db.atomic import AtomicDB
from eth.vm import opcode_values as op
from eth.vm.forks.cancun.computation import CancunComputation
from eth.vm.forks.cancun.state import CancunState
from eth.vm.message import Message
from eth_account import Account

from tdml.chain.connection import Connection, RevertError
from tdml.chain.dev import DEV_CHAIN_ID
from tdml.wallet import Wallet
from tdml_node.devchain.execution import block_context
from tdml_node.devchain.interpreter import Computation
from tests.chain.anvil import running_anvil
from tests.chain.counter import Counter, assemble, deployment, rich_wallet
from tests.chain.fixtures import eventually

WORDS = [0, 0, 1, 2, 31, 32, 33, 64, 255, 256, 257, 2**255 - 1, 2**255, 2**256 - 1]
NAMES = """ADD SUB MUL DIV LT GT SLT SGT EQ AND OR XOR NOT SHL SHR SAR ISZERO POP MLOAD MSTORE
    CALLDATALOAD CALLDATASIZE CALLER GAS PC MSIZE SHA3 SLOAD SSTORE TLOAD TSTORE MCOPY JUMPDEST
    DUP1 DUP2 DUP7 DUP16 SWAP1 SWAP3 SWAP16 LOG1 CODECOPY BYTE MSTORE8""".split()  # noqa: SIM905


def random_program(draw):
    code = assemble(" ".join(str(draw.choice(WORDS)) for _ in range(draw.choice([2, 24, 24]))))
    for _ in range(draw.randrange(25)):
        if draw.random() < 0.1:
            # A jump to the destination after it, or to the one in its own pushed data.
            target = (len(code) + draw.choice([6, 6, 6, 5])).to_bytes(2)
            jump = draw.choice([op.JUMP, op.JUMPI])
            code += bytes([op.PUSH2, *target, jump, op.PUSH1, op.JUMPDEST, op.JUMPDEST])
        else:
            pushes = [str(draw.choice(WORDS)) for _ in range(draw.randrange(3))]
            code += assemble(" ".join([*pushes, draw.choice(NAMES)]))
    return code + draw.choice([b"", b"", b"\x7f\x01", b"\xfe", b"\x0c", assemble("64 0 RETURN")])


def run(kind, code, gas):
    state = CancunState(AtomicDB(), block_context(1, 1, ()), BLANK_ROOT_HASH)
    message = Message(gas, b"t" * 20, b"s" * 20, 0, bytes(range(40)), code)
    done = kind.apply_message(state, message, state.transaction_context_class(0, b"s" * 20))
    if done.is_error:
        return None, done.get_gas_used()
    stack = done.stack_pop_ints(len(done._stack.values))
    memory = done.memory_read_bytes(0, 4096)
    return (stack, memory, done.output, done.get_log_entries()), done.get_gas_used()


def test_the_inlined_instructions_match_py_evms_own():
    draw, successes = random.Random(0), 0
    overflow = [assemble("0 " * count + last) for count in (1023, 1024) for last in ("0", "DUP1")]
    for code in overflow + [random_program(draw) for _ in range(400)]:
        result, gas = run(CancunComputation, code, 200_000)
        assert run(Computation, code, 200_000) == (result, gas), code.hex()
        if result:
            successes += 1
            assert run(Computation, code, gas - 1) == run(CancunComputation, code, gas - 1)
    assert successes > 100


# Each runs twice, and logs what it finds. A call with data is the contract calling itself.
SELF_CALL = "0 0 1 0 0 ADDRESS GAS CALL"
REPORT = "0 MSTORE 32 0 LOG0"
SCENARIOS = {
    "refund": "0 SLOAD ISZERO DUP1 0 SSTORE DUP1 1 SSTORE 2 SSTORE 5 3 SSTORE 0 3 SSTORE",
    "inner revert": f"""CALLDATASIZE @inner JUMPI 7 1 TSTORE {SELF_CALL} {REPORT}
        9 SLOAD {REPORT} 1 TLOAD {REPORT} 0x1234 BALANCE STOP
        inner: 1 9 SSTORE 8 1 TSTORE 0x1234 BALANCE 0 0 LOG0 0 0 REVERT""",
    "inner success": f"""CALLDATASIZE @inner JUMPI 1 TLOAD {REPORT} {SELF_CALL} {REPORT}
        1 TLOAD {REPORT} STOP inner: 9 SLOAD 1 ADD 9 SSTORE 8 1 TSTORE""",
    "static": f"""CALLDATASIZE @inner JUMPI 0 0 1 0 ADDRESS 50000 STATICCALL {REPORT} STOP
        inner: 1 1 SSTORE""",
    "payment": f"0 0 0 0 1 0xABCDEF 0 CALL {REPORT} 0xABCDEF EXTCODEHASH {REPORT}",
    "create and destroy": f"""0x33FF 0 MSTORE 2 30 1 CREATE DUP1 {REPORT} BALANCE {REPORT}
        SELFBALANCE {REPORT}""",
    "destroy an old contract": f"ADDRESS EXTCODEHASH {REPORT} 0xFEDCBA SELFDESTRUCT",
    "precompile": f"32 0 64 0 2 GAS STATICCALL 32 0 LOG1 CHAINID {REPORT}",
    "revert": "1 0 SSTORE 0 0 LOG0 32 0 REVERT",
    "fault": "1 0 SSTORE 3 JUMP",
}


def transact(connection, wallet, **fields):
    nonce = int(connection.request("eth_getTransactionCount", [wallet.address, "latest"]), 16)
    fees = {"maxFeePerGas": 10**10, "maxPriorityFeePerGas": 1}
    fields = {"chainId": DEV_CHAIN_ID, "nonce": nonce, "gas": 10**6, **fees, **fields}
    signed = Account.sign_transaction(fields, wallet.secret).raw_transaction.to_0x_hex()
    sent = connection.request("eth_sendRawTransaction", [signed])
    return eventually(lambda: connection.request("eth_getTransactionReceipt", [sent]))


def play(connection, wallet, source):
    receipts = [transact(connection, wallet, data=deployment(assemble(source)))]
    address = connection.parse_receipt(receipts[0]).contract_address
    access = [{"address": address, "storageKeys": ["0x" + "00" * 32]}]
    receipts += [
        transact(connection, wallet, to=address, value=5, accessList=a) for a in ([], access)
    ]
    blocks = [connection.request("eth_getBlockByHash", [r["blockHash"], False]) for r in receipts]
    return (
        [
            (r["status"], r["gasUsed"], [(e["topics"], e["data"]) for e in r["logs"]])
            for r in receipts
        ],
        [(b["transactionsRoot"], b["receiptsRoot"], b["logsBloom"]) for b in blocks],
        (address, connection.balance(address), connection.code(address)),
    )


def test_gas_logs_roots_and_balances_match_anvils(dev):
    wallet = rich_wallet(dev)
    with running_anvil("--chain-id", str(DEV_CHAIN_ID)) as url:
        anvil = Connection(url)
        assert not anvil.is_dev_chain
        anvil.request("anvil_setBalance", [wallet.address, hex(10**20)])
        for name, source in SCENARIOS.items():
            assert play(dev, wallet, source) == play(anvil, wallet, source), name


def test_an_estimate_covers_nested_calls_and_refunds(dev):
    source = """1 CALLDATASIZE SSTORE 0 CALLDATASIZE SSTORE 20 CALLDATASIZE GT ISZERO @done JUMPI
        0 0 CALLDATASIZE 1 ADD 0 0 ADDRESS GAS CALL @done JUMPI 0 0 REVERT done:"""
    wallet = rich_wallet(dev)
    to = dev.parse_receipt(
        transact(dev, wallet, data=deployment(assemble(source)))
    ).contract_address
    gas = int(dev.request("eth_estimateGas", [{"to": to}]), 16)
    assert transact(dev, wallet, to=to, gas=gas)["status"] == "0x1"
    assert transact(dev, wallet, to=to, gas=gas * 4 // 5)["status"] == "0x0"


def test_endless_recursion_ends_in_a_revert_and_not_a_crash(dev):
    counter = Counter(dev)
    code = deployment(assemble("0 0 0 0 0 ADDRESS GAS CALL 0 0 REVERT"))
    with pytest.raises(RevertError):
        dev.call(counter.sender.send(None, code).contract_address, b"")
    assert counter.add().logs


def test_fees_are_charged_for_the_gas_used(dev):
    wallet = rich_wallet(dev)
    before = dev.balance(wallet.address)
    transact(dev, wallet, to=Wallet().address, value=3)
    assert before - dev.balance(wallet.address) == 3 + 21_000 * (10**9 + 1)
