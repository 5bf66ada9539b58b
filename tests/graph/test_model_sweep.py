"""Some of `python -m benchmarks.model_sweep`: each model trains in two stages as in its loop."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.model_sweep import architectures, nn_modules
from benchmarks.model_sweep.__main__ import GROUPS
from benchmarks.model_sweep.check import Workload, check
from tdml.core import JobError

pytestmark = pytest.mark.filterwarnings("ignore")

EVERY = {name: make for group in GROUPS.values() for name, make in group.items()}
QUICK = """CTCLoss GaussianNLLLoss MultiLabelMarginLoss FractionalMaxPool2d FractionalMaxPool3d
MaxUnpool2d CrossMapLRN2d Beta Dirichlet Gamma Poisson Binomial"""
SLOW = "mixtral"
EXHAUSTIVE = """deberta-v2
AdaptiveLogSoftmaxWithLoss qwen3_moe+router_loss deberta-v2+relative m2m_100 mbart
opt+layerdrop whisper+layerdrop wav2vec2+unmasked"""


@pytest.fixture(autouse=True)
def as_in_a_users_process():
    """An earlier test may have pinned the numerics, and some layers then refuse to run eagerly."""
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "name",
    [
        *QUICK.split(),
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW.split()),
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in EXHAUSTIVE.split()),
    ],
)
def test_it_works_unedited(name):
    assert check(EVERY[name]()).startswith(("within", "random"))


class Mixup(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x, labels):
        share, other = 1.0, labels
        if self.training:
            share, order = (
                torch.distributions.Beta(0.4, 0.4).sample().item(),
                torch.randperm(len(x)),
            )
            x, other = share * x + (1 - share) * x[order], labels[order]
        scores = self.body(x)
        loss = share * F.cross_entropy(scores, labels) + (1 - share) * F.cross_entropy(
            scores, other
        )
        return SimpleNamespace(loss=loss)


def test_mixup_draws_from_beta():
    batches = [{"x": x, "labels": y} for x, y in nn_modules.batches(nn_modules.labels)]
    assert check(Workload(Mixup(), batches)).endswith("its rows are coupled")


class Transcribing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, frames, steps, targets, lengths):
        log_probs = self.body(frames).log_softmax(-1).transpose(0, 1)
        return SimpleNamespace(loss=F.ctc_loss(log_probs, targets, steps, lengths))


def test_ctc_takes_targets_that_a_collator_has_joined():
    def batch(steps, lengths):
        frames, targets = (
            torch.randn(len(steps), max(steps), 4),
            torch.randint(1, 4, (sum(lengths),)),
        )
        counts = {"steps": torch.tensor(steps), "lengths": torch.tensor(lengths)}
        return {"frames": frames, "targets": targets} | counts

    batches = [batch([9, 7, 8], [3, 1, 2]), batch([6, 11, 8], [2, 4, 3]), batch([7, 7], [2, 3])]
    assert check(Workload(Transcribing(), batches)).startswith("within")


@pytest.mark.slow
def test_a_librarys_layer_is_refused_with_the_setting_that_helps():
    with pytest.raises(JobError, match=r"transformers library.*apply_spec_augment = False"):
        check(EVERY["wav2vec2"]())
    looping = architectures.build("mixtral", *architectures.CAUSAL, experts_implementation="eager")
    with pytest.raises(JobError, match=r"MixtralExperts.*set_experts_implementation"):
        check(looping)
