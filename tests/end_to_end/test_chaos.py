"""Role x phase x fault. One job takes a role and a fault through every phase in turn."""

import random
import time
from functools import cache
from itertools import product

import pytest

from tests.end_to_end.jobs import internet_job, small_job
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig, assert_nobody_lost_anything
from tests.end_to_end.scaled_rig import ScaledRig

pytestmark = pytest.mark.slow

ROLES = ("trainer", "server", "validator", "chain", "all")
PHASES = ("hiring", "training", "committing", "between rounds", "delivering", "judging")
FAULT_SECONDS = {"kill": 0.0, "pause": 0.5, "cut": 2.0}
"""How long each lasts. A cut outlasts the chain client's own retries."""
BUCKET_CUT_SECONDS = 7.0
"""It outlasts the S3 client's retries, and the time for a trainer to notice an audit."""
CASES = list(product(ROLES, FAULT_SECONDS, (1, 2)))
"""With one stage, trainers start rounds early. With two, they keep a stream to their server."""
SCALED_CASES = [
    (*each, stages) for each in (("ray", "kill"), ("bucket", "cut")) for stages in (1, 2)
]
IN_CI = {
    ("server", "pause", 2),
    ("all", "kill", 2),
}


def chaos_job(rig, stages, rounds=3):
    """On the scaled rig everything is on but `quorum`, with which a fault may change the model."""
    make = internet_job if isinstance(rig, ScaledRig) else small_job
    return make(stages=stages, rounds=rounds, audit_rate=0.5, round_timeout=240)


@pytest.fixture(scope="module")
def running_rig():
    with Rig() as rig:
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    running_rig.reset()


@pytest.fixture(scope="module")
def running_scaled_rig():
    with ScaledRig() as rig:
        yield rig


@pytest.fixture
def scaled_rig(running_scaled_rig):
    yield running_scaled_rig
    running_scaled_rig.reset()


@cache
def undisturbed(rig, stages, rounds=3):
    return rig.user.submit(chaos_job(rig, stages, rounds)).wait(PATIENCE_SECONDS)


def walk(rig, run):
    """Hold the job in each phase, and yield the phase with the way to let the job go on."""

    def held_by_everyone(role, pattern):
        return all(rig.stored(node, pattern) for node in rig.seated(run, role))

    def work(round):
        return f"*/jobs/{run.id}/work/{round}-1"

    def await_commitments(round):
        rig.until(lambda: rig.gate.reached)
        rig.until(lambda: held_by_everyone("trainer", f"{work(round)}/delivery"))

    def await_seal(round):
        rig.until(lambda: (now := rig.job(run).current) and now.round == round and now.sealed)

    rig.until(lambda: rig.gate.reached and rig.job(run).seats)
    yield "hiring", lambda: rig.gate.hold("openRound")

    rig.until(lambda: rig.gate.reached)
    rig.watch.catch_up()
    for pipeline in rig.job(run).pipelines:
        rig.pause_workers(rig.node(pipeline.trainers[-1]))
    rig.gate.hold("commit")
    rig.until(lambda: held_by_everyone("trainer", f"*/jobs/{run.id}/models/*"))
    if rig.job(run).terms.max_trainers > 1:
        first_stages = [rig.node(each.trainers[0]) for each in rig.job(run).pipelines]
        rig.until(lambda: all(rig.stored(node, f"{work(1)}/[0-9a-f]*") for node in first_stages))
    assert not rig.gate.reached
    yield "training", lambda: None  # mending resumes the workers

    await_commitments(1)
    assert not rig.job(run).current.commitments
    yield "committing", lambda: rig.gate.hold("openRound")

    rig.until(lambda: rig.gate.reached and rig.job(run).rounds_done == 1)
    yield "between rounds", lambda: rig.gate.hold("commit")

    await_commitments(2)
    rig.wire(rig.validator).freeze()
    rig.gate.hold("openRound")
    await_seal(2)
    yield "delivering", rig.wire(rig.validator).thaw

    rig.until(lambda: rig.gate.reached and rig.job(run).rounds_done == 2)
    rig.gate.hold("commit")
    await_commitments(3)
    rig.pause_workers(rig.validator)
    before = rig.stored(rig.validator, lodged := "*/jobs/*/work/3-1/from-*")
    rig.gate.hold(None)
    await_seal(3)
    trainers = len(rig.seated(run, "trainer"))
    rig.until(lambda: len(rig.stored(rig.validator, lodged) - before) == trainers)
    yield "judging", lambda: None


def victims(rig, run, role, turn):
    """Each phase takes the next node of the role, so every stage has its turn."""
    if role == "all":
        return rig.nodes
    nodes = rig.seated(run, role) or rig.of_role(role)
    return [nodes[turn % len(nodes)]]


def strike(rig, run, role, fault, turn):
    if (role, fault) == ("ray", "kill"):
        rig.kill_ray_node()
    elif (role, fault) == ("bucket", "cut"):
        rig.cut_bucket()
    elif fault == "kill":
        rig.kill(victims(rig, run, role, turn))
    elif fault == "pause":
        rig.pause([each for node in victims(rig, run, role, turn) for each in rig.family(node)])
    else:
        rig.cut(victims(rig, run, role, turn))


def outlast(role, fault):
    time.sleep(BUCKET_CUT_SECONDS if role == "bucket" else FAULT_SECONDS[fault])


def assert_faults_change_nothing(rig, role, fault, stages):
    expected, struck = undisturbed(rig, stages).digest, []
    rig.gate.hold("staff")
    run = rig.user.submit(chaos_job(rig, stages))
    for turn, (phase, go_on) in enumerate(walk(rig, run)):
        strike(rig, run, role, fault, turn)
        go_on()
        outlast(role, fault)
        rig.mend()
        struck.append(phase)
    result = run.wait(PATIENCE_SECONDS)
    assert tuple(struck) == PHASES
    assert result.digest == expected
    assert_nobody_lost_anything(rig, run, result)


@pytest.mark.parametrize(
    ("role", "fault", "stages"),
    [pytest.param(*row, marks=() if row in IN_CI else pytest.mark.exhaustive) for row in CASES],
)
def test_a_fault_in_every_phase_costs_no_bit_and_no_wei(rig, role, fault, stages):
    assert_faults_change_nothing(rig, role, fault, stages)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_scaled_rig_and_its_job_have_everything_on(scaled_rig):
    rig = scaled_rig
    result = undisturbed(rig, 1)
    requests, logs = rig.presigned_requests(), "".join(map(rig.log, rig.nodes))
    assert any(each.startswith("PUT") and "/staging/" in each for each in requests)
    assert any(each.startswith("GET") and "/work/" in each for each in requests)  # an increment
    assert "Blobs go through" not in logs and "whole parts" not in logs
    assert "starting round 2 early" in logs and "Ray node" in logs
    with Rig() as plain:
        assert plain.user.submit(chaos_job(rig, 1)).wait(PATIENCE_SECONDS).digest == result.digest


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("role", "fault", "stages"), CASES + SCALED_CASES)
def test_the_same_holds_with_everything_on(scaled_rig, role, fault, stages):
    assert_faults_change_nothing(scaled_rig, role, fault, stages)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("stages", [1, 2])
def test_faults_at_random_moments_change_nothing_either(scaled_rig, stages):
    """They reach what no phase holds, such as a transfer. Restarts on Ray would take too long."""
    rig, rounds, draw, turn = scaled_rig, 12, random.Random(stages), 0
    slow = {("validator", "kill"), ("all", "kill")}
    faults = [*sorted(set(product(ROLES, FAULT_SECONDS)) - slow), *3 * [("bucket", "cut")]]
    expected = undisturbed(rig, stages, rounds).digest
    run = rig.user.submit(chaos_job(rig, stages, rounds))
    while rig.job(run).running:
        time.sleep(draw.uniform(0, 2))
        role, fault = draw.choice(faults)
        strike(rig, run, role, fault, turn := turn + 1)
        outlast(role, fault)
        rig.mend()
    result = run.wait(PATIENCE_SECONDS)
    assert turn > 1 and result.digest == expected
    assert_nobody_lost_anything(rig, run, result)
