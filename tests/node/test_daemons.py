from types import SimpleNamespace

import psutil

from tdml_node.daemons import warn_if_uncapped


def test_a_node_says_when_it_cannot_cap_memory(monkeypatch, caplog):
    warn_if_uncapped()
    assert not caplog.records
    as_on_macos = SimpleNamespace(rss=1, vms=1, pfaults=0, pageins=0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: as_on_macos)
    warn_if_uncapped()
    assert "cannot cap a worker's memory" in caplog.text
