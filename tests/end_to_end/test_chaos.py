"""Role x phase x fault. One job takes a role and a fault through every phase in turn."""

import time
from functools import cache
from itertools import product

import pytest

from tests.end_to_end.jobs import small_job
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig, assert_nobody_lost_anything

pytestmark = pytest.mark.slow

ROLES = ("trainer", "server", "validator", "chain", "all")
PHASES = ("hiring", "training", "committing", "between rounds", "delivering", "judging")
FAULT_SECONDS = {"kill": 0.0, "pause": 0.5, "cut": 2.0}
"""How long each lasts. A cut outlasts the chain client's own retries."""
IN_CI = {
    ("server", "pause", 2),
    ("all", "kill", 2),
}


def chaos_job(stages):
    return small_job(stages=stages, rounds=3, audit_rate=0.5, round_timeout=240)


@pytest.fixture(scope="module")
def running_rig():
    with Rig() as rig:
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    running_rig.reset()


@cache
def undisturbed_digest(rig, stages):
    return rig.user.submit(chaos_job(stages)).wait(PATIENCE_SECONDS).digest


def walk(rig, run):
    """Hold the job in each phase, and yield the phase with the way to let the job go on."""

    def held_by_everyone(role, pattern):
        return all(rig.files(node, pattern) for node in rig.seated(run, role))

    def work(round):
        return f"blobs/*/jobs/{run.id}/work/{round}-1"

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
    rig.until(lambda: held_by_everyone("trainer", f"blobs/*/jobs/{run.id}/models/*"))
    if rig.job(run).terms.max_trainers > 1:
        first_stages = [rig.node(each.trainers[0]) for each in rig.job(run).pipelines]
        rig.until(lambda: all(rig.files(node, f"{work(1)}/[0-9a-f]*") for node in first_stages))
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
    before = set(rig.files(rig.validator, lodged := "blobs/*/jobs/*/work/3-1/from-*"))
    rig.gate.hold(None)
    await_seal(3)
    trainers = len(rig.seated(run, "trainer"))
    rig.until(lambda: len(set(rig.files(rig.validator, lodged)) - before) == trainers)
    yield "judging", lambda: None


def victims(rig, run, role, turn):
    """Each phase takes the next node of the role, so every stage has its turn."""
    if role == "all":
        return rig.nodes
    nodes = rig.seated(run, role) or rig.of_role(role)
    return [nodes[turn % len(nodes)]]


def strike(rig, nodes, fault):
    if fault == "kill":
        rig.kill(nodes)
    elif fault == "pause":
        rig.pause([process for node in nodes for process in rig.family(node)])
    else:
        rig.cut(nodes)


@pytest.mark.parametrize(
    ("role", "fault", "stages"),
    [
        pytest.param(*row, marks=() if row in IN_CI else pytest.mark.exhaustive)
        for row in product(ROLES, FAULT_SECONDS, (1, 2))
    ],
)
def test_a_fault_in_every_phase_costs_no_bit_and_no_wei(rig, role, fault, stages):
    expected, struck = undisturbed_digest(rig, stages), []
    rig.gate.hold("staff")
    run = rig.user.submit(chaos_job(stages))
    for turn, (phase, go_on) in enumerate(walk(rig, run)):
        strike(rig, victims(rig, run, role, turn), fault)
        go_on()
        time.sleep(FAULT_SECONDS[fault])
        rig.mend()
        struck.append(phase)
    result = run.wait(PATIENCE_SECONDS)
    assert tuple(struck) == PHASES
    assert result.digest == expected
    assert_nobody_lost_anything(rig, run, result)
