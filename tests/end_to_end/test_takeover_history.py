"""A standby takes over a job with a past: rounds that were undone, or that it never got."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tdml.protocol.terms import Verdict
from tdml_client import JobError, verify
from tdml_node.adversaries.sleeper import EXPOSED_ROUND, FORGED_ROUND
from tests.end_to_end.jobs import blobs, small_model
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig
from tests.end_to_end.test_rollback import TRIES
from tests.end_to_end.test_standby import (
    await_takeover,
    between_rounds,
    fetch_anew,
    job,
    submit_and_stop_after,
)

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def test_a_standby_goes_on_from_a_rollback_with_the_honest_trainers_old_state(tmp_path):
    with Rig(servers=2, trainers=3, adversaries=["sleeper"], validators=2) as rig:
        (_, rig.standby), (cheat,) = rig.of_role("validator"), rig.hostile()
        settings = {"rounds": EXPOSED_ROUND, "steps_per_round": 10, "audit_rate": 0.1}
        for _ in range(TRIES):
            run = submit_and_stop_after(rig, EXPOSED_ROUND - 1, job(rig, **settings))
            forged = rig.job(run).attempt(FORGED_ROUND, 1)
            if forged.outcome.verdicts[cheat] is Verdict.ACCEPTED:
                break
            rig.reset()
        rig.gate.hold("closeRound")
        rig.until(lambda: rig.gate.reached)
        rig.gate.hold("openRound", refusing=True)
        rig.until(lambda: rig.job(run).rounds_done == FORGED_ROUND - 1)
        between_rounds(rig, run)
        await_takeover(rig, run)
        result = fetch_anew(rig, run, tmp_path, evidence=True)
        assert (result.status, list(result.slashed)) == ("completed", [cheat])
        again = rig.job(run).completion_of(FORGED_ROUND)
        (honest,) = forged.pipeline(1 - forged.seat(cheat).pipeline).trainers
        first, second = (each.commitments[honest].commitment.update for each in (forged, again))
        assert again.by_standby and second == first
        assert verify(tmp_path, rig.rpc_url, rig.contract).problems == ()


def lose_the_validator_with_round_1(rig, run):
    """The standby is down for two rounds, and then gets only the second."""
    rig.kill([rig.standby])
    rig.go_on_to(run, 2)
    for path in rig.files(rig.validator, f"blobs/**/*{rig.job(run).history[0].outcome.report}*"):
        path.unlink()
    rig.mend()
    rig.until(lambda: rig.files(rig.standby, "blobs/**/work/2-1/mirrored"))
    between_rounds(rig, run)


def test_a_demand_for_a_model_that_the_standby_never_got_does_not_cost_its_bond():
    with Rig(servers=2, trainers=2, validators=3) as rig:
        _, rig.standby, member = rig.of_role("validator")
        run = submit_and_stop_after(rig, 0, job(rig, panel=[member.address], appeal_window=3600))
        lose_the_validator_with_round_1(rig, run)
        missed, latest = (each.outcome for each in rig.job(run).history)
        await_takeover(rig, run)
        rig.until(lambda: rig.job(run).ended)
        assert rig.files(rig.standby, f"blobs/**/*{latest.model}*")
        assert not rig.files(rig.standby, f"blobs/**/*{missed.model}*")
        rig.contracts(rig.user._session.wallet).demand_model(run.id, bytes.fromhex(missed.model))
        ruling = rig.until(lambda: next((each.ruling for each in rig.job(run).appeals), None))
        assert ruling == "upheld"
        rig.skip_to(rig.job(run).deadline + 10)
        assert not run.wait(PATIENCE_SECONDS).slashed


def test_a_standby_that_lacks_a_round_of_a_map_jobs_results_does_not_take_over():
    with ThreadPoolExecutor(1) as thread, Rig(servers=1, trainers=1, validators=2) as rig:
        _, rig.standby = rig.of_role("validator")
        settings = {"validator": rig.validator.address, "standby": True, "round_timeout": 240}
        rig.gate.hold("openRound", refusing=True)
        outputs = thread.submit(
            rig.user.predict, small_model(), blobs(300)[0], batch_size=1, **settings
        )
        rig.until(lambda: rig.gate.reached)
        lose_the_validator_with_round_1(rig, run := rig.user.attach(1))
        rig.skip_to(rig.job(run).deadline + 3)
        rig.until(lambda: "It lacks the results of round 1" in rig.log(rig.standby))
        rig.skip_to(rig.job(run).wind_up_deadline + 10)
        with pytest.raises(JobError, match="expired"):
            outputs.result(PATIENCE_SECONDS)
        assert (rig.job(run).taken_over, rig.job(run).slashed) == (None, {})
