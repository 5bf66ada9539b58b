import pytest
import torch

from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import assert_books_balance
from tests.training.harness import Trial, largest_gap, largest_move


@pytest.mark.main_case
def test_two_runs_of_one_job_give_one_digest(client):
    jobs = [small_job(), small_job(), small_job(seed=1)]
    first, second, reseeded = (run.wait() for run in [client.submit(job) for job in jobs])
    assert first.digest == second.digest != reseeded.digest
    assert first.rounds[-1].loss < first.rounds[0].loss
    assert_books_balance(first)


def test_a_job_that_does_not_say_how_many_pipelines_is_a_plain_loop(client):
    job = small_job(pipelines=None, rounds=4, steps_per_round=5)
    trained, trial = client.submit(job).wait().state_dict, Trial(job)
    assert largest_move(trial, trained) > 0.1
    torch.testing.assert_close(trained, dict(trial.plain_loop()), rtol=0, atol=1e-5)
    assert largest_gap(trained, trial.train()) == 0


def test_where_money_is_real_a_job_with_no_panel_is_warned_of(client, monkeypatch):
    def is_warned(**settings):
        return any("no panel" in each for each in client.quote(small_job(**settings)).warnings)

    assert not is_warned()
    monkeypatch.setattr("tdml_client.submission.has_play_money", lambda _: False)
    assert is_warned() and not is_warned(panel=[])
