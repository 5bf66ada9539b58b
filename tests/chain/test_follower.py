from concurrent.futures import ThreadPoolExecutor

import pytest

from tdml.chain.connection import Connection, UnreachableError
from tdml.chain.follower import Cursor, Follower
from tdml.chain.sender import Sender
from tests.chain.counter import Counter, counts, rich_wallet
from tests.chain.fixtures import eventually
from tests.chain.proxy import Proxy, error


def follow(counter, connection=None, **options):
    connection = connection or counter.connection
    return Follower(connection, counter.addresses, counter.first_block, **options)


def test_each_log_comes_once_and_a_cursor_resumes(chain):
    counter, other = Counter(chain), Counter(chain)
    follower = follow(counter)
    counter.add(2), other.add()
    first = follower.poll()
    assert counts(first.logs) == [1, 2] and first.caught_up
    assert follower.poll().logs == ()
    receipt = counter.add()
    assert follow(counter, cursor=first.cursor).poll().logs == receipt.logs


def test_the_first_release_s_poll_seconds_is_the_least_pause(dev):
    with Proxy(dev.origin, "closed") as proxy:
        follower = follow(Counter(dev), Connection(proxy.url), poll_seconds=1000)
        follower.poll()
        proxy.methods.clear()
        follower.poll(0.4)
        assert "eth_getBlockByNumber" not in proxy.methods


def next_counts(follower):
    """Polls as a watch does, so that no wait runs out before the test does."""
    return counts(eventually(lambda: follower.poll(20).logs))


def test_with_a_subscription_a_block_costs_one_call_and_no_polling(chain, monkeypatch):
    monkeypatch.setattr("tdml.chain.timing.poll_schedule._CHECK_SECONDS", 1000)
    monkeypatch.setattr("tdml.chain.timing.clock._ASK_SECONDS", 1000)
    counter = Counter(chain)
    with Proxy(chain.origin) as proxy, ThreadPoolExecutor() as pool:
        connection = Connection(proxy.url)
        eventually(lambda: connection.heads.wait(None, 1))
        follower = follow(counter, connection)
        follower.poll(), follower.poll(0.01)
        proxy.methods.clear()
        for count in range(1, 4):
            waiting = pool.submit(next_counts, follower)
            counter.add()
            assert waiting.result(timeout=15) == [count]
        assert proxy.methods == ["eth_getLogs"] * 3


@pytest.mark.parametrize(
    "states",
    [["closed"], ["open", "closed", "open"], ["open", "silent"], ["open", "garbled"]],
    ids="-".join,
)
def test_a_missing_cut_silent_or_garbled_subscription_loses_no_log(chain, states):
    counter, read = Counter(chain), []
    with Proxy(chain.origin, states[0]) as proxy:
        connection = Connection(proxy.url)
        follower = follow(counter, connection)
        follower.poll()
        for state in states:
            proxy.websocket = state
            if state == "open":
                eventually(lambda: connection.heads.wait(None, 1))
            elif state == "closed":
                eventually(lambda: connection.heads.latest is None)
            for _ in range(2):
                counter.add()
                read += next_counts(follower)
    assert read == list(range(1, 2 * len(states) + 1))
    assert all(
        method.startswith(("eth_", "web3_", "anvil_getAutomine")) for method in proxy.methods
    )


def follow_promptly(counter, connection, caller):
    """The counter's one topic is its caller."""
    follower = follow(counter, connection, prompt=[[[bytes.fromhex(caller[2:].zfill(64))]]])
    eventually(lambda: follower.schedule._subscription.wait(None, 1))
    follower.poll(), follower.poll(0.01)
    return follower


def test_logs_that_can_wait_come_with_the_next_that_cannot(dev, monkeypatch):
    monkeypatch.setattr("tdml.chain.timing.poll_schedule._CHECK_SECONDS", 1000)
    counter, other = Counter(dev), Sender(dev, rich_wallet(dev))
    counter.add()
    with Proxy(dev.origin) as proxy, ThreadPoolExecutor() as pool:
        follower = follow_promptly(counter, Connection(proxy.url), other.address)
        proxy.methods.clear()
        waiting = pool.submit(next_counts, follower)
        counter.add(3), other.send(counter.address, b"")
        assert waiting.result(timeout=15) == [2, 3, 4, 5]
        assert proxy.methods == ["eth_getLogs"]
        waiting = pool.submit(next_counts, follower)
        follower.expect(counter.add().block)
        assert waiting.result(timeout=15) == [6]


def test_a_log_that_can_wait_is_still_read_and_a_reorg_still_noticed(anvil, monkeypatch):
    monkeypatch.setattr("tdml.chain.timing.poll_schedule._CHECK_SECONDS", 0.05)
    counter = Counter(anvil)
    follower = follow_promptly(counter, anvil, "0x" + "11" * 20)
    counter.add()
    assert next_counts(follower) == [1]
    anvil.request("anvil_reorg", [1, []])
    counter.add(2)
    assert follower.poll(20).rewound
    assert next_counts(follower) == [1, 2]


def test_a_final_block_needs_no_confirmations(dev):
    counter = Counter(dev)
    counter.add()
    assert counts(follow(counter, confirmations=5).poll().logs) == [1]


def test_a_log_waits_for_its_confirmations(anvil):
    counter = Counter(anvil)
    follower = follow(counter, confirmations=2)
    counter.add(2)
    assert follower.poll().logs == ()
    anvil.request("evm_mine")
    assert counts(follower.poll().logs) == [1]


@pytest.mark.parametrize("longer", [False, True])
def test_a_reorg_rewinds_to_the_last_block_in_common(anvil, longer):
    counter = Counter(anvil)
    follower = follow(counter)
    for _ in range(4):
        last = counter.add().block
        follower.poll()
    anvil.request("anvil_reorg", [2, []])
    if longer:
        counter.add()
    batch = follower.poll()
    assert (batch.rewound, batch.cursor.block, batch.logs) == (True, last - 2, ())
    assert counts(follower.poll().logs) == [3] * longer


def test_logs_read_during_a_reorg_are_thrown_away(anvil):
    def reorganise(params, forward):
        proxy.faults.clear()
        stale = forward()
        anvil.request("anvil_reorg", [1, []])
        return stale

    counter = Counter(anvil)
    counter.add(2)
    with Proxy(anvil.origin) as proxy:
        proxy.faults["eth_getLogs"] = reorganise
        follower = follow(counter, Connection(proxy.url))
        assert counts(follower.poll().logs + follower.poll().logs) == [1]


def test_a_cursor_from_another_chain_rewinds_to_the_start(chain):
    counter = Counter(chain)
    follower = follow(counter, cursor=Cursor(counter.add().block, "0x" + "ab" * 32))
    assert follower.poll().rewound
    assert counts(follower.poll().logs) == [1]


def test_a_node_that_lags_errs_and_keeps_no_filters_loses_no_log(anvil):
    counter = Counter(anvil)
    old_head = {"result": anvil.request("eth_getBlockByNumber", ["latest", False])}
    with Proxy(anvil.origin) as proxy:
        for method in ("eth_getFilterChanges", "eth_getFilterLogs"):
            proxy.fail(method, error("filter not found"), times=100)
        follower = follow(counter, Connection(proxy.url))
        counter.add(2)
        logs = follower.poll().logs
        counter.add(2)
        proxy.fail("eth_getBlockByNumber", old_head)
        lagging = follower.poll()
        assert not lagging.rewound and not lagging.logs
        proxy.fail("eth_getLogs", {"result": None})
        with pytest.raises(UnreachableError):
            follower.poll()
        assert counts(logs + follower.poll().logs) == [1, 2, 3, 4]
