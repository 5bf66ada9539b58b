from types import SimpleNamespace

import pytest

from tdml.protocol.state import JobStatus
from tdml_client.following.waiting import Waiter


@pytest.mark.parametrize(("left_seconds", "told"), [(15, 0), (8 * 3600, 1)])
def test_a_long_wait_for_settlement_is_explained_once(caplog, left_seconds, told):
    ended = {"status": JobStatus.ENDED, "ended": "a stamp", "deadline": left_seconds}
    job = SimpleNamespace(**ended, announcements=(), dismissals=(), is_same_job=bool)
    ledger = SimpleNamespace(jobs={1: job})
    watch = SimpleNamespace(ledger=ledger, now=lambda: 0, wait=lambda *_: True)
    waiter = Waiter(SimpleNamespace(watch=watch), 1)
    for _ in range(2):
        waiter.until(lambda job: True)
    assert caplog.text.count("settles in") == caplog.text.count("8.0 hours") == told
