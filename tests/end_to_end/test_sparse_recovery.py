"""A sparse job that audits whole rounds keeps its residuals through a takeover and a rollback."""

from functools import cache

import pytest

from tdml.protocol.terms import Verdict
from tdml_client import verify
from tdml_node.adversaries.sleeper import EXPOSED_ROUND, FORGED_ROUND
from tests.end_to_end import test_standby as standby
from tests.end_to_end.jobs import internet_job
from tests.end_to_end.networks import assert_books_balance
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig
from tests.end_to_end.scaled_rig import ScaledRig

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.timeout(900)]


def job(rig, **settings):
    defaults = {
        "validator": rig.validator.address,
        "standby": rig.of_role("validator")[1].address,
        "panel": [],
        "rounds": 4,
        "round_timeout": 240,
        "audit_rate": 0.5,
    }
    return internet_job(**defaults | settings)


def assert_receipt_replays(rig, run, folder):
    standby.fetch_anew(rig, run, folder, evidence=True)
    found = verify(folder, rig.rpc_url, rig.contract, replay=True)
    assert found.problems == () and found.rerun == found.segments


@pytest.fixture(scope="module")
def running_rig():
    with Rig(validators=2) as rig:
        _, rig.standby = rig.of_role("validator")
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    running_rig.reset()


@cache
def undisturbed_digest(rig, stages):
    return rig.user.submit(job(rig, stages=stages, standby=None)).wait(PATIENCE_SECONDS).digest


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(
    "phase", [standby.in_training, standby.just_before_the_close, standby.just_after_the_close]
)
def test_a_takeover_costs_no_bit_and_no_wage(rig, tmp_path, phase, stages):
    expected = undisturbed_digest(rig, stages)
    run = standby.submit_and_stop_after(rig, 1, job(rig, stages=stages))
    phase(rig, run)
    standby.await_takeover(rig, run)
    result = run.wait(PATIENCE_SECONDS)
    assert result.digest == expected
    standby.assert_all_are_made_whole(rig, run, result)
    assert_receipt_replays(rig, run, tmp_path)
    assert not any("whole parts" in rig.log(node) for node in rig.of_role("trainer"))


@pytest.mark.parametrize(
    ("kind", "stages", "takes_over"), [(ScaledRig, 1, False), (Rig, 1, True), (Rig, 2, True)]
)
def test_after_a_rollback_honest_trainers_make_the_same_update(tmp_path, kind, stages, takes_over):
    """At a rate of 0 the quiet forgery is always missed, and the loud one is a suspect."""
    with kind(trainers=2 * stages + 1, adversaries=["sleeper"], validators=2) as rig:
        (_, rig.standby), (cheat,) = rig.of_role("validator"), rig.hostile()
        forgeable = job(rig, stages=stages, rounds=EXPOSED_ROUND, audit_rate=0)
        run = standby.submit_and_stop_after(rig, EXPOSED_ROUND - 1, forgeable)
        rig.gate.hold("closeRound")
        rig.until(lambda: rig.gate.reached)
        rig.gate.hold("openRound", refusing=True)
        rig.until(lambda: rig.job(run).rounds_done == FORGED_ROUND - 1)
        if takes_over:
            standby.between_rounds(rig, run)
            standby.await_takeover(rig, run)
        rig.gate.hold(None)
        result = run.wait(PATIENCE_SECONDS)
        assert_receipt_replays(rig, run, tmp_path)
        rig.watch.catch_up()
        state = rig.job(run)
    forged, again = state.attempt(FORGED_ROUND, 1), state.completion_of(FORGED_ROUND)
    assert (result.status, list(result.slashed)) == ("completed", [cheat])
    assert forged.outcome.verdicts[cheat] is Verdict.ACCEPTED
    assert forged.undone and again.start_model == forged.start_model
    assert again.by_standby == takes_over
    for trainer in forged.pipeline(1 - forged.seat(cheat).pipeline).trainers:
        first, second = (each.commitments[trainer].commitment for each in (forged, again))
        assert (second.update, second.attempt) == (first.update, 2)
    for outcome in filter(None, (each.outcome for each in state.history)):
        assert {seat for seat, verdict in outcome.verdicts.items() if not verdict.paid} <= {cheat}
    assert_books_balance(result)
