import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tdml.chain.connection import ChainError, Connection, RevertError, UnreachableError
from tdml.chain.dev import dev_wallet, fund
from tdml.chain.sender import InsufficientFundsError, Sender
from tdml.core import StorageError
from tests.chain.counter import Counter, assemble, counts, deployment, new_wallet, rich_wallet
from tests.chain.devchain import DevChain
from tests.chain.fixtures import eventually
from tests.chain.proxy import Proxy, error

RELEASED_JOURNAL = (
    b'{"version":1,"body":{"address":"0x6C64616Eb8bC437014fcDCFEb562B64EE359e12e","after_block":0,'
    b'"call":{"data":"aGk=","to":"0x467f47eF7C22C02a013b20Da966c0e5a63b1967C","value":9},'
    b'"chain_id":1337,"gas":30000000,"nonce":0,"offers":[{"cap_wei":1000931562,"tip_wei":0}]}}'
)
RELEASED_HASH = "0x19460c27c9d42c568bcf7d359557d67712cab2cdacf52cf8c09a63f04b4e88ed"


def pooled(anvil):
    return int(anvil.request("txpool_status")["pending"], 16)


def test_a_journal_of_the_first_release_is_recovered_as_the_same_transaction(tmp_path):
    journal = tmp_path / "outstanding.json"
    with DevChain(tmp_path) as chain:
        connection = Connection(chain.url)
        for _ in ("before it was mined", "after"):
            journal.write_bytes(RELEASED_JOURNAL)
            receipt = Sender(connection, dev_wallet(7), journal).recover()
            assert receipt.transaction == RELEASED_HASH and not journal.exists()
            assert connection.balance(dev_wallet(500).address) == 9


@pytest.mark.parametrize("name", [".journal", "my journal (1).json", "journée.json"])
def test_a_journal_may_have_any_name(dev, tmp_path, name):
    counter, wallet = Counter(dev), rich_wallet(dev)
    with Proxy(dev.url) as proxy, pytest.raises(UnreachableError):
        proxy.fail("eth_sendRawTransaction", {"result": "0x"})
        sender = Sender(Connection(proxy.url), wallet, tmp_path / name, timeout_seconds=0)
        sender.send(counter.address, b"")
    assert counts(Sender(dev, wallet, tmp_path / name).recover().logs) == [1]


def test_a_send_takes_seven_standard_calls(dev):
    counter = Counter(dev)
    with Proxy(dev.origin) as proxy:
        sender = Sender(Connection(proxy.url), rich_wallet(dev))
        sender.send(counter.address, b"")
        proxy.methods.clear()
        sender.send(counter.address, b"")
    assert len(proxy.methods) == 7
    assert all(method.startswith("eth_") for method in proxy.methods)


def test_a_send_asks_all_that_it_must_know_in_one_round_trip(dev):
    counter, together = Counter(dev), threading.Barrier(5, timeout=10)

    def once_all_have_come(params, forward):
        together.wait()
        return forward()

    with Proxy(dev.origin) as proxy:
        sender = Sender(Connection(proxy.url), rich_wallet(dev))
        reads = "getBlockByNumber maxPriorityFeePerGas estimateGas getBalance getTransactionCount"
        proxy.faults = {f"eth_{name}": once_all_have_come for name in reads.split()}
        assert counts(sender.send(counter.address, b"").logs) == [1]


def test_a_new_block_ends_the_wait_for_a_receipt(anvil, monkeypatch):
    counter = Counter(anvil)
    monkeypatch.setattr(
        "tdml.chain.sending.delivery.block_time", lambda _: SimpleNamespace(seconds=2000)
    )
    anvil.request("evm_setAutomine", [False])
    with ThreadPoolExecutor() as pool:
        call = pool.submit(counter.add)
        eventually(lambda: pooled(anvil))
        eventually(lambda: anvil.request("evm_mine") and call.done())
    assert counts(call.result().logs) == [1]


def test_a_call_that_is_overtaken_and_runs_out_of_gas_is_sent_again(chain):
    def overtaken(params, forward):
        proxy.faults.clear()
        rival.send(address, b"")
        return forward()

    # The second call fills five new slots, which the first did not.
    fill = "".join(f" 1 {slot} SSTORE" for slot in range(1, 6))
    code = assemble(f"0 SLOAD @again JUMPI 1 0 SSTORE STOP again: {fill} STOP")
    rival = Sender(chain, rich_wallet(chain))
    address = rival.send(None, deployment(code)).contract_address
    with Proxy(chain.origin) as proxy:
        proxy.faults["eth_sendRawTransaction"] = overtaken
        Sender(Connection(proxy.url), rich_wallet(chain)).send(address, b"")
    assert proxy.methods.count("eth_sendRawTransaction") == 2
    assert int(chain.request("eth_getStorageAt", [address, "0x5", "latest"]), 16) == 1


def test_a_call_that_would_revert_costs_nothing(chain):
    counter = Counter(chain)
    block, balance = counter.add().block, chain.balance(counter.sender.address)
    with pytest.raises(RevertError) as caught:
        counter.sender.send(counter.address, b"why")
    assert caught.value.data == b"why"
    assert (chain.head().number, chain.balance(counter.sender.address)) == (block, balance)
    assert counts(counter.add().logs) == [2]


def test_a_call_that_reverts_once_mined_raises_with_its_data(chain):
    def overtaken(params, forward):
        counter.add()
        return forward()

    counter = Counter(chain)
    with Proxy(chain.origin) as proxy:
        proxy.faults["eth_sendRawTransaction"] = overtaken
        with pytest.raises(RevertError, match="was mined") as caught:
            Sender(Connection(proxy.url), rich_wallet(chain)).send(counter.address, b"late")
    assert caught.value.data == b"late"


@pytest.mark.parametrize("value", [10**15, 2 * 10**18])
def test_too_little_money_is_explained_with_the_amounts(chain, value):
    sender = Sender(chain, new_wallet())
    fund(chain, sender.address, 10**15)
    with pytest.raises(
        InsufficientFundsError, match=rf"holds 0.001 ether.* {value / 1e18:g} ether"
    ):
        sender.send(new_wallet().address, b"", value)
    assert sender.send(new_wallet().address, b"", 1).gas_used == 21_000


def test_eight_threads_on_one_key_land_each_call_once_while_mining_is_delayed(anvil):
    counter = Counter(anvil)
    anvil.request("evm_setAutomine", [False])
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(counter.add) for _ in range(8)]
        for _ in calls:
            eventually(lambda: pooled(anvil))
            anvil.request("evm_mine")
    assert sorted(counts(call.result().logs)[0] for call in calls) == list(range(1, 9))
    assert (counter.count(), pooled(anvil)) == (8, 0)


def test_a_call_whose_nonce_is_taken_by_an_equal_call_still_lands(chain):
    def raced(params, forward):
        proxy.faults.clear()
        Sender(chain, wallet).send(counter.address, b"")
        return forward()

    counter, wallet = Counter(chain), rich_wallet(chain)
    with Proxy(chain.origin) as proxy:
        proxy.faults["eth_sendRawTransaction"] = raced
        receipt = Sender(Connection(proxy.url), wallet).send(counter.address, b"")
    assert counts(receipt.logs) == [counter.count()] == [2]


def test_a_stuck_transaction_is_replaced_by_a_dearer_one(anvil):
    def offer():
        waiting = anvil.request("txpool_content")["pending"].get(sender.address.lower(), {})
        return int(waiting["0"]["maxFeePerGas"], 16) if waiting else 0

    def mine_at(base_fee):
        anvil.request("anvil_setNextBlockBaseFeePerGas", [hex(base_fee)])
        anvil.request("evm_mine")
        anvil.request("anvil_setNextBlockBaseFeePerGas", [hex(base_fee)])

    counter = Counter(anvil)
    sender = Sender(anvil, rich_wallet(anvil), bump_seconds=0.1)
    anvil.request("evm_setAutomine", [False])
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sender.send, counter.address, b"")
        first = eventually(offer)
        eventually(lambda: offer() > first)
        eventually(lambda: mine_at(50 * first) or call.done())
    assert counts(call.result().logs) == [counter.count()] == [1]


@pytest.mark.parametrize("fault", [None, 502, error("upstream said something odd")])
def test_a_node_that_errs_after_taking_a_deposit_gets_it_once(chain, fault):
    counter = Counter(chain)
    with Proxy(chain.origin) as proxy:
        proxy.fail("eth_sendRawTransaction", fault, after_forwarding=True)
        proxy.fail("eth_getTransactionReceipt", fault, times=2)
        receipt = Sender(Connection(proxy.url), rich_wallet(chain)).send(counter.address, b"", 7)
    assert (counts(receipt.logs), chain.balance(counter.address)) == ([1], 7)


def test_a_late_receipt_is_not_mistaken_for_a_lost_nonce(anvil):
    counter = Counter(anvil)
    with Proxy(anvil.origin) as proxy:
        proxy.fail("eth_getTransactionReceipt", {"result": None}, times=4)
        Sender(Connection(proxy.url), rich_wallet(anvil)).send(counter.address, b"")
    assert counter.count() == 1


def test_repeating_a_call_that_timed_out_does_not_send_it_again(anvil):
    counter = Counter(anvil)
    sender = Sender(anvil, rich_wallet(anvil), timeout_seconds=0)
    anvil.request("evm_setAutomine", [False])
    with pytest.raises(UnreachableError, match="may still land"):
        sender.send(counter.address, b"")
    anvil.request("evm_mine")
    assert counts(sender.send(counter.address, b"").logs) == [1]
    assert pooled(anvil) == 0


def crash_while_sending(chain, wallet, journal, to, *, delivered):
    """Kills a sending process as its broadcast is on the wire."""
    arrived, killed = threading.Event(), threading.Event()

    def hold(params, forward):
        if delivered:
            forward()
        arrived.set()
        killed.wait()

    with Proxy(chain.origin) as proxy:
        proxy.faults["eth_sendRawTransaction"] = hold
        sender = Sender(Connection(proxy.url), wallet, journal)
        process = multiprocessing.get_context("fork").Process(target=sender.send, args=(to, b""))
        process.start()
        reached = arrived.wait(20)
        process.kill()
        process.join()
        killed.set()
    assert reached


@pytest.mark.parametrize("delivered", [True, False])
@pytest.mark.parametrize("resume", ["recover", "send"])
def test_a_sender_killed_before_its_receipt_lands_the_call_once(chain, tmp_path, delivered, resume):
    counter, wallet, journal = Counter(chain), rich_wallet(chain), tmp_path / "journal"
    crash_while_sending(chain, wallet, journal, counter.address, delivered=delivered)
    sender = Sender(chain, wallet, journal)
    receipt = sender.recover() if resume == "recover" else sender.send(counter.address, b"")
    assert counts(receipt.logs) == [counter.count()] == [1]
    assert Sender(chain, wallet, journal).recover() is None
    assert counts(sender.send(counter.address, b"").logs) == [2]


def test_a_journal_is_not_replayed_by_another_account(dev, tmp_path):
    crash_while_sending(
        dev, rich_wallet(dev), tmp_path / "j", new_wallet().address, delivered=False
    )
    with pytest.raises(ChainError, match="folder of its own"):
        Sender(dev, rich_wallet(dev), tmp_path / "j").recover()


def test_nothing_is_sent_that_cannot_be_journalled(dev, tmp_path):
    counter = Counter(dev)
    (tmp_path / "file").touch()
    with pytest.raises(StorageError):
        Sender(dev, rich_wallet(dev), tmp_path / "file" / "journal").send(counter.address, b"")
    assert counter.count() == 0


def test_a_call_outlasts_a_restart_of_the_chain(tmp_path):
    def die(params, forward):
        proxy.faults.clear()
        forward()
        chain.kill()
        killed.set()

    killed = threading.Event()
    with DevChain(tmp_path) as chain, Proxy(chain.url) as proxy, ThreadPoolExecutor() as pool:
        counter = Counter(Connection(proxy.url))
        proxy.faults["eth_sendRawTransaction"] = die
        call = pool.submit(counter.add)
        assert killed.wait(20)
        chain.start()
        assert counts(call.result().logs) == [counter.count()] == [1]


def test_each_look_for_a_receipt_costs_one_call_however_many_offers_are_out(anvil, monkeypatch):
    def next_block(connection, seen, waited_seconds):
        looks.append(proxy.methods.copy())
        proxy.methods.clear()
        sender_clock.now += 12
        if len(looks) == 12:
            anvil.request("evm_mine")

    counter, wallet, looks = Counter(anvil), rich_wallet(anvil), []
    sender_clock = SimpleNamespace(now=0.0, monotonic=lambda: sender_clock.now)
    monkeypatch.setattr("tdml.chain.sending.delivery.time", sender_clock)
    monkeypatch.setattr("tdml.chain.sending.delivery.await_block", next_block)
    anvil.request("evm_setAutomine", [False])
    with Proxy(anvil.url) as proxy:
        Sender(Connection(proxy.url), wallet, bump_seconds=40).send(counter.address, b"")
    assert list(map(len, looks[1:])) == [1, 1, 1, 4, 1, 1, 1, 4, 1, 1, 1]


def test_calls_that_a_reorg_dropped_are_sent_again_in_order_and_land_once(anvil):
    counter = Counter(anvil)
    before = anvil.request("evm_snapshot")
    first, second = counter.add(), counter.add()
    anvil.request("evm_revert", [before])
    assert counts(counter.sender.resend(second.transaction).logs) == [2]
    assert counts(counter.sender.resend(first.transaction).logs) == [1]
    assert counter.count() == 2


def test_a_nonce_that_a_reorg_and_a_restart_left_unused_is_named(anvil, tmp_path):
    counter, journal = Counter(anvil), tmp_path / "journal"
    wallet, before = counter.sender._wallet, anvil.request("evm_snapshot")
    counter.add()
    with Proxy(anvil.url) as proxy, pytest.raises(UnreachableError):
        proxy.fail("eth_sendRawTransaction", {"result": "0x"})
        Sender(Connection(proxy.url), wallet, journal, timeout_seconds=0).send(counter.address, b"")
    anvil.request("evm_revert", [before])
    with pytest.raises(UnreachableError, match=r"lacks the account's transaction 1\..*send any"):
        Sender(anvil, wallet, journal, timeout_seconds=1).recover()
    Sender(anvil, wallet).send(wallet.address, b"")
    assert counts(Sender(anvil, wallet, journal).recover().logs) == [1]


def test_a_dropped_call_whose_nonce_was_used_since_is_reported_lost(anvil):
    counter = Counter(anvil)
    before = anvil.request("evm_snapshot")
    dropped = counter.add()
    anvil.request("evm_revert", [before])
    counter.add()
    assert (counter.sender.resend(dropped.transaction), counter.count()) == (None, 1)
