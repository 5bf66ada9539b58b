"""What a child inherits, and what it does not."""

import contextlib
import os
from functools import partial

import psutil
import pytest

from tdml_node.workers.forkserver import ForkServer
from tests.chain.fixtures import eventually
from tests.end_to_end.networks import shared_fork_server
from tests.node.commands import PATIENCE_SECONDS

EARLY = """
import os, pathlib
def load(): pathlib.Path("loaded").write_text(str(os.getpid()))
def tell(line): line.send_bytes(pathlib.Path("loaded").read_bytes())
"""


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


@pytest.mark.parametrize("lazy", [False, True])
def test_a_fork_server_is_set_up_and_preloaded_before_its_first_child(tmp_path, monkeypatch, lazy):
    (tmp_path / "early.py").write_text(EARLY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    setup = partial(os.chdir, tmp_path)
    with contextlib.closing(ForkServer.spawn("early:load", setup=setup, lazy=lazy)) as forks:
        if not lazy:
            eventually((tmp_path / "loaded").exists, PATIENCE_SECONDS)
        assert forks.start("early:tell").connection.recv_bytes() == str(forks._pid).encode()


def test_a_childs_patch_reaches_no_sibling():
    """As when the `blind` adversary stops its process from auditing."""
    forks = shared_fork_server()
    for patch in (True, False):
        child = forks.start("tests.node.workers.work:audits", patch)
        assert child.connection.recv_bytes() == (b"blind" if patch else b"honest")
