"""The dev chain keeps its own flat state and estimates gas from one run. It is held to anvil."""

from tdml.chain.dev import DEV_CHAIN_ID
from tests.chain.anvil import running_anvil
from tests.chain.counter import assemble, deployment
from tests.chain.devchain import DevChain
from tests.node.devchain.wallets import User, seeded_wallet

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
    "create with storage": f"0x600160015500 0 MSTORE NUMBER 6 26 0 CREATE2 ISZERO {REPORT}",
    "revert": "1 0 SSTORE 0 0 LOG0 32 0 REVERT",
    "fault": "1 0 SSTORE 3 JUMP",
}


def play(user, source):
    receipts = [user.transact(data=deployment(assemble(source)))]
    to = receipts[0].contractAddress
    access = [{"address": to, "storageKeys": ["0x" + "00" * 32]}]
    styles = [
        {"gasPrice": 10**10},
        {"gasPrice": 10**10, "accessList": access},
        {"accessList": access},
    ]
    receipts += [user.transact(to=to, value=5, **style) for style in styles]
    blocks = [user.eth.get_block(receipt.blockHash, True) for receipt in receipts]
    signed = ("hash", "type", "chainId", "nonce", "from", "to", "input", "accessList", "v")
    return (
        [(r.status, r.gasUsed, [(log.topics, log.data) for log in r.logs]) for r in receipts],
        [(b.transactionsRoot, b.receiptsRoot, b.logsBloom) for b in blocks],
        [[b.transactions[0].get(name) for name in signed] for b in blocks],
        (to, user.eth.get_balance(to), user.eth.get_code(to)),
    )


def test_gas_logs_roots_and_balances_match_anvils(tmp_path):
    with running_anvil("--chain-id", str(DEV_CHAIN_ID)) as url, DevChain(tmp_path) as chain:
        user, on_anvil = User(chain.url), User(url)
        for name, source in SCENARIOS.items():
            for ours, theirs in zip(play(user, source), play(on_anvil, source), strict=True):
                assert ours == theirs, name


def test_a_transaction_runs_the_same_on_its_estimate_as_on_ample_gas(user):
    for name, source in SCENARIOS.items():
        if name not in ("revert", "fault"):
            user.transact(to=user.deploy(source), value=5)  # Makes the accounts that it pays.
            ample, to = user.transact(to=user.deploy(source), value=5), user.deploy(source)
            gas = user.eth.estimate_gas({"from": user.address, "to": to, "value": 5})
            tight = user.transact(to=to, value=5, gas=gas)
            assert (tight.status, tight.gasUsed) == (1, ample.gasUsed), name


def test_an_estimate_covers_nested_calls_and_refunds(user):
    to = user.deploy("""1 CALLDATASIZE SSTORE 0 CALLDATASIZE SSTORE
        20 CALLDATASIZE GT ISZERO @done JUMPI
        0 0 CALLDATASIZE 1 ADD 0 0 ADDRESS GAS CALL @done JUMPI 0 0 REVERT done:""")
    gas = user.eth.estimate_gas({"to": to})
    assert user.transact(to=to, gas=gas).status == 1
    assert user.transact(to=to, gas=gas * 4 // 5).status == 0


def test_endless_recursion_ends_in_a_revert_and_not_a_crash(user):
    to = user.deploy("0 0 0 0 0 ADDRESS GAS CALL 0 0 REVERT")
    assert user.ask("eth_call", {"to": to})["code"] == 3
    assert user.transact(to=user.address).status == 1


def test_a_contract_reads_its_blocks_number_fee_and_ancestors(user):
    to = user.deploy(f"NUMBER {REPORT} BASEFEE {REPORT} 2 NUMBER SUB BLOCKHASH {REPORT}")
    receipt = user.transact(to=to)
    number, fee, ancestor = (log.data for log in receipt.logs)
    assert (int.from_bytes(number), int.from_bytes(fee)) == (receipt.blockNumber, 10**9)
    assert ancestor == user.eth.get_block(receipt.blockNumber - 2).hash


def test_fees_are_charged_for_the_gas_used(user):
    before = user.eth.get_balance(user.address)
    user.transact(to=seeded_wallet("payee").address, value=3)
    assert before - user.eth.get_balance(user.address) == 3 + 21_000 * (10**9 + 1)
