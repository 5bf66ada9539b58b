import json
import os
import signal

import psutil
import pytest
import urllib3

from tdml.chain.connection import Connection
from tdml.chain.dev import dev_wallet, fund
from tdml.chain.discovery import default_contract
from tdml.chain.sender import Sender
from tests.chain.anvil import running_anvil
from tests.chain.fixtures import eventually
from tests.node.commands import Command
from tests.wallets import seeded_wallet

SMALL = ["--servers", 1, "--trainers", 1, "--chain-port", 0, "--api-port", 0, "--json"]


def test_deploying_again_sends_nothing(tdml_node, chain_url, contract):
    head = Connection(chain_url).head()
    assert tdml_node("deploy").stdout == f"TDML_CONTRACT={contract}\n"
    assert Connection(chain_url).head() == head


def test_a_deployment_is_found_after_an_interrupted_one(tdml_node, contract):
    with running_anvil() as url:
        assert "Run `tdml-node deploy`" in tdml_node("api", TDML_RPC_URL=url).output
        connection, owner = Connection(url), dev_wallet(0)
        fund(connection, owner.address, 10**18)
        Sender(connection, owner).send(seeded_wallet().address, b"")
        deployed = json.loads(tdml_node("deploy", "--json", TDML_RPC_URL=url).stdout)["contract"]
        assert default_contract(connection) == deployed != contract


def test_a_second_chain_keeps_off_the_folder(tdml_node, tmp_path):
    with Command(tmp_path, "chain", "--chain-port", 0) as first:
        first.says("The dev chain is at")
        second = tdml_node("chain", "--chain-port", 0)
    assert second.exit_code == 1
    assert "Another daemon is using" in second.output


def test_up_serves_what_it_prints_and_leaves_nothing_behind(tmp_path):
    with Command(tmp_path, "up", *SMALL) as up:
        said = json.loads(up.says(r"\{.*\}\n"))
        assert default_contract(Connection(said["rpc_url"])) == said["contract"]
        eventually(lambda: urllib3.request("GET", f"{said['api_url']}/healthz").status == 200)
        assert len(urllib3.request("GET", f"{said['api_url']}/v1/nodes").json()["items"]) == 3
        assert up.terminate() == 0
    assert not any(psutil.pid_exists(node["pid"]) for node in said["nodes"])


def test_up_ends_with_0_when_it_is_stopped_before_its_chain_starts(tdml_node, monkeypatch):
    monkeypatch.setattr(
        "tdml_node.runtime.endpoints.require_free", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    assert tdml_node("up", *SMALL).exit_code == 0


@pytest.mark.slow
def test_up_outlives_a_trainer_and_fails_with_its_chain(tmp_path):
    with Command(tmp_path, "up", *SMALL) as up:
        pids = {node["role"]: node["pid"] for node in json.loads(up.says(r"\{.*\}\n"))["nodes"]}
        os.kill(pids["trainer"], signal.SIGKILL)
        up.says("WARNING The trainer-0 process has ended")
        os.kill(pids["chain"], signal.SIGKILL)
        assert up.process.wait() == 1
