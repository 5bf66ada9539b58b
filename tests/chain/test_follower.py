from concurrent.futures import ThreadPoolExecutor

import pytest

from tdml.chain.connection import Connection, UnreachableError
from tdml.chain.follower import Cursor, Follower
from tests.chain.counter import Counter, counts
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


def test_the_dev_chain_delivers_a_log_to_a_request_that_was_already_waiting(dev):
    counter = Counter(dev)
    with Proxy(dev.origin) as proxy, ThreadPoolExecutor() as pool:
        follower = follow(counter, Connection(proxy.url))
        follower.poll()
        proxy.methods.clear()
        batch = pool.submit(follower.poll, 10)
        eventually(lambda: proxy.methods)
        counter.add()
        assert counts(batch.result(timeout=5).logs) == [1]
        assert proxy.methods == ["tdml_awaitLogs"]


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
