"""A duty that fails is tried again for as long as it is due, and no longer."""

import threading
from types import SimpleNamespace

import pytest

from tdml.core import TdmlError
from tdml.protocol.state import JobState, JobStatus, PipelineState, Stamp
from tdml_node.runtime.displaced_jobs import DisplacedJobs
from tdml_node.runtime.node import Node
from tests.contracts.world import make_terms


class Bare(Node):
    """Only the part that starts duties. They come from `wanted`, and not from a chain."""

    def __init__(self):
        self.wanted, self._running, self._unreadable = {}, set(), set()
        self.ended, lock = threading.Semaphore(0), threading.Lock()

        def wait(predicate, *_):
            with lock:
                return predicate()

        self.watch = SimpleNamespace(wait=wait, notify=self.ended.release, ledger=None, hole=None)
        self.address, self._displaced = "us", DisplacedJobs()
        self._active_jobs = SimpleNamespace(ledger=None, spent=[], live=lambda: [JOB])

    def _standing_duties(self):
        return ()

    def _duties(self, job):
        return list(self.duties(job))

    def duties(self, job):
        return self.wanted.items()

    def forget(self, job):
        raise NotImplementedError


JOB = SimpleNamespace(id=1, running=False)


@pytest.fixture(autouse=True)
def nothing_at_stake(monkeypatch):
    monkeypatch.setattr("tdml_node.runtime.node.is_at_stake", lambda *_: False)


@pytest.mark.parametrize("afterwards", ["another", "none"])
def test_a_failed_duty_is_read_afresh_before_each_try(afterwards, caplog):
    node, tries = Bare(), []

    def fail():
        tries.append("fail")
        node.watch.wait(node._start_duties)  # which must not start it a second time
        if len(tries) == 3:
            another = {"commit": lambda: tries.append("another")}
            node.wanted = another if afterwards == "another" else {}
        raise TdmlError("Not now.")

    node.wanted = {"commit": fail}
    node.watch.wait(node._start_duties)
    assert node.ended.acquire(timeout=60)
    assert tries == ["fail"] * 3 + ["another"] * (afterwards == "another")
    assert not node._running
    assert caplog.messages == ["Job 1: cannot commit yet: Not now."] * 2


def test_behind_a_hole_a_node_with_a_seat_starts_nothing_and_keeps_looking(monkeypatch):
    monkeypatch.setattr("tdml_node.runtime.node.is_at_stake", lambda *_: True)
    node, looks = Bare(), []
    node.wanted = {"commit": lambda: None}
    node.watch.hole, node.watch.attend = "Logs are missing.", lambda: looks.append(True)
    assert node._start_duties((JOB.id, "commit")) is None
    assert looks


@pytest.mark.parametrize(
    ("who", "version", "standby", "latency", "after_seconds"),
    [
        ("seat", 2, None, 0, 5),
        ("seat", 2, "standby", 0, 405),
        ("standby", 2, "standby", 0, 430),
        ("validator", 2, None, 0, 30),
        ("validator", 1, None, 0, 5),
        ("seat", 2, None, 60, 65),
        ("validator", 2, None, 60, 150),
    ],
)
def test_a_job_is_wound_up_only_after_its_standby_has_had_its_time(
    who, version, standby, latency, after_seconds
):
    terms = make_terms(validator="validator", standby=standby, challenge_timeout=400)
    at, seats = Stamp(1, 0, ""), (PipelineState(0, server="seat"),)
    job = JobState(
        *(1, "client", terms, b"", 0, 0, JobStatus.HIRING, 1000, terms.model, at, seats),
        accepted=at,
        contracts_version=version,
    )
    node = Bare()
    node.address, node.contracts = who, SimpleNamespace(wind_up=None)

    def due(now):
        node.watch = SimpleNamespace(
            now=lambda: now,
            passed=lambda deadline, _: now >= deadline,
            transaction_seconds=latency,
            grace_seconds=5,
        )
        return [name for name, _ in node._overdue(job)]

    assert (due(999 + after_seconds), due(1001 + after_seconds)) == ([], ["wind up"])


def test_no_duty_starts_while_logs_are_missing():
    node, done = Bare(), []
    node.wanted, node.watch.hole = {"commit": lambda: done.append("commit")}, "Logs are missing."
    node._start_duties()
    assert not node._running and not done
    node.watch.hole = None
    node._start_duties()
    assert node.ended.acquire(timeout=60) and done == ["commit"]


def test_seats_are_counted_over_all_deployments():
    seated = SimpleNamespace(id=1, running=True, seat=lambda address: address == "us")
    nodes = Bare(), Bare()
    for node in nodes:
        node.address, node.host = "us", SimpleNamespace(nodes=nodes)
        node._active_jobs.live = lambda: [seated, JOB]
        node._start_duties()
    assert [node.seats_held() for node in nodes] == [2, 2]
