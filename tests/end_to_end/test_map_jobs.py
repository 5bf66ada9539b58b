import pytest
import torch
import torch.nn.functional as F

from tdml_client import JobError
from tests.end_to_end.jobs import blobs, small_model
from tests.end_to_end.networks import QuickNetwork, assert_books_balance


@pytest.mark.parametrize("settings", [{"pipelines": 3}, {"pipelines": 2, "stages": 2}])
def test_predict_returns_the_local_outputs_in_order(client, settings):
    model, (rows, _) = small_model(), blobs(101)
    outputs = client.predict(model, rows, batch_size=8, **settings)
    torch.testing.assert_close(outputs, model(rows).detach())


@pytest.mark.main_case
def test_evaluate_returns_the_local_loss_and_accuracy(client):
    model, (rows, labels) = small_model(), blobs(75)
    found = client.evaluate(model, (rows, labels), loss=F.cross_entropy, batch_size=16, pipelines=2)
    assert found.loss == pytest.approx(F.cross_entropy(model(rows), labels).item())
    assert found.accuracy == (model(rows).argmax(1) == labels).sum().item() / 75


def test_transform_takes_a_plain_function_and_rows_with_gaps(client):
    def clean(rows):
        return F.normalize(rows.nan_to_num(0.0), dim=1)

    rows, _ = blobs(40)
    rows[7, 3] = torch.nan
    torch.testing.assert_close(client.transform(clean, rows, pipelines=1), clean(rows))


@pytest.mark.main_case
def test_a_trainer_that_invents_outputs_is_convicted_and_the_other_does_its_rows():
    model, (rows, _) = small_model(), blobs(101)
    with QuickNetwork(servers=2, trainers=2, adversaries=["gaussian"]) as network:
        client = network.client()
        outputs = client.predict(model, rows, batch_size=8, pipelines=2)
        result = client.attach(1).wait()
        assert list(result.slashed) == network.hostile()
        assert torch.equal(network.client().attach(1).results(), outputs)
    torch.testing.assert_close(outputs, model(rows).detach())
    assert_books_balance(result)


def test_what_cannot_be_mapped_is_refused(client):
    rows, _ = blobs(8)
    with pytest.raises(JobError, match="one entry for each row"):
        client.transform(lambda x: x.T, rows)
    with pytest.raises(JobError, match="no setting 'rounds'"):
        client.predict(small_model(), rows, rounds=3)
    for mixing in (lambda x: x - x.mean(0), lambda x: x / x.std(0), lambda x: x.cumsum(0)):
        with pytest.raises(JobError, match="depends on the other rows"):
            client.transform(mixing, rows)


def test_each_batch_draws_its_own_random_numbers(client):
    noise = client.transform(torch.randn_like, torch.zeros(32, 4), batch_size=8, pipelines=2)
    assert len(noise.unique(dim=0)) == 32
