"""A duty that fails is tried again for as long as it is due, and no longer."""

import threading
from types import SimpleNamespace

import pytest

from tdml.core import TdmlError
from tdml_node.runtime.node import Node


class Bare(Node):
    """Only the part that starts duties. They come from `wanted`, and not from a chain."""

    def __init__(self):
        self.wanted, self._running, self._unreadable = {}, set(), set()
        self.ended, lock = threading.Semaphore(0), threading.Lock()

        def wait(predicate, *_):
            with lock:
                return predicate()

        self.watch = SimpleNamespace(wait=wait, notify=self.ended.release, ledger=None)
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
