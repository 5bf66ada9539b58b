"""Trainers that do no work, open nothing or forge early rounds, over real processes."""

from types import SimpleNamespace

import pytest

from tdml.protocol.reasons import Reason
from tdml.protocol.state import Rollback
from tdml.protocol.terms import Verdict
from tdml_client.verification import verify
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.trials import (
    first_attempt,
    honest,
    node_called,
    on_chain,
    reason_for,
    submit_with,
)

pytestmark = pytest.mark.slow

IDLERS = ["idle", "idle-by-nan", "idle-by-zeros"]
OPENING_SECONDS = 15


@pytest.fixture(scope="module")
def trials():
    """Jobs that run side by side on one network. It has no panel, so each settles as it ends."""
    adversaries = [*IDLERS, "escalate", "open-nothing"]
    with QuickNetwork(servers=4, trainers=7, adversaries=adversaries) as network:
        client, others = network.client(), honest(network, "trainer")

        def submit(names, honest_count, **settings):
            cast = [node_called(network, name) for name in names] + others[:honest_count]
            return submit_with(client, network, cast, **settings)

        runs = {
            "unopened": submit(["open-nothing"], 1, audit_rate=0.5, round_timeout=OPENING_SECONDS),
            "idle": submit(IDLERS, 1, optimizer=None, steps_per_round=10),
            "rollback": submit(["escalate"], 2, rounds=4, audit_rate=0, top_k=3),
            "bounded": submit([], 2, rounds=2, max_update_norm=1e-3),
        }
        yield SimpleNamespace(network=network, **runs)


def verified(trials, run, folder):
    network = trials.network
    return verify(run.fetch(folder, evidence=True), network.rpc_url, network.contract, replay=True)


@pytest.mark.exhaustive
def test_trainers_that_compute_nothing_are_convicted_in_their_first_round(trials):
    attempt, idlers = first_attempt(trials.idle), {node_called(trials.network, n) for n in IDLERS}
    assert {reason_for(attempt, each) for each in idlers} == {Reason.REPLAY_MISMATCH}
    result = trials.idle.wait()
    assert set(result.slashed) == idlers and not idlers & set(result.payouts)


def test_a_conviction_rolls_the_job_back_to_before_the_first_forged_round(trials, tmp_path):
    result, cheat = trials.rollback.wait(), node_called(trials.network, "escalate")
    job = on_chain(trials.rollback)
    first, second, third, caught, *redone = job.history
    assert caught.outcome.rollback == Rollback(2, cheat)
    assert (first.undone, second.undone, third.undone) == (False, True, True)
    assert [(each.round, each.attempt) for each in redone] == [(2, 2), (3, 2), (4, 2)]
    assert redone[0].start_model == first.outcome.model
    others = set(honest(trials.network, "trainer")[:2])
    assert set(redone[0].previous_updates) == others
    assert all(each.outcome.verdicts[seat].paid for each in job.history for seat in others)
    assert (result.status, set(result.slashed)) == ("completed", {cheat})
    assert_books_balance(result)
    assert verified(trials, trials.rollback, tmp_path).problems == ()


def test_honest_updates_beyond_the_bound_are_replayed_in_full_and_verify(trials, tmp_path):
    trials.bounded.wait()
    found = verified(trials, trials.bounded, tmp_path)
    assert found.problems == () and found.replayed == found.segments > 0


def test_a_trainer_that_opens_nothing_is_challenged_and_unpaid(trials, tmp_path):
    attempt, closed = first_attempt(trials.unopened), node_called(trials.network, "open-nothing")
    assert list(attempt.challenges) == [closed] and attempt.challenges[closed].answer
    assert reason_for(attempt, closed) is Reason.NOT_OPENED
    assert attempt.outcome.verdicts[honest(trials.network, "trainer")[0]] is Verdict.ACCEPTED
    result = trials.unopened.wait()
    assert closed not in result.payouts and not result.slashed
    assert verified(trials, trials.unopened, tmp_path).problems == ()
