"""A daemon's workers never hold its secrets."""

import contextlib

import psutil
import pytest

from tdml_node.workers.forkserver import ForkServer


@pytest.mark.parametrize("s3", [False, True])
def test_a_fork_server_inherits_only_what_its_work_needs(monkeypatch, s3):
    needed = {"OMP_NUM_THREADS", "ATEN_CPU_CAPABILITY", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"}
    secret = {"TDML_PASSWORD", "TDML_PASSWORD_FILE", "TDML_RPC_URL", "PRIVATE_KEY", "HOME_TOKEN"}
    for name in {*needed, *secret, "AWS_SECRET_ACCESS_KEY"}:
        monkeypatch.setenv(name, "1")
    with contextlib.closing(ForkServer.spawn(s3=s3)) as forks:
        inherited = psutil.Process(forks._pid).environ().keys()
    assert inherited >= needed and not inherited & secret
    assert ("AWS_SECRET_ACCESS_KEY" in inherited) == s3
