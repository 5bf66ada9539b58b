"""How often the chain is asked, counted on a simulated chain whose clock only waits move."""

import threading
from types import SimpleNamespace

import pytest

from tdml.chain.connection import Connection
from tdml.chain.errors import ChainError, RpcRefusedError
from tdml.chain.follower import Follower
from tdml.chain.timing.pacing import MAX_IDLE_SECONDS, block_time, chosen_confirmations

DAY_SECONDS = 24 * 3600
START = 2_000_000_000
OURS = "0x" + "11" * 20


class SimulatedChain(Connection):
    """It has no subscriptions. If `busy`, each block has a log of ours."""

    calls = 0

    def __init__(self, block_seconds, *, chain_id=1, busy=False):
        super().__init__("http://127.0.0.1:1")
        self.block_seconds, self.busy, self._id = block_seconds, busy, chain_id
        self.now, self.halted_at = START + 1000 * block_seconds, None
        self.silent = SimpleNamespace(
            latest=None, has_worked=False, notify=list, wait=self._wait, due=lambda *_: 0
        )

    @property
    def heads(self):
        return self.silent

    @property
    def height(self):
        return int(((self.halted_at or self.now) - START) / self.block_seconds)

    def sleep(self, seconds):
        self.now += seconds + 1e-4

    def _wait(self, _, seconds, __):
        self.sleep(seconds)

    def request(self, method, params=()):
        self.calls += 1
        match method, params:
            case "eth_chainId", _:
                return hex(self._id)
            case "eth_getBlockByNumber", [tag, _]:
                named = {"latest": self.height, "finalized": self.height - 64}
                return self._header(named[tag] if tag in named else int(tag, 16))
            case "eth_getLogs", [query]:
                ends = [query.get(end, query.get("blockHash")) for end in ("fromBlock", "toBlock")]
                first, last = (int(each, 16) for each in ends)
                return list(map(self._log, {first, last})) * self.busy
        raise RpcRefusedError("No such method.")

    def _header(self, number):
        time = hex(int(START + number * self.block_seconds))
        hashes = {"hash": hex(number), "parentHash": hex(number - 1)}
        return {"number": hex(number), "timestamp": time, **hashes}

    def _log(self, number):
        block = self._header(number)
        place = {"blockNumber": block["number"], "blockHash": block["hash"], "logIndex": "0x0"}
        said = {"address": OURS, "topics": [], "data": "0x", "transactionHash": "0x"}
        return place | said | {"blockTimestamp": block["timestamp"]}


@pytest.fixture
def follow(monkeypatch):
    def follow(chain, *, attentive):
        clock = SimpleNamespace(monotonic=lambda: chain.now, time=lambda: chain.now)
        for module in ("follower", "timing.poll_schedule", "timing.clock"):
            monkeypatch.setattr(f"tdml.chain.{module}.time", clock)
        follower = Follower(chain, [OURS], chain.height - 10)
        follower.schedule.attentive = lambda: attentive
        follower.schedule._woken = woken = threading.Event()
        woken.wait = chain.sleep
        follower.poll()
        return follower

    return follow


def run(chain, followers, seconds, calls_to_check=0):
    """Gives the calls that they made, and the longest that a confirmed block went unread."""
    end, calls, longest = chain.now + seconds, chain.calls, 0
    while chain.now < end:
        for follower in followers:
            read = follower.cursor.block
            if follower.poll(2 / len(followers)).cursor.block > read:
                confirmed = START + (read + 1 + follower.confirmations) * chain.block_seconds
                longest = max(longest, chain.now - confirmed)
                chain.calls += calls_to_check
    return chain.calls - calls, longest


@pytest.mark.parametrize("block_seconds", [12, 2, 0.25])
@pytest.mark.parametrize(
    ("chain_id", "busy", "deployments"), [(1, False, 1), (1, True, 2), (31337, True, 1)]
)
def test_an_idle_process_makes_at_most_20_000_calls_a_day(
    follow, block_seconds, chain_id, busy, deployments
):
    chain = SimulatedChain(block_seconds, chain_id=chain_id, busy=busy)
    followers = [follow(chain, attentive=False) for _ in range(deployments)]
    calls, unread_seconds = run(chain, followers, DAY_SECONDS / 24, calls_to_check=2)
    assert 10_000 < 24 * calls <= 20_000
    assert unread_seconds < MAX_IDLE_SECONDS


@pytest.mark.parametrize(("block_seconds", "most_calls"), [(12, 1600), (2, 10_000), (0.25, 36_000)])
def test_with_something_at_stake_each_block_is_read_as_it_comes(follow, block_seconds, most_calls):
    chain = SimulatedChain(block_seconds, busy=True)
    calls, unread_seconds = run(chain, [follow(chain, attentive=True)], 360)
    assert 10 * calls <= most_calls
    assert unread_seconds <= max(0.6, block_seconds / 3)


def test_an_idle_follower_reads_an_expected_block_as_soon_as_it_is_confirmed(follow):
    chain = SimulatedChain(12)
    follower, began = follow(chain, attentive=False), chain.now
    follower.expect(wanted := chain.height)
    while follower.cursor.block < wanted:
        follower.poll(2)
    assert 2 * 12 <= chain.now - began < 2 * 12 + 4


def test_a_chain_that_makes_no_empty_blocks_confirms_by_waiting(follow):
    chain = SimulatedChain(2)
    chain.halted_at, follower = chain.now, follow(chain, attentive=True)
    run(chain, [follower], 6)
    assert follower.cursor.block == chain.height - 3
    run(chain, [follower], 6)
    assert follower.cursor.block == chain.height


@pytest.mark.parametrize(
    ("chain_id", "block_seconds", "due"),
    [(1, 12, 2), (1, 60, 2), (8453, 2, 3), (42161, 0.25, 24), (1337, 12, 2), (31337, 12, 0)],
)
def test_confirmations_follow_from_the_block_time_unless_money_is_play(
    chain_id, block_seconds, due
):
    chain = SimulatedChain(block_seconds, chain_id=chain_id)
    assert (chosen_confirmations(chain), chosen_confirmations(chain, 7)) == (due, 7)


@pytest.mark.parametrize("given", [-1, 1.5, "2", True])
def test_confirmations_that_are_no_count_are_refused(given):
    with pytest.raises(ChainError, match="Give 0 or more"):
        chosen_confirmations(SimulatedChain(12), given)


def test_a_chain_that_slows_down_needs_fewer_confirmations_from_its_next_block():
    chain = SimulatedChain(0.25)
    head, measured = chain.head(), block_time(chain)
    measured.observe(SimpleNamespace(number=head.number + 1, timestamp=head.timestamp + 12))
    assert chosen_confirmations(chain) == 2


def test_a_chain_that_mines_at_once_has_no_block_time(chain):
    for _ in range(2):
        chain.request("evm_mine")
    assert (block_time(chain).seconds, chosen_confirmations(chain)) == (0, 0)
