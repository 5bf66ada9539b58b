"""The ceiling on fees, the cap on gas, and the chains that charge or confirm in their own way."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tdml.chain.connection import Connection, UnreachableError
from tdml.chain.dev import fund
from tdml.chain.errors import FeeCeilingError, InsufficientFundsError
from tdml.chain.sender import Sender, averting_loss
from tdml.chain.sending.fees import Market, first_offer, gas_limit, next_offer
from tests.chain.counter import Counter, counts, new_wallet, rich_wallet
from tests.chain.fixtures import eventually
from tests.chain.proxy import Proxy

GWEI = 10**9


def mine_at(anvil, base_wei):
    anvil.request("anvil_setNextBlockBaseFeePerGas", [hex(base_wei)])
    anvil.request("evm_mine")
    anvil.request("anvil_setNextBlockBaseFeePerGas", [hex(base_wei)])


def cap_of(anvil, receipt):
    return int(anvil.request("eth_getTransactionByHash", [receipt.transaction])["maxFeePerGas"], 16)


def test_bumps_reach_the_ceiling_in_steps_that_nodes_accept_and_never_pass_it():
    chance = random.Random(0)
    for _ in range(300):
        ceiling = int(10 ** chance.uniform(3, 12))
        market = Market(chance.randrange(ceiling), int(10 ** chance.uniform(0, 13)) - 1)
        offers = (first_offer(market, ceiling),)
        while True:
            market = Market(market.base_wei * 9 // 8 + ceiling // 50, market.tip_wei)
            if dearer := next_offer(offers, market, ceiling):
                assert dearer.tip_wei >= offers[-1].tip_wei * 110 // 100
                assert dearer.cap_wei >= offers[-1].cap_wei * 110 // 100
                offers += (dearer,)
            elif market.base_wei > ceiling:
                break
        assert all(0 <= each.tip_wei <= each.cap_wei <= ceiling for each in offers)
        assert offers[-1].cap_wei == ceiling


def test_a_call_waits_unsigned_while_gas_is_above_the_ceiling(anvil, caplog):
    counter, wallet = Counter(anvil), rich_wallet(anvil)
    frugal = Connection(anvil.url, max_fee_wei=20 * GWEI)
    mine_at(anvil, 30 * GWEI)
    with pytest.raises(FeeCeilingError, match=r"ceiling on fees is 20 gwei.*--max-fee"):
        Sender(frugal, wallet, timeout_seconds=0).send(counter.address, b"")
    caplog.clear()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(Sender(frugal, wallet).send, counter.address, b"")
        eventually(lambda: "held back" in caplog.text)
        assert anvil.request("eth_getTransactionCount", [wallet.address, "pending"]) == "0x0"
        mine_at(anvil, 15 * GWEI)
    assert counts(call.result().logs) == [1] and cap_of(anvil, call.result()) == 20 * GWEI


def test_a_pending_call_stays_at_the_ceiling_and_says_so(anvil, caplog):
    counter, frugal = Counter(anvil), Connection(anvil.url, max_fee_wei=20 * GWEI)
    sender = Sender(frugal, rich_wallet(anvil), bump_seconds=0.01)
    anvil.request("evm_setAutomine", [False])
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sender.send, counter.address, b"")
        eventually(lambda: anvil.request("txpool_content")["pending"])
        mine_at(anvil, 100 * GWEI)
        eventually(lambda: "held back" in caplog.text)
        eventually(lambda: mine_at(anvil, 19 * GWEI) or call.done())
    assert counter.count() == 1 and cap_of(anvil, call.result()) == 20 * GWEI


def test_a_call_that_averts_a_loss_takes_the_one_ahead_of_it_past_the_ceiling(anvil, caplog):
    counter, frugal = Counter(anvil), Connection(anvil.url, max_fee_wei=20 * GWEI)
    wallet, loss_wei = rich_wallet(anvil), 2 * 10**16
    sender, held = Sender(frugal, wallet, bump_seconds=0.01), anvil.balance(wallet.address)
    anvil.request("evm_setAutomine", [False])
    with ThreadPoolExecutor() as pool:
        ahead = pool.submit(sender.send, counter.address, b"")
        eventually(lambda: anvil.request("txpool_content")["pending"])
        mine_at(anvil, 100 * GWEI)
        eventually(lambda: "held back" in caplog.text)
        urgent = pool.submit(averting_loss(loss_wei)(sender.send), counter.address, b"")
        eventually(lambda: mine_at(anvil, 100 * GWEI) or urgent.done())
    assert counts(ahead.result().logs + urgent.result().logs) == [1, 2]
    assert held - anvil.balance(wallet.address) <= loss_wei
    sender._timeout_seconds = 0
    with pytest.raises(FeeCeilingError, match="ceiling on fees is 20 gwei"):
        sender.send(counter.address, b"")


def test_a_providers_absurd_tip_is_not_paid_to_avert_a_loss(dev):
    wallet = rich_wallet(dev)
    with Proxy(dev.url) as proxy, averting_loss(10**18):
        proxy.faults["eth_maxPriorityFeePerGas"] = lambda *_: {"result": hex(10**15)}
        sender = Sender(Connection(proxy.url, max_fee_wei=20 * GWEI), wallet)
        sent = sender.send(wallet.address, b"").transaction
    assert dev.request("eth_getTransactionByHash", [sent])["maxPriorityFeePerGas"] == hex(20 * GWEI)


def test_a_journal_does_not_carry_an_offer_past_a_lowered_ceiling(anvil, tmp_path):
    counter, wallet, journal = Counter(anvil), rich_wallet(anvil), tmp_path / "journal"
    mine_at(anvil, 100 * GWEI)
    with Proxy(anvil.url) as proxy, pytest.raises(UnreachableError):
        proxy.fail("eth_sendRawTransaction", {"result": "0x"})
        Sender(Connection(proxy.url), wallet, journal, timeout_seconds=0).send(counter.address, b"")
    mine_at(anvil, GWEI)
    receipt = Sender(Connection(anvil.url, max_fee_wei=20 * GWEI), wallet, journal).recover()
    assert cap_of(anvil, receipt) == 20 * GWEI


def test_the_margin_on_gas_stops_at_the_cap_of_eip_7825():
    head = {"gasLimit": hex(60_000_000)}
    limits = [gas_limit(needed, head) for needed in (100_000, 15_000_000, 20_000_000)]
    assert limits == [150_000, 16_777_216, 25_025_000]


def test_the_l1_fee_of_an_op_stack_chain_counts_among_the_funds_needed(dev):
    wallet = new_wallet()
    fund(dev, wallet.address, 10**16)
    with Proxy(dev.url) as proxy:
        proxy.faults["eth_call"] = lambda *_: {"result": "0x" + (10**16).to_bytes(32).hex()}
        with pytest.raises(InsufficientFundsError, match=r"up to 0\.010\d+ ether for gas"):
            Sender(Connection(proxy.url), wallet).send(wallet.address, b"")
    assert "eth_sendRawTransaction" not in proxy.methods


def test_a_preconfirmation_is_not_taken_for_a_receipt(dev):
    def preconfirmed(params, forward):
        proxy.faults.clear()
        receipt, no_block = forward()["result"], {"blockHash": "0x" + "0" * 64}
        return {"result": receipt | no_block | {"logs": [x | no_block for x in receipt["logs"]]}}

    counter = Counter(dev)
    with Proxy(dev.url) as proxy:
        proxy.faults["eth_getTransactionReceipt"] = preconfirmed
        receipt = Sender(Connection(proxy.url), rich_wallet(dev)).send(counter.address, b"")
    assert [log.block_hash for log in receipt.logs] == [dev.block(receipt.block).hash]
