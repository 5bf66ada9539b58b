import pytest
import torch
from msgspec.structs import replace
from torch import nn

from tdml.modes.volumes import mutable_bytes
from tdml.protocol.metadata import Disks, Hardware, Listing
from tdml.protocol.terms import Role
from tdml.scheduling.asks import NO_WORK
from tdml.scheduling.disk import disk_needed, why_disk_too_small
from tdml.scheduling.footprints import Footprints
from tests.end_to_end.jobs import small_job
from tests.scheduling.test_admission import NOTICE
from tests.training.harness import Trial


def wide_job(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(12, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 3)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return small_job(model, **{"optimizer": optimizer, "steps_per_round": 10} | settings)


def sizes_of(trial):
    return Footprints(trial.spec, trial.prepared.notice, trial.prepared.pipelines)


@pytest.mark.parametrize("compression", [None, "sparse"])
def test_each_stages_volumes_are_those_of_the_blobs_that_its_round_makes(compression):
    trial = Trial(wide_job(stages=2, pipelines=1, compression=compression))

    def size(digests):
        return sum(len(trial.blobs.get(digest)) for digest in digests)

    for stated, made in zip(sizes_of(trial).stages, trial.deliveries(2), strict=True):
        found = {
            "update": size(made.update.parts.values()),
            "state": size([made.update.carried]),
            "checkpoint": size([made.leaves[1].state]),
            "sent": size(message.payload for message in made.sent),
            "received": size(each.message.payload for each in made.received),
        }
        for name, real in found.items():
            assert getattr(stated, name) == pytest.approx(real, rel=0.01, abs=2048), name


def test_sparse_downloads_grow_with_the_pipelines_until_they_are_a_model():
    trial = Trial(wide_job(compression="sparse:0.25", audit="rounds", pipelines=1))

    def down(pipelines):
        notice = replace(trial.prepared.notice, top_k=pipelines)
        return Footprints(trial.spec, notice, pipelines).trainers[0].down_bytes

    assert down(1) == 0 and down(4) == pytest.approx(3 * down(2), rel=0.1)
    assert down(64) == mutable_bytes(trial.spec)


def test_what_seats_send_in_gradient_mode_is_what_their_peers_receive():
    sizes = sizes_of(Trial(wide_job(mode="gradient", pipelines=4, servers=2, audit_rate=0)))
    (trainer,), server, validator = sizes.trainers, sizes.server, sizes.validator()
    up = 4 * trainer.up_bytes + 2 * server.up_bytes + validator.up_bytes
    down = 4 * trainer.down_bytes + 2 * server.down_bytes + validator.down_bytes
    assert up == pytest.approx(down, abs=10) and server.down_bytes > 40 * 2**20


def test_a_trainer_needs_disk_only_for_as_much_of_the_model_as_its_memory_holds():
    work = replace(NO_WORK, whole_memory_bytes=1000, disks=Disks(trainer=9000, rows=1000))
    fixed = replace(NOTICE, work=work)
    open_cut = replace(fixed, stages=None)
    assert disk_needed(Role.TRAINER, 250, fixed) == 9000
    assert disk_needed(Role.TRAINER, 2000, open_cut) == 9000
    assert disk_needed(Role.TRAINER, 250, open_cut) == 3000

    listing = Listing(b"", Hardware("cpu", 250, 1, 1))
    assert why_disk_too_small(Role.TRAINER, listing, fixed) is None  # as an old release lists
    assert why_disk_too_small(Role.TRAINER, replace(listing, disk_bytes=3000), open_cut) is None
    assert "--disk" in why_disk_too_small(Role.TRAINER, replace(listing, disk_bytes=3000), fixed)
