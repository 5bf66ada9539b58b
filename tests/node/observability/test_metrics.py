import contextlib
from types import SimpleNamespace

import pytest
import urllib3

from tdml.core import TdmlError
from tdml_node.observability.metrics import Monitor


def test_health_follows_the_start_and_the_chain():
    with contextlib.closing(Monitor()) as monitor:
        url = monitor.listen("127.0.0.1:0")

        def health():
            answer = urllib3.request("GET", f"{url}/healthz")
            return answer.status, answer.json()["status"]

        assert health() == (503, "starting")
        assert b"tdml_node_healthy 0.0" in urllib3.request("GET", f"{url}/metrics").data
        nodes = [SimpleNamespace(watch=SimpleNamespace(outage_seconds=1)) for _ in range(2)]
        monitor.host = SimpleNamespace(nodes=nodes)
        assert health() == (200, "ok")
        nodes[0].watch.outage_seconds = 60
        assert health() == (503, "chain-unreachable")
        with pytest.raises(TdmlError, match="Cannot serve metrics"):
            Monitor().listen(url.removeprefix("http://"))


def test_a_member_with_a_privacy_limit_does_not_show_its_time_and_memory():
    for shown in (True, False):
        with contextlib.closing(Monitor(shows_usage=shown)) as monitor:
            text = urllib3.request("GET", f"{monitor.listen('127.0.0.1:0')}/metrics").data.decode()
        assert ("cpu_seconds" in text, "memory_bytes" in text) == (shown, shown)
