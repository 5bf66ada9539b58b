"""Invented outputs that no audit drew are computed again once their author is convicted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.end_to_end.jobs import blobs, small_model
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def test_a_conviction_on_appeal_has_a_map_jobs_earlier_rounds_done_again():
    model, (rows, _) = small_model(), blobs(600)
    settings = {"batch_size": 1, "pipelines": 2, "audit_rate": 0, "round_timeout": 240}
    with (
        ThreadPoolExecutor(1) as thread,
        Rig(servers=2, trainers=3, adversaries=["gaussian"], validators=2) as rig,
    ):
        (cheat,) = rig.hostile()
        rig.gate.hold("openRound", refusing=True)
        outputs = thread.submit(rig.user.predict, model, rows, **settings)
        rig.until(lambda: rig.gate.reached)
        rig.go_on_to(run := rig.user.attach(1), 2)
        assert run.appeal(1, cheat) == "overturned"
        rig.gate.hold(None)
        rig.until(lambda: rig.job(run).ended)
        rig.skip_to(rig.job(run).deadline + 10)
        torch.testing.assert_close(outputs.result(PATIENCE_SECONDS), model(rows).detach())
        assert [each.round for each in rig.job(run).history if each.undone][:2] == [1, 2]
        assert list(rig.job(run).slashed) == [cheat]
