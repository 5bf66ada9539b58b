"""`tdml-node doctor` in its own process, beside real daemons on both versions of the contracts."""

import json
import re

import pytest

from tdml.chain.connection import Connection
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork
from tests.node.commands import PATIENCE_SECONDS, Command
from tests.node.doctor.market import Findings

pytestmark = pytest.mark.exhaustive


class UpgradedNetwork(QuickNetwork):
    _versions = (1, 2)


@pytest.fixture(scope="module")
def upgraded():
    with UpgradedNetwork(servers=1, trainers=2) as network:
        yield network


def doctor(network, node, folder):
    flags = "--json", "--home", node.home, "--rpc-url", network.rpc_url
    with Command(folder, "doctor", *flags) as command:
        exit_code = command.process.wait(PATIENCE_SECONDS)
    assert not command.log
    return Findings(json.loads((folder / "output").read_text()), exit_code)


def test_a_trainer_on_two_deployments_says_once_what_it_computes_with(upgraded):
    log = (upgraded.of_role("trainer")[0].home / "log").read_text()
    assert log.count("It computes with") == 1


def test_it_gives_the_reason_that_the_running_daemon_has_logged(upgraded, tmp_path):
    hired, passed_over = upgraded.of_role("trainer")
    allow = [hired.address, upgraded.of_role("server")[0].address]
    run = upgraded.client().submit(small_job(pipelines=1, rounds=1, allow=allow))
    run.wait(PATIENCE_SECONDS)
    log, said = passed_over.home / "log", rf"Job {run.id}: no seat for this node: (.*)"
    reason = eventually(lambda: re.search(said, log.read_text()))[1]
    head = Connection(upgraded.rpc_url).head()
    found = doctor(upgraded, passed_over, tmp_path)
    found.expect("hiring.job", "note", re.escape(reason), run.id)
    assert found.exit_code == 0 and "hiring.running" in found.named("ok"), found.faults
    found = doctor(upgraded, upgraded.of_role("validator")[0], tmp_path)
    found.expect("hiring.job", "note", "held the job", run.id)
    assert found.exit_code == 0 and "reach.self" in found.named("ok"), found.faults
    assert Connection(upgraded.rpc_url).head() == head
