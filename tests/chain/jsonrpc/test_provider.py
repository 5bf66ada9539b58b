"""Rate limits, outages, and several URLs."""

import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tdml.chain.connection import ChainError, Connection, RateLimitedError, UnreachableError
from tdml.chain.errors import RpcRefusedError, WrongChainError
from tdml.chain.jsonrpc.provider import split_urls, waiting_out_rate_limits
from tdml.chain.jsonrpc.throttle import Throttle
from tdml.chain.sender import Sender
from tests.chain.counter import Counter, counts, rich_wallet
from tests.chain.fixtures import eventually
from tests.chain.proxy import Proxy, error

LIMITED = error("25/second request limit reached - reduce calls per second", -32007)


@pytest.fixture
def pair(dev_url):
    """Two ways to one chain."""
    with Proxy(dev_url, "closed") as first, Proxy(dev_url, "closed") as second:
        yield first, second, Connection([f"{first.url}/SECRET-ONE", f"{second.url}/SECRET-TWO"])


def down(*_):
    return 503


def test_a_send_rides_out_a_limit_on_each_of_its_calls(dev):
    counter, turns = Counter(dev), itertools.cycle([True, False, False])
    with Proxy(dev.url) as proxy:
        proxy.faults["*"] = lambda _, forward: LIMITED if next(turns) else forward()
        proxy.fail("eth_sendRawTransaction", LIMITED)
        receipt = Sender(Connection(proxy.url), rich_wallet(dev)).send(counter.address, b"")
    assert counts(receipt.logs) == [counter.count()] == [1]


def test_one_answer_that_never_comes_is_asked_for_again(dev_url, monkeypatch):
    def swallowed(params, forward):
        proxy.faults.clear()
        released.wait()

    released = threading.Event()
    monkeypatch.setattr("tdml.chain.jsonrpc.provider._RETRY_SECONDS", 0)
    with Proxy(dev_url) as proxy:
        proxy.faults["eth_chainId"] = swallowed
        try:
            assert Connection(proxy.url, answer_seconds=0.5).chain_id == 1337
        finally:
            released.set()


@pytest.mark.parametrize("refusal", [401, error("pruned history unavailable", 4444)])
def test_a_refusal_that_no_range_avoids_takes_one_call(refusal):
    with Proxy() as proxy, pytest.raises(RpcRefusedError):
        proxy.faults["eth_getLogs"] = lambda *_: refusal
        Connection(proxy.url).logs([], 1, 10_000)
    assert len(proxy.methods) == 1


def test_retry_after_holds_back_every_connection_of_the_process(dev_url):
    with Proxy(dev_url) as proxy, waiting_out_rate_limits(10):
        proxy.fail("eth_chainId", (429, "", {"Retry-After": "100"}))
        for method in ("eth_chainId", "eth_blockNumber"):
            with pytest.raises(RateLimitedError, match="another RPC URL"):
                Connection(f"{proxy.url}/a-key").request(method)
    assert proxy.methods == ["eth_chainId"]


@pytest.mark.parametrize("failure", [UnreachableError(), RateLimitedError("")])
def test_a_day_of_outage_takes_few_calls_however_eager_the_callers(monkeypatch, failure):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("tdml.chain.jsonrpc.throttle.time", clock)
    throttle, calls = Throttle(), []
    while clock.now < 24 * 3600:
        assert throttle.take_turn()
        throttle.note_failure(clock.now, failure)
        assert not throttle.take_turn()
        calls.append(clock.now)
        clock.now += throttle.wait_seconds + 0.001
    assert len(calls) < 6000 and sum(each < 60 for each in calls) < 25
    throttle.note_success(clock.now)
    clock.now += 0.2
    assert throttle.take_turn()


def test_urls_are_split_at_commas_but_not_within_a_key():
    given = [" http://a/k,1 ,https://u:p,w@b;\nhttp://c,", "http://c"]
    assert split_urls(given) == ["http://a/k,1", "https://u:p,w@b", "http://c"]
    for bad in ("http://a,ws://SECRET", "http://a,b:1", "http://a/SECRET b", []):
        with pytest.raises(ChainError, match="not an http") as caught:
            Connection(bad)
        assert "SECRET" not in str(caught.value)


def test_a_key_in_the_host_name_stays_out_of_messages():
    assert Connection(f"https://{'ab12' * 8}.rpc.invalid").origin == "https://***.rpc.invalid"


@pytest.mark.parametrize("fault", [None, 503, 401, 402, LIMITED])
def test_the_second_url_takes_over_and_the_first_comes_back(pair, fault, caplog):
    caplog.set_level(logging.DEBUG)
    first, second, connection = pair
    head = connection.head()
    first.faults["*"] = lambda *_: fault
    assert connection.head() == head and connection.origin == second.url
    assert "Changing to RPC URL 2" in caplog.text and "SECRET" not in caplog.text
    first.faults.clear()
    connection._review_seconds = 0.01
    eventually(lambda: connection.head() and connection.origin == first.url)


def test_urls_of_two_chains_are_refused_at_the_first_call(pair):
    _, second, connection = pair
    second.faults["eth_chainId"] = lambda *_: {"result": "0x1"}
    with pytest.raises(WrongChainError, match=r"URL 1 .* chain 1337, URL 2 .* chain 1\."):
        connection.head()


def test_a_url_that_turns_out_to_be_of_another_chain_is_never_used(pair):
    first, second, connection = pair
    second.faults["eth_chainId"] = down
    connection.head()
    second.faults["eth_chainId"] = lambda *_: {"result": "0x1"}
    eventually(
        lambda: connection.fail_over("") or "chain 1," in str(connection.endpoints[1].problem)
    )
    assert connection.origin == first.url and set(second.methods) == {"eth_chainId"}


def test_a_lagging_url_takes_over_only_once_it_has_the_last_receipts_block(pair, dev):
    _, second, connection = pair
    receipt = Sender(connection, rich_wallet(dev)).send(Counter(dev).address, b"")
    second.faults["eth_blockNumber"] = lambda *_: {"result": hex(receipt.block - 1)}
    assert not connection.fail_over("It is pruned.")
    second.faults.clear()
    eventually(lambda: connection.fail_over("It is pruned."))
    assert connection.origin == second.url and not dev.fail_over("There is no other.")


def test_a_url_whose_head_stands_still_is_left(pair, dev, monkeypatch):
    first, second, connection = pair
    number = connection.head().number
    first.faults["eth_blockNumber"] = lambda *_: {"result": hex(number)}
    Counter(dev).add(3)
    monkeypatch.setattr("tdml.chain.jsonrpc.provider._REVIEW_SECONDS", 0)
    connection._review_seconds = 0.01
    eventually(lambda: connection.gas_price() and connection.origin == second.url)


def test_a_deposit_lands_once_when_its_url_dies_and_the_next_refuses_it(pair, dev):
    def die(params, forward):
        held.append(forward)
        first.faults = {"*": down}

    first, second, connection = pair
    counter, held = Counter(dev), []
    first.faults["eth_sendRawTransaction"] = die
    second.faults["eth_sendRawTransaction"] = lambda *_: error("insufficient funds")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(Sender(connection, rich_wallet(dev)).send, counter.address, b"", 7)
        eventually(lambda: call.done() or "eth_getTransactionByHash" in first.methods)
        held[0]()  # The first node had passed it on after all.
    assert (counts(call.result().logs), dev.balance(counter.address)) == ([1], 7)
