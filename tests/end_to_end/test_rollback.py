"""A forgery that was missed is undone once its forger is convicted, and the job goes on."""

import pytest

from tdml.protocol.terms import Verdict
from tdml_node.adversaries.sleeper import EXPOSED_ROUND, FORGED_ROUND
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import PATIENCE_SECONDS, on_chain

pytestmark = pytest.mark.slow

TRIES = 4
"""The forged segment is drawn one time in ten, and there is then nothing to undo."""


def run_until_the_forgery_is_missed(network, stages):
    client, (cheat,) = network.client(), network.hostile()
    settings = {"stages": stages, "rounds": EXPOSED_ROUND, "steps_per_round": 10}
    for _ in range(TRIES):
        run = client.submit(small_job(**settings, round_timeout=240))
        job = on_chain(run, lambda job: job.convicted or not job.running)
        if job.attempt(FORGED_ROUND, 1).outcome.verdicts[cheat] is Verdict.ACCEPTED:
            return run
        run.wait(PATIENCE_SECONDS)
    pytest.fail("The forgery was never missed.")


@pytest.mark.parametrize("stages", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_honest_pipelines_go_on_from_the_state_that_they_had_before_the_forgery(stages):
    with QuickNetwork(servers=2, trainers=2 * stages + 1, adversaries=["sleeper"]) as network:
        run, (cheat,) = run_until_the_forgery_is_missed(network, stages), network.hostile()
        result, job = run.wait(PATIENCE_SECONDS), on_chain(run)
    forged, again = job.attempt(FORGED_ROUND, 1), job.completion_of(FORGED_ROUND)
    assert (result.status, list(result.slashed)) == ("completed", [cheat])
    assert min(each.round for each in job.history if each.undone) == FORGED_ROUND
    assert forged.undone and again.start_model == forged.start_model
    assert [each.number for each in result.rounds] == list(range(1, EXPOSED_ROUND + 1))

    # Its trainers had deleted that state. From any other, the round would give another update.
    honest = forged.pipeline(1 - forged.seat(cheat).pipeline).trainers
    assert set(again.previous_updates) == set(honest)
    for trainer in honest:
        first, second = (each.commitments[trainer].commitment for each in (forged, again))
        assert (second.update, second.attempt) == (first.update, 2)
    for attempt in job.history:
        unpaid = {seat for seat, verdict in attempt.outcome.verdicts.items() if not verdict.paid}
        assert unpaid <= {cheat}
    assert not job.dismissals
