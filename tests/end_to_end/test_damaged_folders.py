"""Each kind of damage, to the files that real nodes and a real client have written."""

import shutil

import pytest

from tdml.core import TdmlError
from tdml_client import verify
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig, assert_nobody_lost_anything
from tests.end_to_end.test_damage import Trial, job
from tests.storage.damage import DAMAGES

pytestmark = pytest.mark.exhaustive

each_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)


def files_in(folder):
    return [each for each in sorted(folder.rglob("*")) if each.is_file() and each.stat().st_size]


@pytest.fixture(scope="module")
def rig():
    with Rig(servers=1, trainers=1) as rig:
        yield rig


@pytest.fixture(scope="module")
def fetched(rig, tmp_path_factory):
    run, folder = rig.user.submit(job(1)), tmp_path_factory.mktemp("fetched")
    digest = run.wait(PATIENCE_SECONDS).digest
    run.fetch(folder)
    return folder, digest


@each_damage
def test_a_job_survives_damage_to_the_first_copy_of_every_file_of_every_node(rig, fetched, damage):
    trial, nodes = Trial(rig, job(1)), rig.nodes[1:]
    trial.next_round()
    rig.kill(nodes)
    for node in nodes:
        # Nothing can stand in for a damaged key.
        spared = ("log", "keystore", "copy-of-")
        files = [each for each in files_in(node.home) if not each.name.startswith(spared)]
        first_copies = [
            each for each in files if "copies" not in each.parts and each.name[64:65] != "-"
        ]
        assert node.home / "node.json" in first_copies
        for path in first_copies:
            damage(path)
    trial.restart([])
    result = trial.finish()
    assert result.digest == fetched[1]
    assert_nobody_lost_anything(rig, trial.run, result)
    assert all("node.json" in rig.log(node) for node in nodes)


@each_damage
def test_verify_names_each_damaged_file_of_a_fetched_folder(rig, fetched, damage, tmp_path):
    folder, _ = fetched
    files = files_in(folder)
    assert len(files) >= 2
    for number, file in enumerate(files):
        copy = shutil.copytree(folder, tmp_path / str(number))
        damage(copy / file.relative_to(folder))
        try:
            said = " ".join(verify(copy, rig.rpc_url, rig.contract).problems)
        except TdmlError as error:
            said = str(error)
        assert file.name in said or (file.name == "receipt.json" and "receipt" in said), said


def test_a_kept_network_writes_its_damaged_files_again(tmp_path):
    with QuickNetwork(servers=0, trainers=0, home=tmp_path) as network:
        contract = network.contract
    sound = (tmp_path / "network.json").read_bytes()
    for damage in DAMAGES.values():
        for path in (tmp_path / "network.json", *tmp_path.glob("*/node.json")):
            damage(path)
        with QuickNetwork(servers=0, trainers=0, home=tmp_path) as network:
            assert network.contract == contract
        assert (tmp_path / "network.json").read_bytes() == sound
