import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tdml.chain.connection import Connection, UnreachableError
from tdml.chain.follower import Batch
from tdml.chain.watch import StoppedError, Watch
from tests.chain.counter import Counter, counts
from tests.chain.proxy import Proxy


class Tally(list):
    """A ledger for the counter contract."""

    apply = list.append

    def __init__(self, deployment, currency):
        super().__init__()
        self.currency = currency

    def copy(self):
        return copy.copy(self)


@pytest.fixture(autouse=True)
def tally(monkeypatch):
    monkeypatch.setattr("tdml.chain.watch.Ledger", Tally)


def test_the_ledger_is_current_after_start_and_after_catching_up(chain):
    counter = Counter(chain)
    counter.add(2)
    with Watch(chain, counter) as watch:
        assert counts(watch.ledger) == [1, 2]
        watch.catch_up(counter.add().block)
        assert counts(watch.ledger) == [1, 2, 3]
        counter.add()
        watch.catch_up()
        assert counts(watch.ledger) == [1, 2, 3, 4]


def test_a_wait_ends_on_a_log_a_notice_or_a_stop(dev):
    def waiting(predicate):
        looked = threading.Event()
        future = pool.submit(watch.wait, lambda: looked.set() or predicate())
        assert looked.wait(5)
        return future

    counter, mail = Counter(dev), []
    with ThreadPoolExecutor() as pool, Watch(dev, counter) as watch:
        logged = waiting(lambda: counts(watch.ledger))
        counter.add()
        assert logged.result(timeout=5) == [1]
        poked, endless = waiting(lambda: mail), waiting(lambda: None)
        mail.append("letter")
        watch.notify()
        assert poked.result(timeout=1) == ["letter"]
    assert isinstance(endless.exception(), StoppedError)


def test_time_is_the_chains_and_runs_between_blocks(chain):
    counter = Counter(chain)
    with Watch(chain, counter) as watch:
        assert watch.wait(lambda: False, timeout=0.01) is None
        before = watch.now()
        chain.request("evm_increaseTime", [1000])
        chain.request("evm_mine")
        assert watch.wait(lambda: False, until=before + 990) is None
        assert 998 < watch.now() - before < 1020
        deadline = watch.now() + 0.1
        assert watch.wait(lambda: False, until=deadline) is None
        assert watch.now() >= deadline


def test_a_reorg_rebuilds_the_ledger(anvil):
    counter = Counter(anvil)
    counter.add(3)
    with Watch(anvil, counter) as watch:
        anvil.request("anvil_reorg", [2, []])
        receipt = counter.add()
        assert watch.wait(lambda: counts(watch.ledger) == [1, 2], timeout=20)
        assert watch.ledger[-1] == receipt.logs[0]


def test_an_outage_is_ridden_out(dev):
    counter = Counter(dev)
    with Proxy(dev.origin) as proxy, Watch(Connection(proxy.url), counter) as watch:
        proxy.faults["eth_getLogs"] = lambda *_: 503
        counter.add(2)
        assert watch.wait(lambda: watch.outage_seconds > 0, timeout=20)
        proxy.faults.clear()
        watch.catch_up(counter.add().block)
        assert (counts(watch.ledger), watch.outage_seconds) == ([1, 2, 3], 0)


def test_waiters_look_again_at_every_failure_of_an_outage(dev, monkeypatch):
    def poll(*_):
        failures.append(None)
        assert seen.wait(20)
        if len(failures) >= 5:
            seen.clear()  # The sixth try waits for the waiter, so no later failure can wake it.
        raise UnreachableError("Down.")

    failures, seen = [], threading.Event()
    seen.set()
    with Watch(dev, Counter(dev)) as watch:
        monkeypatch.setattr("tdml.chain.follower.Follower.poll", poll)
        assert watch.wait(lambda: len(failures) >= 5)
    seen.set()


def test_a_ledger_that_cannot_apply_a_log_ends_every_wait(dev, monkeypatch):
    counter = Counter(dev)
    with Watch(dev, counter) as watch:
        monkeypatch.setattr(Tally, "apply", lambda *_: 1 / 0)
        with pytest.raises(StoppedError, match="division by zero"):
            watch.catch_up(counter.add().block)


@pytest.mark.parametrize(("lapse_seconds", "grace_seconds"), [(20, 20), (600, 60)])
def test_after_a_lapse_others_get_time_to_be_mined(dev, monkeypatch, lapse_seconds, grace_seconds):
    monkeypatch.setattr("tdml.chain.watch.transaction_seconds", lambda *_: 60)
    watch = Watch(dev, Counter(dev))
    watch._note_answer(watch.now())
    watch._heard -= lapse_seconds
    watch._note_answer(watch.now())
    assert watch.grace_seconds == pytest.approx(grace_seconds, abs=3)
    watch._steady_since -= grace_seconds - 5
    assert not watch.passed(0)
    watch._steady_since -= 10
    assert watch.passed(0)


def test_no_deadline_passes_while_a_backlog_is_being_read(dev):
    watch = Watch(dev, Counter(dev))
    watch._note_answer(watch.now())
    watch._heard -= 600
    behind = Batch((), watch._history.cursor, False, watch.now())
    watch._take(behind)
    watch._steady_since -= 60
    watch._take(behind)
    assert not watch.passed(0)


def test_a_refresh_reads_what_is_confirmed_and_waits_for_no_more(chain):
    counter = Counter(chain)
    with Proxy(chain.origin, "closed") as proxy, Watch(Connection(proxy.url), counter, 2) as watch:
        counter.add(3)
        watch.refresh()
        assert counts(watch.ledger) == ([1, 2, 3] if chain.is_dev_chain else [1])  # by finality


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_refresh_in_an_outage_raises(dev):
    with Proxy(dev.origin) as proxy, Watch(Connection(proxy.url), Counter(dev), 2) as watch:
        proxy.faults["*"] = lambda *_: 503
        with pytest.raises(UnreachableError, match="503"):
            watch.refresh()
