import math
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tdml.core.blobs import MemoryBlobs
from tdml.services.job_vaults import FOLDS, MODELS
from tdml.training.parts import Snapshot, read_parts
from tdml_client import Job, JobError, JobWarning
from tdml_client.following.metrics import Metrics, concatenate, predict
from tdml_client.preparation import Target, prepare
from tests.end_to_end.jobs import blobs, small_job


def prepared(job):
    """The spec, the starting tensors and the validation rows."""
    vaults = defaultdict(MemoryBlobs)
    made = prepare(job, Target(1), vaults.__getitem__)
    snapshot = Snapshot.read(made.model_digest, vaults[MODELS])
    return made.spec, read_parts(made.spec.parts, snapshot, vaults[MODELS]), vaults[FOLDS]


@pytest.fixture(scope="module")
def classifier():
    return prepared(small_job(nn.Linear(12, 3), validation=blobs(400, seed=1), pipelines=1))


def test_batches_of_several_lengths_come_in_order_and_padded():
    def collate(rows):
        ids = pad_sequence(rows, batch_first=True)
        return ids, ids.masked_fill(ids == 0, -100)

    rows = [torch.randint(1, 9, (3 + n // 4 + n % 2,)) for n in range(22)]
    loader = DataLoader(rows, batch_size=4, collate_fn=collate)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    job = Job(
        model,
        train=loader,
        validation=loader,
        loss=lambda output, target: F.cross_entropy(output.transpose(1, 2), target),
        epochs=1,
    )
    output, target = predict(*prepared(job))
    assert torch.equal(target, pad_sequence(rows, batch_first=True, padding_value=-100))
    for number, (ids, _) in enumerate(loader):
        own = output[4 * number : 4 * number + 4]
        torch.testing.assert_close(own[:, : ids.shape[1]], model(ids))
        assert (own[:, ids.shape[1] :] == -100).all()


def test_a_batch_that_cannot_be_taken_apart_gives_a_target_for_each_output():
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(9, 3)

        def forward(self, ids, offsets):
            return self.bag(ids, offsets)

    def collate(rows):
        ids = [torch.arange(1, 3 + row % 5) for row in rows]
        offsets = torch.tensor([0, *map(len, ids)])[:-1].cumsum(0)
        return torch.cat(ids), offsets, torch.tensor(rows) % 3

    loader = DataLoader(list(range(11)), batch_size=4, collate_fn=collate)
    job = Job(Bags(), train=loader, validation=loader, loss=F.cross_entropy, epochs=1)
    output, target = predict(*prepared(job))
    assert output.shape == (11, 3) and torch.equal(target, torch.arange(11) % 3)


def test_padding_fits_any_type_and_numpy_can_read_the_result():
    bytes_ = [torch.ones(1, 1, dtype=torch.uint8), torch.ones(1, 2, dtype=torch.uint8)]
    assert concatenate(bytes_).tolist() == [[1, -100], [1, 1]]
    assert concatenate([torch.ones(2, dtype=torch.bfloat16)]).numpy().tolist() == [1, 1]


def test_a_metric_may_return_any_kind_of_number_or_a_mapping(classifier):
    def spoils(output, target):
        target.zero_()
        return torch.rand(()) * 0

    metrics = Metrics(
        {
            "spoils": spoils,
            "rows": lambda output, target: len(output),
            "numpy": lambda output, target: target.numpy().max(),
            "several": lambda output, target: {"f1": np.array(0.5), "rows": 7, "table": [1, 2]},
        }
    )
    before = torch.get_rng_state()
    values = metrics.compute(*classifier, "round 1")
    assert values == {"spoils": 0, "rows": 400, "numpy": 2, "f1": 0.5, "several/rows": 7}
    assert {type(value) for value in values.values()} == {float}
    assert torch.equal(torch.get_rng_state(), before)


def test_a_metric_that_fails_later_is_nan_under_its_usual_names(classifier, caplog):
    answers = iter([{"precision": 1, "recall": 1}])
    metrics = Metrics({"both": lambda *_: next(answers), "sound": lambda *_: 3})
    metrics.check(*classifier, "recall")
    values = metrics.compute(*classifier, "round 2")
    assert math.isnan(values["precision"]) and math.isnan(values["recall"]) and values["sound"] == 3
    assert "'both' is NaN for round 2: StopIteration" in caplog.text


def test_a_metric_that_needs_every_row_passes_its_trial(classifier):
    seen = []

    def choosy(output, target):
        seen.append(len(target))
        if len(target) < 400:
            raise ValueError("Only one class is present.")
        return 1

    Metrics({"auc": choosy}).check(*classifier, "auc")
    assert seen[0] < 200 and seen[1:] == [400]


@pytest.mark.parametrize(
    ("metric", "needed", "message"),
    [
        (lambda pair: 1, None, "'f1' fails .* TypeError.*f.output, target."),
        (lambda output, target: output.argmax(1) == target, None, r"Tensor of shape \[400\]"),
        (lambda output, target: None, None, "returned a NoneType"),
        (lambda output, target: {"macro": 1}, "micro", "keep names .*'micro'.* only: macro"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(classifier, metric, needed, message):
    with pytest.raises(JobError, match=message):
        Metrics({"f1": metric}).check(*classifier, needed)


def test_a_division_by_zero_on_the_untrained_model_is_only_a_warning(classifier):
    with pytest.warns(JobWarning, match="'precision' fails on the starting model"):
        Metrics({"precision": lambda *_: 0 / 0}).check(*classifier, "precision")


def test_a_model_that_gives_only_its_loss_is_refused():
    class OnlyLoss(nn.Linear):
        def forward(self, rows, labels):
            return F.cross_entropy(super().forward(rows), labels)

    made = prepared(small_job(OnlyLoss(12, 3), loss=None, pipelines=1))
    with pytest.raises(JobError, match="metrics need the model's predictions"):
        Metrics({"f1": lambda *_: 1}).check(*made, None)
