"""A validator accepts only an upload that every panel member could fetch and read."""

import pytest
from msgspec import structs

from tdml.core import JobError, encode
from tdml.modes import mode_of
from tdml.services.job_vaults import MODELS
from tdml.training.parts import Snapshot
from tdml_client import preparation
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import PATIENCE_SECONDS, honest, on_chain, skip_ahead, submit_with

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def network():
    with QuickNetwork(servers=1, trainers=1, validators=2) as running:
        yield running


def submit_altered(network, alter, **settings):
    """`alter` is given the first snapshot, the largest blob that a panel takes, and the vault."""
    write = preparation.write_spec

    def write_altered(spec, notice, snapshot, pipelines, vault):
        altered = alter(snapshot, mode_of(spec).blob_limit_bytes(), vault(MODELS))
        return write(spec, notice, altered, pipelines, vault)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparation, "write_spec", write_altered)
        return submit_with(network.client(), network, honest(network, "trainer"), **settings)


def with_state(part, size):
    def alter(snapshot, limit_bytes, models):
        return structs.replace(
            snapshot, optimizer_state={part: models.put(bytes(size(limit_bytes)))}
        )

    return alter


class Padded(Snapshot, frozen=True):
    def write(self, blobs):
        return blobs.put(encode(self) + b" ")


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (with_state(999, lambda limit: limit + 1), "over its limit"),
        (with_state(999, lambda limit: limit), "state for part 999"),
        (with_state(0, lambda limit: 100), "tensor"),
        (
            lambda snapshot, _, models: Snapshot((models.put(b"junk"), *snapshot.parts[1:])),
            "tensor",
        ),
        (lambda snapshot, *_: Padded(snapshot.parts), "canonical"),
    ],
)
def test_a_model_that_a_panel_could_not_take_is_declined(network, alter, reason):
    run = submit_altered(network, alter)
    with pytest.raises(JobError, match=rf"\(declined\).*{reason}"):
        run.wait(PATIENCE_SECONDS)
    job = on_chain(run, lambda job: job.settled)
    assert job.refund == job.budget


def test_an_honest_validator_keeps_its_fees(network, tmp_path):
    """What it accepts, the panel can hear."""
    panel = honest(network, "validator")[1:]
    settings = {"validator": honest(network, "validator")[0], "panel": panel, "appeal_window": 3600}
    run = submit_altered(network, lambda snapshot, *_: snapshot, rounds=2, **settings)
    assert on_chain(run, lambda job: not job.running).rounds_done == 2
    assert (run.fetch(tmp_path) / "model.safetensors").exists()
    assert run.appeal(1) == "upheld"
    skip_ahead(network, 3610)
    job = on_chain(run, lambda job: job.settled)
    assert job.payouts[job.terms.validator] == 2 * job.terms.validator_fee
