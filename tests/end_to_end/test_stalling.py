"""Seats that open nothing, slowly, gain nothing by it."""

import pytest

from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import on_chain, submit_with

pytestmark = pytest.mark.slow


def test_three_cheating_stages_cannot_run_out_the_validators_clock():
    """The terms are the stock client's."""
    with QuickNetwork(servers=1, trainers=3, adversaries=["stall"] * 3) as network:
        cheats = network.hostile()
        run = submit_with(network.client(), network, cheats, stages=3, round_timeout=10)
        job = on_chain(run, lambda job: job.history or not job.running)
    assert job.history[0].outcome, f"The job is {job.status}: {job.end_reason}."
    assert job.convicted and job.convicted <= set(cheats)
    assert not any(job.earned.get(each) for each in cheats)
