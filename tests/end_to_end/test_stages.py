import os
import signal

import pytest
import torch
from torch import nn

from tdml_client import JobError
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.training.harness import largest_gap

pytestmark = pytest.mark.slow


def trainers_of(round):
    return [seat for seat in round.seats if seat.role == "trainer"]


@pytest.mark.main_case
def test_two_pipelines_of_two_stages_give_the_weights_of_one_stage(client):
    jobs = [small_job(stages=stages, micro_batches=2, clip_norm=1.0) for stages in (1, 2)]
    whole, split = (run.wait() for run in [client.submit(job) for job in jobs])
    seats = trainers_of(split.rounds[-1])
    assert [(seat.pipeline, seat.stage) for seat in seats] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert all(seat.verdict == "accepted" and split.payouts[seat.address] for seat in seats)
    assert largest_gap(split.state_dict, whole.state_dict) == 0
    assert_books_balance(split)


@pytest.mark.parametrize(
    ("stage", "adversary"),
    [
        (0, "bad-activations"),
        (1, "sign-flip"),
        (2, "bad-gradients"),
        pytest.param(0, "sign-flip", marks=pytest.mark.exhaustive),
        pytest.param(1, "bad-activations", marks=pytest.mark.exhaustive),
        pytest.param(1, "bad-gradients", marks=pytest.mark.exhaustive),
        pytest.param(1, "two-faced", marks=pytest.mark.exhaustive),
        pytest.param(2, "sign-flip", marks=pytest.mark.exhaustive),
    ],
)
def test_a_cheat_in_any_stage_is_convicted_alone_and_its_neighbours_are_paid(stage, adversary):
    with QuickNetwork(servers=2, trainers=6, adversaries=[*[None] * stage, adversary]) as network:
        result = network.client().submit(small_job(stages=3, micro_batches=2, rounds=1)).wait()
        (cheat,) = network.hostile()
    seats = result.rounds[0].seats
    convicted = [(seat.address, seat.stage) for seat in seats if seat.verdict == "fraud"]
    assert convicted == [(cheat, stage)]
    assert list(result.slashed) == [cheat]
    assert len(seats) == 8
    assert [seat.address for seat in seats if not result.payouts.get(seat.address)] == [cheat]
    assert_books_balance(result)


@pytest.mark.exhaustive
def test_a_server_that_alters_or_withholds_a_tensor_gets_no_trainer_slashed():
    adversaries = ["alter-relay", "withhold-relay"]
    with QuickNetwork(servers=3, trainers=6, adversaries=adversaries) as network:
        job = small_job(pipelines=3, stages=2, rounds=1, steps_per_round=2, round_timeout=8)
        result = network.client().submit(job).wait()
        hostile = network.hostile()
    verdicts = result.rounds[0].verdicts
    assert result.status == "completed"
    assert [seat.verdict for seat in trainers_of(result.rounds[0])].count("accepted") == 2
    assert set(result.slashed) <= set(hostile)
    assert all(verdicts[server] == "absent" for server in hostile)
    assert not any(result.payouts.get(server) for server in hostile)
    assert_books_balance(result)


def wide_job(**settings):
    """Whole, it needs about 134 MiB of a trainer, and each half less than 120 MiB."""
    torch.manual_seed(0)
    hidden = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    model = nn.Sequential(nn.Linear(12, 1024), *hidden, nn.Linear(1024, 3))
    return small_job(model, **{"pipelines": 1, "rounds": 1, "steps_per_round": 1} | settings)


@pytest.mark.exhaustive
def test_a_model_too_large_for_one_trainer_is_refused_whole_and_trains_in_stages():
    with QuickNetwork(servers=1, trainers=3, trainer_memory="120 MiB") as network:
        client = network.client()
        with pytest.raises(JobError, match=r"needs 1\d\d\S* MiB.*offers 120\S* MiB"):
            client.submit(wide_job())
        run = client.submit(wide_job(stages="auto"))
        seats = trainers_of(run.wait().rounds[0])
    assert run.id == 1
    assert [seat.verdict for seat in seats] == ["accepted", "accepted"]


def test_a_posted_job_that_fits_no_applicant_is_refunded_with_the_numbers():
    with QuickNetwork(servers=1, trainers=3, trainer_memory=["1 GiB", "80 MiB", "80 MiB"]) as net:
        os.kill(net.of_role("trainer")[0].pid, signal.SIGKILL)  # it stays in the registry
        client = net.client()
        run = client.submit(wide_job(stages="auto", hire_timeout=10))
        with pytest.raises(JobError, match=r"1 ether was refunded.*needs \S+ MiB.*offers 80"):
            run.wait()
