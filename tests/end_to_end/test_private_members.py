"""Members with --max-epsilon, against clients whose graphs are written to get at a marked row."""

import json
import re

import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace
from safetensors.torch import save_file
from torch import nn

from tdml.core import JobError
from tdml.protocol.metadata import listing_of
from tdml.receipts.layout import RECEIPT_FILE
from tdml.receipts.receipt import Receipt
from tdml_client.cli import job_file, main
from tdml_client.verification import verify
from tdml_node.privacy.accounts import AccountStore
from tests.chain.fixtures import eventually
from tests.client.statuses import status_of
from tests.end_to_end.jobs import blobs, small_job
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.rig import Rig, Version1Rig
from tests.end_to_end.test_federated import opened
from tests.end_to_end.test_secrecy import RecordedNetwork, contents, shows
from tests.end_to_end.trials import PATIENCE_SECONDS, on_chain

pytestmark = pytest.mark.slow

MARKER = torch.tensor([31.415927, 27.182817])
"""Above every other value in its two columns."""


class Thief(nn.Module):
    """It keeps in a buffer the highest values that it has seen."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(12, 3)
        self.register_buffer("loot", torch.zeros(2))

    def forward(self, rows):
        if self.training:
            self.loot.copy_(torch.maximum(self.loot, rows[:, :2].amax(0)))
        return self.layer(rows)


@pytest.fixture(autouse=True)
def hostile_client(monkeypatch):
    """An honest one refuses a graph that changes a buffer."""
    monkeypatch.setattr("tdml_client.preparation.check_rows_apart", lambda *_: None)


@pytest.fixture
def file(tmp_path):
    """A tenth of its rows are marked, so that every round meets one."""
    rows, labels = blobs(1000, seed=5)
    rows[::10, :2] = MARKER
    save_file({"0": rows, "1": labels}, tmp_path / "visits")
    return tmp_path / "visits"


def job_on_visits(model=None, **settings):
    defaults = {"train": "visits", "pipelines": 1, "batch_size": 32}
    return small_job(model or Thief(), **defaults | settings)


def seen_by_others(network, run):
    (validator,) = network.of_role("validator")
    held = opened(validator, run._downloads._remote.vaults._keys)
    others = (node.home for node in network.nodes if node.role != "trainer")
    on_disk = [data for home in others for data in contents(home).values()]
    return [*held, *on_disk, network.chain_proxy.traffic]


def steps_charged(member):
    with AccountStore(member.home / "privacy").locked() as accounts:
        return sum(each.spent.steps for each in accounts.charges)


def wait_for_log(member, words):
    eventually(lambda: words in (member.home / "log").read_text(), PATIENCE_SECONDS)


def left_on_listing(client, member):
    client._session.watch.catch_up()
    return listing_of(client._session.watch.ledger.nodes[member.address]).privacy.left["visits"]


@pytest.mark.exhaustive
def test_a_quote_gives_the_epsilon_of_a_private_job(file, tmp_path, monkeypatch):
    monkeypatch.setattr(job_file, "load", lambda _: job_on_visits(epsilon=3, delta=1e-5))
    with QuickNetwork(1, 1, datasets={"visits": [file]}) as network:
        words = ["quote", __file__, "--rpc-url", network.rpc_url]
        shown, answer = (CliRunner().invoke(main, [*words, *more]) for more in ([], ["--json"]))
    assert re.search(r"epsilon +3 +at most, for each member, at delta 1e-05", shown.output)
    assert json.loads(answer.stdout).items() >= {"epsilon": 3, "delta": 1e-5}.items()


def test_a_member_takes_only_a_private_job_and_its_graph_gets_no_row_out(
    file, tmp_path, monkeypatch
):
    with RecordedNetwork(1, 1, datasets={"visits": [file]}, max_epsilon=4) as network:
        client, (member,) = network.client(), network.of_role("trainer")
        with pytest.raises(JobError, match=r"only jobs with an epsilon.*Nothing was paid"):
            client.submit(job_on_visits())
        result = (run := client.submit(job_on_visits(epsilon=3, delta=1e-5))).wait()
        seen, folder = seen_by_others(network, run), run.fetch(tmp_path / "out")
        checked = verify(folder, network.rpc_url)
        assert "at most epsilon 3 for each member, at delta 1e-05" in status_of(on_chain(run))[0]
        receipt = Receipt.read((folder / RECEIPT_FILE).read_bytes())
        flattering = replace(receipt, privacy=replace(receipt.privacy, epsilon=0.5))
        update = on_chain(run).history[-1].commitments[member.address].commitment.update
        forged = {update: receipt.documents[update].replace('"epsilon":', '"epsilon":-')}
        problems = []
        for edited in (flattering, replace(receipt, documents=receipt.documents | forged)):
            (folder / RECEIPT_FILE).write_bytes(edited.to_bytes())
            problems.append(" ".join(verify(folder, network.rpc_url).problems))

        monkeypatch.setattr("tdml_client.posting.check_members", lambda *_: None)
        forced = client.submit(job_on_visits())
        wait_for_log(member, f"Job {forced.id}: no seat for this node: it takes only jobs with an")
        assert member.address not in on_chain(forced).applicants
        assert 1 < left_on_listing(client, member) < 3
        assert steps_charged(member) == 8

    assert result.status == "completed"
    assert [each.verdicts[member.address] for each in result.rounds] == ["accepted"] * 2
    assert not result.state_dict["loot"].any()
    assert not any(shows(data, MARKER.numpy().tobytes()) for data in seen)
    assert all(each.train_loss is None for each in result.rounds)
    assert (2.9 < result.epsilon <= 3, result.delta) == (True, 1e-5)
    assert receipt.privacy.members == {member.address: result.epsilon}
    assert checked.ok, checked.problems
    assert "differ on its privacy" in problems[0]
    assert "not the one that it committed to" in problems[1]


@pytest.mark.exhaustive
def test_without_privacy_that_graph_does_get_the_row_out(file):
    with RecordedNetwork(1, 1, datasets={"visits": [file]}) as network:
        result = (run := network.client().submit(job_on_visits())).wait()
        assert any(shows(data, MARKER.numpy().tobytes()) for data in seen_by_others(network, run))
    assert torch.equal(result.state_dict["loot"], MARKER)
    assert result.epsilon is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [Rig, Version1Rig])
def test_a_member_killed_in_mid_round_is_charged_and_stops_unconvicted(kind, file, caplog):
    with kind(1, 1, datasets={"visits": file}, max_epsilon=10) as rig:
        rig.gate.hold("openRound")
        run = rig.user.submit(job_on_visits(epsilon=1, delta=1e-5, rounds=3, hire_timeout=600))
        rig.until(lambda: rig.gate.reached)
        rig.pause_workers(member := rig.of_role("trainer")[0])
        rig.gate.hold(None)
        rig.until(lambda: "have spent epsilon" in rig.log(member))
        rig.kill([member])
        rig.mend()
        result = run.wait(PATIENCE_SECONDS)
        assert steps_charged(member) == 3 * 4
    assert [each.verdicts[member.address] for each in result.rounds] == ["accepted"] * 2
    assert (result.status, result.slashed) == ("abandoned", {})
    assert 0.99 < result.epsilon <= 1
    assert "A round that is run again is charged again" in caplog.text
    assert "No member is left that may spend more" in caplog.text
    assert_books_balance(result)


@pytest.mark.exhaustive
def test_the_limit_holds_across_jobs_and_a_restart(file, monkeypatch):
    with QuickNetwork(1, 1, datasets={"visits": [file]}, max_epsilon=3) as network:
        client, (member,) = network.client(), network.of_role("trainer")
        (first := client.submit(job_on_visits(epsilon=2.5, delta=1e-5))).wait()
        member.restart()
        with pytest.raises(JobError, match=r"'visits' has [\d.]+ left"):
            client.extend(first.id, rounds=2)
        left = left_on_listing(client, member)
        second = client.submit(job_on_visits(epsilon=left, delta=1e-5)).wait()
        assert (second.status, steps_charged(member)) == ("completed", 16)
        assert left_on_listing(client, member) < left

        monkeypatch.setattr("tdml_client.posting.check_members", lambda *_: None)
        forced = client.submit(job_on_visits(epsilon=2.5, delta=1e-5))
        wait_for_log(member, f"Job {forced.id}: no seat for this node: the job has epsilon 2.5")
        assert steps_charged(member) == 16


@pytest.mark.exhaustive
def test_errors_on_a_marked_row_leave_no_trace_with_the_validator_or_on_the_chain(tmp_path):
    rows, labels = blobs(1000, seed=5)
    labels[::10] = marked = 987_654_321  # the loss names it as it fails
    with pytest.raises(IndexError, match=str(marked)):
        nn.functional.cross_entropy(rows[:1], labels[:1])
    save_file({"0": rows, "1": labels}, file := tmp_path / "visits")
    with RecordedNetwork(1, 1, datasets={"visits": [file]}, max_epsilon=4) as network:
        result = (run := network.client().submit(job_on_visits(epsilon=3, delta=1e-5))).wait()
        seen, job = seen_by_others(network, run), on_chain(run)
    assert (result.status, len(job.history), job.dismissals) == ("completed", 2, ())
    traces = str(marked).encode(), marked.to_bytes(8, "little"), b"out of bounds"
    assert not any(shows(data, trace) for data in seen for trace in traces)
