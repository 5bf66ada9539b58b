"""Every release opens the folders that earlier ones wrote. tests/saved/make.py writes them."""

import math
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tdml.core import TdmlError
from tdml_client.verification import verify
from tests.end_to_end.networks import QuickNetwork
from tests.saved.make import SIZE, saved_job

ARCHIVES = sorted((Path(__file__).parents[1] / "saved").glob("*.tar.xz"))


class KeepingNetwork(QuickNetwork):
    """The saved job's retention period ended long ago."""

    def _settings(self, role, number):
        return replace(super()._settings(role, number), retention_seconds=math.inf)


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return folder / "network", folder / "fetched"


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_saved_network_verifies_its_receipt_serves_its_model_and_runs_on(archive, tmp_path):
    home, fetched = unpack(archive, tmp_path)
    with KeepingNetwork(**SIZE, home=home) as network:
        checked = verify(fetched, network.rpc_url, network.contract)
        assert (checked.problems, checked.job, checked.aggregates) == ((), 1, 2)

        client = network.client()
        old = client.attach(1).wait(60)
        assert old.digest == checked.model
        saved = load_file(fetched / "model.safetensors")
        torch.testing.assert_close(old.state_dict, saved, rtol=0, atol=0)

        new = client.submit(saved_job()).wait(120)
        assert (new.status, set(new.payouts)) == ("completed", set(old.payouts))


@pytest.mark.parametrize("name", ["network.json", "validator-0/node.json"])
def test_a_folder_from_a_later_release_gets_a_clear_message(name, tmp_path):
    home, _ = unpack(ARCHIVES[-1], tmp_path)
    (home / name).write_text('{"version":999,"body":{}}')
    with (
        pytest.raises(TdmlError, match=r"format version 999.*Upgrade TDML"),
        KeepingNetwork(**SIZE, home=home),
    ):
        pass
