"""What a card runs in place of an operator computes the same. These run it on the CPU."""

from unittest.mock import patch

import pytest
import torch

from tests import cards
from tests.graph.jobs import as_on_a_node
from tests.training.harness import Trial, job_for, largest_gap, largest_move

REWRITTEN = "bilinear reflect1d reflect2d replicate3d cross_entropy_3d cross_entropy_4d nll_loss_4d"
MOVED = "adaptive_avg_pool2d embedding_bag median scatter_prod"


@pytest.mark.parametrize("name", [*REWRITTEN.split(), *MOVED.split()])
def test_a_replacement_trains_as_its_operator_does(name):
    with as_on_a_node():
        trial = Trial(job_for(cards.racing(name)))
        usual = trial.train()
    with patch.object(torch.Tensor, "is_cuda", True):
        replaced = trial.train()
    assert largest_gap(usual, replaced) < 1e-4 * largest_move(trial, usual)
