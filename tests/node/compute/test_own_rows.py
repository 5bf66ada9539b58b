import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tdml.core import AbandonedError
from tdml.core.tensors import TensorSpec
from tdml.crypto.keys import Identity
from tdml.graph.ir import Column
from tdml.privacy.plan import Privacy
from tdml.protocol.terms import Role
from tdml.storage.folder import FolderStore
from tdml.training.recipe import Recipe
from tdml.training.spec import Task
from tdml_node.compute.own_rows import OwnRows
from tdml_node.privacy.accounts import PrivacyLimitError
from tdml_node.privacy.budget import PrivacyBudget
from tdml_node.settings import NodeSettings
from tests.client.test_members import notice
from tests.scheduling.postings import job_for
from tests.wallets import seeded_wallet

TASK = Task(None, None, None, None, None)


def node_with(home, rows=300):
    """It is seated in a job whose notice has an epsilon."""
    home.mkdir()
    save_file({"0": torch.arange(rows * 8.0).view(rows, 8)}, home / "rows")
    settings = NodeSettings(
        **dict.fromkeys(("rpc_url", "contract", "password"), ""),
        role=Role.TRAINER,
        home=home,
        memory_bytes=1,
        datasets={"visits": home / "rows"},
        max_epsilon=3.0,
    )
    host = SimpleNamespace(privacy=PrivacyBudget(settings), disk_lock=threading.Lock())
    return SimpleNamespace(
        settings=settings,
        host=host,
        deployment="chain",
        address="member",
        store=FolderStore(home / "blobs"),
        identity=Identity(seeded_wallet()),
        job=lambda _: job_for(notice(1.0), [None], []),
    )


def spec_with(epsilon):
    recipe = Recipe(
        optimizer="SGD",
        groups=(),
        batch_size=10_000,
        segments=1,
        rounds=9,
        steps_per_round=1,
        privacy=epsilon and Privacy(epsilon, 1e-5, 1.0),
    )
    program = SimpleNamespace(columns=[Column("0", TensorSpec("float32", (8,)))])
    return SimpleNamespace(recipe=recipe, program=program)


@pytest.mark.parametrize("epsilon", [None, 3.5])
def test_the_spec_decides_whatever_the_notice_says_and_no_row_is_read(tmp_path, epsilon):
    rows = OwnRows(node := node_with(tmp_path / "home"), 1)
    with pytest.raises(PrivacyLimitError, match="--max-epsilon"):
        rows.load(spec_with(epsilon))
    assert node.store.used_bytes() == 0


def test_the_room_that_the_rows_take_does_not_give_their_number(tmp_path, monkeypatch):
    monkeypatch.setattr("tdml_node.privacy.budget.noised_count", lambda *_: 300)
    nodes = [node_with(tmp_path / str(rows), rows) for rows in (250, 301)]
    for node in nodes:
        OwnRows(node, 1).load(spec_with(1.0))
    assert nodes[0].store.used_bytes() == nodes[1].store.used_bytes() > 0


def test_a_fault_that_keeps_coming_back_spends_only_two_runs_of_an_attempt(tmp_path):
    (rows := OwnRows(node_with(tmp_path / "home"), 1)).load(spec_with(1.0))
    first, second = (SimpleNamespace(round=1, attempt=n, opened=n) for n in (1, 2))
    tasks = [rows.for_run(TASK, first) for _ in range(2)]
    with pytest.raises(AbandonedError, match="2 runs"):
        rows.for_run(TASK, first)
    tasks.append(rows.for_run(TASK, second))
    assert tasks[0].privacy.epsilon < tasks[1].privacy.epsilon < tasks[2].privacy.epsilon
    assert tasks[0].own_rows.rows == 300
