"""Nodes take only what their disks can hold, and the estimate is near what they then store."""

import dataclasses

import pytest

from tdml.protocol.metadata import notice_of
from tdml.storage.folder import FolderStore
from tdml_client import JobError
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.trials import PATIENCE_SECONDS, on_chain
from tests.scheduling.test_footprints import wide_job

pytestmark = pytest.mark.slow

MIB = 2**20


class SmallDisks(QuickNetwork):
    def _settings(self, role, number):
        limits = {("validator", 0): 300 * MIB, ("trainer", 0): 2 * MIB}
        return dataclasses.replace(
            super()._settings(role, number), disk_bytes=limits.get((role, number), 2**30)
        )


@pytest.fixture(scope="module")
def network():
    with SmallDisks(servers=2, trainers=3, validators=1) as running:
        yield running


def test_a_job_that_the_validators_disk_cannot_hold_is_refused_before_payment(network):
    with pytest.raises(JobError, match=r"at most 300.* \(--disk\).*sparse.*Nothing was paid"):
        network.client().submit(wide_job(rounds=1000))


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"compression": "sparse", "audit": "rounds"}, id="sparse"),
        pytest.param({}, id="dense", marks=pytest.mark.exhaustive),
        pytest.param({"mode": "gradient"}, id="gradient", marks=pytest.mark.exhaustive),
    ],
)
def test_a_small_trainer_stays_out_and_the_validator_stores_what_was_planned(network, settings):
    store = FolderStore(network.of_role("validator")[0].home / "blobs")
    before = store.used_bytes()
    run = network.client().submit(wide_job(rounds=6, **settings))
    result = run.wait(PATIENCE_SECONDS)
    assert network.of_role("trainer")[0].address not in result.payouts
    planned = notice_of(on_chain(run, lambda job: not job.running)).work.disks.validator
    # The plan is for the peak, which in gradient mode includes the messages that audits open.
    least = 0 if "mode" in settings else 0.5 * planned
    assert least < store.used_bytes() - before <= planned
