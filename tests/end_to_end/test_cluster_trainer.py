"""A trainer under torchrun, started by the example's own script."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork
from tests.training.harness import Trial, largest_gap

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "cluster.sh"


@contextlib.contextmanager
def cluster(network, client, parallelism):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = ["--parallelism", parallelism, "--threads", "1", "--device", "cpu"]
    command = [SCRIPT, "--rpc-url", network.rpc_url, "--home", network.home / "cluster", *options]
    launcher = psutil.Popen(command, env=os.environ | {"PATH": path}, stdin=subprocess.DEVNULL)
    try:
        eventually(lambda: len(client._session.watch.ledger.nodes) == 3 or launcher.poll(), 200)
        assert launcher.poll() is None
        yield launcher
    finally:
        for process in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()


def wide_job(**settings):
    torch.manual_seed(0)
    layers = [nn.Linear(12, 160), nn.Tanh(), nn.Linear(160, 160), nn.Tanh(), nn.Linear(160, 3)]
    return small_job(nn.Sequential(*layers), pipelines=1, audit_rate=1, **settings)


@pytest.mark.exhaustive
@pytest.mark.parametrize("parallelism", ["tensor", "data"])
def test_two_ranks_pass_exact_audits_and_a_lost_rank_costs_no_bond(client, parallelism):
    alone = client.submit(wide_job(rounds=3)).wait()
    with QuickNetwork(servers=1, trainers=0) as network:
        own = network.client()
        with cluster(network, own, parallelism) as launcher:
            run = own.submit(wide_job(rounds=3, round_timeout=120))
            next(run.follow())
            (second,) = [each for each in launcher.children() if each.environ().get("RANK") == "1"]
            second.send_signal(signal.SIGKILL)
            assert run._job.running, "the job ended before the rank was lost"
            result = run.wait()
    assert result.status == "completed"
    assert not result.slashed
    assert all(set(each.verdicts.values()) == {"accepted"} for each in result.rounds)
    torch.testing.assert_close(result.state_dict, alone.state_dict, atol=1e-5, rtol=1e-4)


@pytest.mark.exhaustive
def test_two_ranks_run_a_portable_job_unspread():
    with QuickNetwork(servers=1, trainers=0) as network:
        own = network.client()
        with cluster(network, own, "tensor"):
            result = own.submit(wide_job(arithmetic="portable")).wait()
    assert all(set(each.verdicts.values()) == {"accepted"} for each in result.rounds)
    assert largest_gap(result.state_dict, Trial(wide_job(arithmetic="portable")).train()) == 0
