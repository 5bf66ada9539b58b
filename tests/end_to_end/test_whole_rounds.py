"""A job that audits whole rounds, on real processes."""

import pytest

from tdml.protocol.terms import Verdict
from tdml_client import verify
from tdml_node.adversaries.sleeper import EXPOSED_ROUND, FORGED_ROUND
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.trials import PATIENCE_SECONDS, on_chain, said

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_forgery_that_was_not_drawn_is_rolled_back_and_the_receipt_replays(stages, tmp_path):
    """At a rate of 0 the quiet forgery is always missed, and the loud one is a suspect."""
    settings = {"audit": "rounds", "audit_rate": 0, "compression": "sparse", "stages": stages}
    with QuickNetwork(servers=2, trainers=2 * stages + 1, adversaries=["sleeper"]) as network:
        job, (cheat,) = small_job(rounds=EXPOSED_ROUND, **settings), network.hostile()
        run = network.client().submit(job)
        result, state = run.wait(PATIENCE_SECONDS), on_chain(run)
        folder = run.fetch(tmp_path / "model", evidence=True)
        found = verify(folder, network.rpc_url, network.contract, replay=True)
    forged, again = state.attempt(FORGED_ROUND, 1), state.completion_of(FORGED_ROUND)
    assert (result.status, list(result.slashed)) == ("completed", [cheat])
    assert forged.outcome.verdicts[cheat] is Verdict.ACCEPTED
    assert forged.undone and again.start_model == forged.start_model
    for trainer in forged.pipeline(1 - forged.seat(cheat).pipeline).trainers:
        first, second = (each.commitments[trainer].commitment for each in (forged, again))
        assert (second.update, second.attempt) == (first.update, 2)
    assert_books_balance(result)
    assert found.ok, found.problems
    assert found.rerun == found.segments and said(found.notes, "trainers' rounds in the model")


@pytest.mark.exhaustive
def test_a_drawn_stage_that_shows_its_state_only_when_challenged_is_replayed_and_paid():
    """Fewer than one such job in a million has no drawn round that follows an undrawn one."""
    with QuickNetwork(servers=1, trainers=2, adversaries=["open-nothing"]) as network:
        settings = {"audit": "rounds", "audit_rate": 0.5, "pipelines": 1, "stages": 2}
        run = network.client().submit(small_job(rounds=24, round_timeout=10, **settings))
        state = on_chain(run, lambda job: not job.running or any(a.challenges for a in job.history))
    assert [list(each.challenges) for each in state.history if each.challenges] == [
        network.hostile()
    ]
    assert all(v.paid for each in state.history for v in each.outcome.verdicts.values())
