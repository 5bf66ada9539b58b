"""A validator whose workers are on two Ray nodes, one of which is lost as it replays."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tdml.protocol.terms import Verdict
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.trials import honest, node_called, on_chain
from tests.node.workers.ray.clusters import SOURCES, RayCluster, wait_until

pytestmark = pytest.mark.exhaustive

HANG_IN_THE_FIRST_REPLAY = """
import os, sys, threading
replaying = False

def watch(event, arguments):
    global replaying
    replaying |= event == "pickle.find_class" and arguments[0] == "tdml.proof.replay"
    if replaying and event == "open" and str(arguments[0]).startswith({store!r}):
        try:
            os.symlink(os.environ["PYTHON_NODE_NAME"], {mark!r})
        except FileExistsError:
            return
        threading.Event().wait()

if "tdml_node.workers.forkserver" in sys.orig_argv:
    sys.addaudithook(watch)
"""


@contextmanager
def validator_on(cluster, network, folder):
    """Gives its address, and its log."""
    options = {
        "rpc-url": network.rpc_url,
        "contract": network.contract,
        "home": folder / "home",
        "store": folder / "store",
        "executor": cluster.address,
        "threads": 1,
        "memory": "2GiB",
    }
    command = [sys.executable, "-m", "tdml_node.cli", "validator", "--any-panel", "--no-panels"]
    command += [f"--{name}={value}" for name, value in options.items()]
    environment, log = os.environ | cluster.credentials | {"PYTHONPATH": SOURCES}, folder / "log"
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as daemon:

        def ready():
            if daemon.poll() is not None:
                pytest.fail("The validator did not start.")
            return re.search(r"The validator (\w+) is ready.* 2 worker", log.read_text())

        try:
            yield wait_until(ready)[1], log
        finally:
            daemon.terminate()
            print(log.read_text())
    assert daemon.returncode == 0


def test_a_ray_node_that_dies_in_a_replay_changes_no_digest_and_no_verdict(tmp_path):
    mark = tmp_path / "replaying"
    hook = HANG_IN_THE_FIRST_REPLAY.format(store=str(tmp_path / "store"), mark=str(mark))
    (tmp_path / "sitecustomize.py").write_text(hook)
    with (
        QuickNetwork(servers=2, trainers=4, adversaries=["sign-flip"]) as network,
        RayCluster() as cluster,
    ):
        for name in ("first", "second"):
            cluster.add(name, {"PYTHONPATH": f"{tmp_path}{os.pathsep}{SOURCES}"})
        client, cheat = network.client(), node_called(network, "sign-flip")
        sound = [*honest(network, "trainer"), *honest(network, "server")]

        def submit(validator, *hostile, **settings):
            return client.submit(
                small_job(validator=validator, allow=[*hostile, *sound], **settings)
            )

        (local,) = honest(network, "validator")
        staged, sparse = {"pipelines": 1, "stages": 2}, {"compression": "sparse", "pipelines": 2}
        undisturbed = [submit(local, **each) for each in (staged, sparse)]
        with validator_on(cluster, network, tmp_path) as (validator, log):
            cheated = submit(validator, cheat, **staged)
            wait_until(mark.is_symlink)
            assert not on_chain(cheated).history
            cluster.kill(mark.readlink().name)
            results = [run.wait() for run in (cheated, submit(validator, **sparse))]
            assert "its work is run again" in log.read_text()

        assert [each.digest for each in results] == [run.wait().digest for run in undisturbed]
        assert [set(each.slashed) for each in results] == [{cheat}, set()]
        verdicts = [pair for a in on_chain(cheated).history for pair in a.outcome.verdicts.items()]
        assert [pair for pair in verdicts if not pair[1].paid] == [(cheat, Verdict.FRAUD)]
        assert_books_balance(results[0])
