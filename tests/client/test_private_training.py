import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from torch import nn

from tdml.core import FormatError
from tdml.core.blobs import MemoryBlobs
from tdml.privacy.plan import Privacy
from tdml.scheduling.timing import seconds_for
from tdml.scheduling.validation import validate_spec
from tdml.scheduling.workload import workloads_of
from tdml_client import JobError, JobWarning
from tdml_client.job import later_settings
from tdml_client.preparation import Target, prepare
from tdml_client.terms import terms_of
from tests.end_to_end.jobs import small_job
from tests.training.harness import Trial

SLOW = pytest.mark.exhaustive


def private_job(model=None, **settings):
    return small_job(model, **{"train": "clinics", "epsilon": 3, "delta": 1e-5} | settings)


def around(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 4), *layers, nn.Linear(4, 3))


@pytest.fixture(scope="module")
def trial():
    return Trial(
        private_job(around(nn.BatchNorm1d(4).eval().requires_grad_(False)), max_grad_norm=2)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": torch.ones(9, 12)}, "epsilon protects the rows of a federated job"),
        ({"epsilon": 0}, "epsilon is 0. Give a number from 0.25 to 1,000"),
        ({"epsilon": float("inf")}, "epsilon is inf"),
        ({"delta": 1}, "delta is 1. Give"),
        ({"delta": None}, "epsilon and delta together"),
        ({"epsilon": None}, "epsilon and delta together"),
        ({"max_grad_norm": 0}, "max_grad_norm is 0"),
        ({"max_grad_norm": None}, "max_grad_norm is None"),
        ({"clip_norm": 1}, "set max_grad_norm"),
        ({"epsilon": None, "delta": None, "max_grad_norm": 1}, "give clip_norm"),
    ],
)
def test_privacy_that_cannot_hold_is_refused_when_the_job_is_made(settings, message):
    with pytest.raises(JobError, match=message):
        private_job(**settings)


def test_the_recipe_and_the_notice_state_the_budget_and_a_node_holds_them_to_agree(trial):
    spec, notice, terms = trial.spec, trial.prepared.notice, terms_of(trial.job, trial.prepared)
    assert spec.recipe.privacy == Privacy(3.0, 1e-5, 2.0)
    assert (notice.epsilon, notice.delta) == (3.0, 1e-5)
    validate_spec(spec, terms, notice)
    for privacy in (None, Privacy(30.0, 1e-5, 2.0), Privacy(3.0, 0.1, 2.0)):
        laxer = structs.replace(spec, recipe=structs.replace(spec.recipe, privacy=privacy))
        with pytest.raises(FormatError, match="another epsilon or delta than its notice"):
            validate_spec(laxer, terms, notice)


@SLOW
def test_a_node_refuses_a_job_that_promises_privacy_for_rows_that_it_uploads():
    plain = Trial(small_job(around()))
    recipe = structs.replace(plain.spec.recipe, privacy=Privacy(3.0, 1e-5, 1.0))
    notice = structs.replace(plain.prepared.notice, epsilon=3.0, delta=1e-5)
    terms = terms_of(plain.job, plain.prepared)
    with pytest.raises(FormatError, match="privacy, which its mode lacks"):
        validate_spec(structs.replace(plain.spec, recipe=recipe), terms, notice)


def test_execution_version_1_has_no_privacy():
    job = private_job(around())
    assert later_settings(job) == ["epsilon"]
    with pytest.raises(JobError, match="needs execution version 2"):
        prepare(job, Target(2, execution_version=1), lambda _: MemoryBlobs())


def test_time_and_memory_allow_for_each_rows_gradient(trial):
    spec = trial.spec
    plain = structs.replace(spec, recipe=structs.replace(spec.recipe, privacy=None))
    private, usual = (workloads_of(each, trial.prepared.notice, 2) for each in (spec, plain))
    assert seconds_for(private.trainers) > 4 * seconds_for(usual.trainers)
    assert private.whole_memory_bytes > usual.whole_memory_bytes


class Centred(nn.Module):
    def forward(self, rows):
        return rows - rows.mean(0) if self.training else rows


def contrastive(output, _):
    return F.cross_entropy(output @ output.T, torch.arange(len(output)))


@pytest.mark.parametrize(
    ("layer", "loss", "message"),
    [
        (nn.BatchNorm1d(4), F.cross_entropy, "Layer '1' is a BatchNorm.*GroupNorm"),
        pytest.param(nn.Tanh(), contrastive, "mixes the rows", marks=SLOW),
        pytest.param(Centred(), F.cross_entropy, "mixes the rows", marks=SLOW),
        pytest.param(
            nn.utils.spectral_norm(nn.Linear(4, 4)),
            F.cross_entropy,
            "Layer '1' changes the buffer",
            marks=SLOW,
        ),
    ],
    ids=["BatchNorm", "contrastive", "a mean over the batch", "a buffer"],
)
def test_what_mixes_rows_is_refused_before_payment(layer, loss, message):
    with pytest.raises(JobError, match=message):
        Trial(private_job(around(layer), loss=loss))


@SLOW
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss(reduction="sum"), "is a sum over the batch"),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), "cancels its class weight"),
    ],
)
def test_a_loss_that_would_weigh_rows_otherwise_is_warned_of(loss, message):
    with pytest.warns(JobWarning, match=message):
        Trial(private_job(around(), loss=loss))
