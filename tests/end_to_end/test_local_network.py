"""A network that is started in one cell of a notebook, and stopped in another."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tdml_client import TdmlError
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork

pytestmark = pytest.mark.slow


def alive(pids):
    return [p for p in pids if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"]


def test_it_starts_and_stops_any_number_of_times():
    network = QuickNetwork(servers=1, trainers=1)
    for use in (network.client, lambda: network.rpc_url, lambda: network.contract):
        with pytest.raises(TdmlError, match=r"not running\. Call start"):
            use()
    network.stop()
    try:
        pids = [node.pid for node in network.start().nodes]
        assert [node.pid for node in network.start().nodes] == pids
        network.stop()
        network.stop()
        assert not alive(pids) and not network.home.exists()
        with pytest.raises(TdmlError, match="not running"):
            network.client()
        run = network.start().client().submit(small_job(pipelines=1, rounds=1))
        assert (run.id, run.wait().status) == (1, "completed")
    finally:
        network.stop()


def test_one_that_is_never_stopped_ends_with_the_interpreter():
    script = """
import gc, psutil
from tdml_client import LocalNetwork
network = LocalNetwork(servers=0, trainers=0, validators=0)
network.stop()
home = network.start().home
del network
gc.collect()
print(home, home.exists(), *(each.pid for each in psutil.Process().children(recursive=True)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    home, existed, *pids = done.stdout.split()
    assert existed == "True" and len(pids) >= 4
    assert not alive(map(int, pids)) and not Path(home).exists()


@pytest.mark.exhaustive
def test_a_script_that_is_terminated_in_mid_job_leaves_no_folder(tmp_path):
    script = """
from tdml_client import LocalNetwork
from tests.end_to_end.jobs import small_job
with LocalNetwork(servers=1, trainers=1) as network:
    run = network.client().submit(small_job(pipelines=1, rounds=1000))
    run._waiter.until(lambda job: job.rounds_done)
    print("training", flush=True)
    run.wait()
"""
    variables = {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | variables, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline() == b"training\n"
            family = psutil.Process(process.pid).children(recursive=True)
            assert list(tmp_path.glob("tdml-network-*/chain"))
        finally:
            process.terminate()
    assert not alive(each.pid for each in psutil.wait_procs(family, 30)[1])
    assert not list(tmp_path.glob("tdml-*"))
