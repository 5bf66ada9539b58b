import time

import pytest

from tdml.chain.connection import BlockHeader, Connection
from tdml.chain.timing.clock import ChainClock
from tests.chain.devchain import DevChain
from tests.chain.proxy import Proxy, error

WALL = 2_000_000_000


def head_at(timestamp):
    return BlockHeader(1, "0x01", timestamp, "0x00")


@pytest.mark.parametrize(
    ("head", "pending", "due"),
    [
        pytest.param(-3600, 0, 0.5, id="idle"),
        pytest.param(400, 1000, 1000, id="idle, and put forward"),
        pytest.param(-9000, -5000, -5000, id="idle, and in the past"),
        pytest.param(-2, 10, 0.5, id="busy"),
        pytest.param(100, 112, 100, id="busy, and ahead of this machine"),
        pytest.param(-7, None, -7, id="no pending block"),
    ],
)
def test_the_time_is_the_present_and_never_the_next_slot(monkeypatch, head, pending, due):
    answer = error("no") if pending is None else {"result": hex(WALL + pending)}
    with Proxy() as proxy:
        proxy.fail("eth_call", answer)
        block = {"number": "0x1", "hash": "0x01", "parentHash": "0x00", "timestamp": "0x0"}
        proxy.fail("eth_getBlockByNumber", {"result": block})
        stopped = {"time": lambda: WALL + 0.5, "monotonic": lambda: 5.0}
        monkeypatch.setattr("tdml.chain.timing.clock.time", type("Time", (), stopped))
        assert ChainClock(Connection(proxy.url)).read(head_at(WALL + head)) == WALL + due


def test_a_chain_that_mines_on_demand_tells_its_time_long_after_its_last_block(anvil, tmp_path):
    with DevChain(tmp_path) as dev:
        for connection in (Connection(dev.url), anvil):
            began = time.time()
            connection.request("evm_increaseTime", [1000])
            read = ChainClock(connection).read(head_at(int(began) - 3600))
            assert began + 998 <= read <= time.time() + 1001
