"""Nothing that one job does to a worker's card reaches the next job."""

from functools import partial

import pytest
import torch
from msgspec.structs import replace

from tdml.modes.placement import Placement
from tdml.proof.executor import OutOfMemoryError, WorkerError
from tdml.proof.trace import Numerics
from tdml.protocol.state import Seat
from tdml_node.validator.reproduce_failure import error_of
from tdml_node.workers import hardware
from tdml_node.workers.distributed import DistributedExecutor
from tdml_node.workers.pool import ProcessPool
from tests.cards import ON_CARD, needs_card
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import shared_fork_server
from tests.node.workers import work
from tests.training.harness import Trial

pytestmark = needs_card


@pytest.fixture
def pool():
    return ProcessPool(shared_fork_server(), ON_CARD)


def test_a_card_is_found_and_one_that_is_not_there_is_not():
    assert hardware.free_card_bytes(shared_fork_server(), "cuda") > 0
    assert hardware.free_card_bytes(shared_fork_server(), "cuda:99") is None


def test_work_goes_on_after_a_device_side_assert(pool):
    with pytest.raises(WorkerError, match="device-side assert") as caught:
        pool.run(work.look_up, 4)
    assert (caught.type, pool.run(work.look_up, 3)) == (WorkerError, 1)


def test_work_goes_on_after_an_assert_that_the_work_caught(pool):
    assert "device-side assert" in pool.run(error_of, partial(work.look_up, 4))
    assert pool.run(work.look_up, 3) == 1


def test_a_kernel_that_was_taken_for_lack_of_memory_gives_no_result(pool):
    usual = ProcessPool(shared_fork_server(), ON_CARD).run(work.convolve, None)
    with pytest.raises(OutOfMemoryError, match="kernels that a replay uses"):
        pool.run(work.convolve, 24 * 2**20)
    assert torch.equal(pool.run(work.convolve, None), usual)


def test_a_cluster_with_more_cards_than_the_validator_is_not_replayed():
    executor, trial = DistributedExecutor(shared_fork_server(), ON_CARD), Trial(small_job())
    profile = replace(executor.profile, ranks=torch.cuda.device_count() + 1, parallelism="data")
    probe = Placement(trial.spec).probe(Seat("", 0, 0), trial.cuts(1))
    obstacle = executor.why_not_replayable(trial.spec, probe, Numerics(profile, ""))
    assert "need a card each" in obstacle
