from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import assert_books_balance


def test_two_runs_of_one_job_give_one_digest(client):
    first, second = (run.wait() for run in [client.submit(small_job()) for _ in range(2)])
    assert first.digest == second.digest
    assert first.rounds[-1].loss < first.rounds[0].loss
    assert_books_balance(first)
