"""Optimizer state on real nodes: it stays with trainers, and appeals and receipts rebuild it."""

from types import SimpleNamespace

import pytest

from tdml.core import decode
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Ruling
from tdml.receipts.receipt import Receipt
from tdml_client.verification import verify
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.trials import (
    honest,
    node_called,
    on_chain,
    reason_for,
    skip_ahead,
    submit_with,
)

pytestmark = pytest.mark.slow

WINDOW_SECONDS = 3600


@pytest.fixture(scope="module")
def settled():
    with QuickNetwork(servers=3, trainers=3, validators=2, adversaries=["forged-state"]) as network:
        client, sound = network.client(), honest(network, "trainer")
        forger = node_called(network, "forged-state")

        def submit(trainers, **settings):
            settings = {"rounds": 3, "appeal_window": WINDOW_SECONDS} | settings
            return submit_with(client, network, trainers, **settings)

        runs = {
            "honest": submit(sound, stages=2, rounds=7, audit_rate=0),
            "drawn": submit([forger, *sound], audit_rate=1),
            "suspected": submit([forger, *sound], audit_rate=0, bond="0.1 ether"),
        }
        for run in runs.values():
            on_chain(run, lambda job: not job.running)
        ruling = runs["honest"].appeal(7, sound[1])
        for name in ("drawn", "suspected"):
            on_chain(runs[name], lambda job: job.appeals and not job.open_appeals)
        skip_ahead(network, WINDOW_SECONDS + 10)
        yield SimpleNamespace(network=network, runs=runs, forger=forger, ruling=ruling)


def verified(settled, name, folder):
    (run := settled.runs[name]).wait()
    network = settled.network
    return verify(run.fetch(folder, evidence=True), network.rpc_url, network.contract, replay=True)


def test_a_panel_and_a_receipt_replay_a_late_round_whose_state_was_not_handed_in(settled, tmp_path):
    assert settled.ruling == "upheld"
    found = verified(settled, "honest", tmp_path)
    assert (found.problems, found.replayed) == ((), 0)
    assert found.rerun == found.segments == 7 * 2 * 4


@pytest.mark.parametrize(
    ("name", "round", "reason"),
    [("drawn", 1, Reason.REPLAY_MISMATCH), ("suspected", 2, Reason.FORGED_STATE)],
)
def test_a_trainer_that_forges_its_state_is_convicted_and_loses_its_appeal(
    settled, name, round, reason, caplog
):
    result, job = settled.runs[name].wait(), on_chain(settled.runs[name])
    assert reason_for(job.attempt(round, 1), settled.forger) is reason
    assert [(each.subject, each.ruling) for each in job.appeals] == [
        (settled.forger, Ruling.UPHELD)
    ]
    assert (result.status, result.slashed) == ("completed", {settled.forger: job.terms.bond})
    assert_books_balance(result)
    # Nobody can take its place, and the client is told what that costs.
    assert result.unread_rows > 0
    assert f"{result.unread_rows} rows that were due were not trained on" in caplog.text
    assert "in 3 rounds, from 1 to 3" in caplog.text
    assert job.history[0].undone == (name == "suspected")


def test_a_receipt_shows_the_round_in_which_a_state_was_forged(settled, tmp_path):
    """That round was rolled back, so the model is sound."""
    found = verified(settled, "suspected", tmp_path)
    assert found.problems == ()
    forged, caught, *_ = decode((tmp_path / "receipt.json").read_bytes(), Receipt).attempts
    assert (forged.round, forged.undone) == (1, True)
    assert (caught.rollback, caught.verdicts[settled.forger]) == (1, "fraud")
