"""Every release opens the folders that earlier ones wrote. tests/saved/make.py writes them."""

import math
import re
import tarfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file

from tdml.chain.connection import Connection
from tdml.chain.discovery import default_contract
from tdml.chain.disk.log_store import LogStore
from tdml.chain.upgrades import find_deployments, read_ledger
from tdml.core import TdmlError
from tdml_client import Client
from tdml_client.verification import verify
from tdml_node.api.store import EventStore
from tdml_node.privacy.accounts import AccountStore
from tests.chain.devchain import DevChain
from tests.chain.fixtures import eventually
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import on_chain
from tests.node.commands import Command
from tests.saved.make import SIZE, log_files, membership, private_job, saved_job

SAVED = Path(__file__).parents[1] / "saved"


class KeepingNetwork(QuickNetwork):
    """The saved job's retention period ended long ago."""

    def _settings(self, role, number):
        return replace(super()._settings(role, number), retention_seconds=math.inf)


def unpack(version, folder):
    with tarfile.open(SAVED / f"format-{version}.tar.xz") as opened:
        opened.extractall(folder, filter="data")
    return folder / "network", folder / "fetched"


def money(contracts):
    nodes = read_ledger(contracts).nodes.values()
    found = {node.address: (node.stake, node.balance) for node in nodes}
    assert len(found) == 4 and all(map(all, found.values()))
    return found


def deployments_on(chain):
    connection = Connection(chain.url)
    return find_deployments(connection, default_contract(connection))


@pytest.mark.parametrize(
    ("version", "jobs"), [(1, 1), pytest.param(2, 2, marks=pytest.mark.exhaustive)]
)
def test_a_saved_network_verifies_its_receipt_serves_its_model_and_runs_on(version, jobs, tmp_path):
    home, fetched = unpack(version, tmp_path)
    with DevChain(home / "chain") as chain:
        deployed = deployments_on(chain)
        assert len(deployed) == version
        first, before = deployed[0], money(deployed[-1])
    with KeepingNetwork(**SIZE, home=home) as network:
        both = find_deployments(Connection(network.rpc_url), first.address)
        assert [each.address for each in both] == [first.address, network.contract]
        assert money(both[version - 1]) == before
        for each in both:
            checked = verify(fetched, network.rpc_url, each.address)
            assert (checked.problems, checked.job, checked.aggregates) == ((), 1, 2)

        client = network.client()
        old = client.attach(1).wait(60)
        assert old.digest == checked.model
        saved = load_file(fetched / "model.safetensors")
        torch.testing.assert_close(old.state_dict, saved, rtol=0, atol=0)

        with Client(network.rpc_url, first.address) as as_before:
            run = as_before.submit(saved_job())
            new, job = run.wait(120), on_chain(run)
        assert (job.id, job.contracts_version) == (jobs + 1, 2)
        assert (new.status, set(new.payouts)) == ("completed", set(old.payouts))

        run = client.extend(1, rounds=1)
        assert (run.wait(120).status, on_chain(run).contracts_version) == ("completed", 2)
        contract = network.contract
    with KeepingNetwork(servers=0, trainers=0, validators=0, home=home) as network:
        assert network.contract == contract


def test_saved_logs_and_the_saved_index_open_with_all_that_the_chain_has(tmp_path):
    """A pruned chain could not give them again, so no release may discard them."""
    home, _ = unpack(2, tmp_path)
    with DevChain(home / "chain") as chain:
        connection, deployed = Connection(chain.url), deployments_on(chain)
        head = connection.head().number
        logs = {each.address: connection.logs(each.addresses, 0, head) for each in deployed}

    def held_by(store):
        with closing(store), store.transaction():
            store.check()
            return list(store.logs(-1, head))

    index, *ledgers = log_files(home)
    assert len(ledgers) == 4 * len(deployed)
    for path in ledgers:
        assert held_by(LogStore(path)) == list(logs[path.stem.partition("-")[2]])
    everything = (log for each in logs.values() for log in each)
    assert held_by(EventStore(index.parent)) == sorted(everything, key=lambda e: (e.block, e.index))


@pytest.mark.exhaustive
def test_a_saved_member_adds_to_what_its_rows_have_spent_and_the_api_to_its_index(tmp_path):
    home, _ = unpack(2, tmp_path)
    with KeepingNetwork(**SIZE, **membership(home), home=home) as network:
        assert network.client().submit(private_job(epsilon=1)).wait(120).status == "completed"

        def shown():
            page = httpx.get(f"{network.api_url}/v1/jobs", trust_env=False).json()
            return {each["id"]: each["end_reason"] for each in page["items"]}

        eventually(lambda: shown() == dict.fromkeys((1, 2, 3), "completed"), 60)
        assert not re.search("damaged|Rebuilding", network.complaints())
    with AccountStore(home / "trainer-0" / "privacy").locked() as accounts:
        (file,) = accounts.files
        assert [(each.file, each.spent.steps) for each in accounts.charges] == [(file, 4)] * 2


def test_the_deploy_step_of_compose_upgrades_a_saved_chain_once(tmp_path):
    home, _ = unpack(1, tmp_path)
    with DevChain(home / "chain") as chain:
        connection = Connection(chain.url)
        (first,) = find_deployments(connection, default_contract(connection))
        before = money(first)
        said = [
            Command(tmp_path, "deploy", "--json", TDML_RPC_URL=chain.url).answer() for _ in range(2)
        ]
        old, new = find_deployments(connection, first.address)
        assert [(each["contract"], each["newest"], each["new"]) for each in said] == [
            (old.address, new.address, now) for now in (True, False)
        ]
        assert money(old) == before and len(read_ledger(new).admitted) == 1


@pytest.mark.parametrize("name", ["network.json", "validator-0/node.json"])
def test_a_folder_from_a_later_release_gets_a_clear_message(name, tmp_path):
    home, _ = unpack(2, tmp_path)
    (home / name).write_text('{"version":999,"body":{}}')
    with (
        pytest.raises(TdmlError, match=r"format version 999.*Upgrade TDML"),
        KeepingNetwork(**SIZE, home=home),
    ):
        pass
