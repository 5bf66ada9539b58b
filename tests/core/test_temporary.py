import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import psutil
import pytest

from tdml.core import StorageError
from tdml.core.temporary import TemporaryFolder

OWNER = """
import os, signal, sys, threading, time
from pathlib import Path
from tdml.core.files import write_output
from tdml.core.temporary import TemporaryFolder

def stall():
    yield b"half"
    print("ready", flush=True)
    while True:
        time.sleep(0.01)

signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
folder = TemporaryFolder("test")
(folder.path / "upload").write_bytes(b"sealed")
{}
write_output(Path(os.environ["TMPDIR"], "model"), stall())
"""


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@contextmanager
def owner(meanwhile=""):
    """A process in the middle of an upload and of a fetch."""
    command = [sys.executable, "-c", OWNER.format(meanwhile)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


def wait_until_empty(folder):
    give_up = time.monotonic() + 30
    while left := list(folder.iterdir()):
        assert time.monotonic() < give_up, left
        time.sleep(0.01)


def test_it_is_private_and_goes_on_close_or_with_its_object(tmp_path):
    handlers = [signal.getsignal(each) for each in signal.Signals]
    with TemporaryFolder("test") as path:
        assert path.parent == tmp_path and path.stat().st_mode & 0o777 == 0o700
        (path / "file").touch()
        assert [signal.getsignal(each) for each in signal.Signals] == handlers
    folder = TemporaryFolder("test")
    assert folder.path.is_dir() and not path.exists()
    del folder
    gc.collect(0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_nothing_outlives_a_signal_which_still_has_its_usual_effect(name, tmp_path):
    with owner() as process:
        assert len([each for each in tmp_path.iterdir() if each.is_dir()]) == 2
        os.killpg(process.pid, number := getattr(signal, name))
        assert process.wait() == -number
    wait_until_empty(tmp_path)


def test_a_fork_neither_takes_the_folder_nor_keeps_it(tmp_path):
    forks = """
if not (pid := os.fork()):
    sys.exit()
os.waitpid(pid, 0)
if not os.fork():
    os._exit(len(sys.stdin.read()))
"""
    with owner(forks) as process:
        TemporaryFolder("other").close()
        assert list(tmp_path.glob("tdml-test-*/upload"))
        process.terminate()
        wait_until_empty(tmp_path)


def test_the_next_run_removes_what_a_power_cut_leaves_and_nothing_else(tmp_path):
    with owner() as process:
        before = sorted(tmp_path.iterdir())
        TemporaryFolder("other").close()
        assert sorted(tmp_path.iterdir()) == before
        (cleaner,) = psutil.Process(process.pid).children()
        cleaner.kill()
    assert sorted(tmp_path.iterdir()) == before
    kept = [tmp_path / name for name in ("tdml-job-1", "tdml-unlocked-0123456789ab")]
    for each in kept:
        each.mkdir()
    TemporaryFolder("other").close()
    assert sorted(tmp_path.iterdir()) == kept


def test_a_place_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(StorageError, match=r"absent: No such file.*TMPDIR"):
        TemporaryFolder("test")
