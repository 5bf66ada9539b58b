from types import SimpleNamespace

import pytest

from tdml_client.serving import health
from tdml_client.serving.health import ReplicaHealth


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(health, "time", clock)
    return clock


def test_a_replica_is_not_blamed_for_the_time_that_its_owner_was_offline(clock):
    replica, clock.now = ReplicaHealth(), 60
    assert (replica.is_failing(online_since=0), replica.is_failing(online_since=55)) == (
        True,
        False,
    )
    replica.note_up()
    assert not replica.is_failing(online_since=0)


def test_pings_do_not_save_a_replica_that_keeps_refusing_but_an_answer_does(clock):
    replica, verdicts = ReplicaHealth(), []
    for clock.now in (0, 1, 2, 11):
        replica.note_up()
        replica.note_failure("busy")
        verdicts.append(replica.is_failing(online_since=0))
    assert verdicts == [False, False, False, True]
    replica.note_answer()
    assert not replica.is_failing(online_since=0)
