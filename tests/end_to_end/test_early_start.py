"""Trainers begin the next round while this one is judged, and that changes no bit."""

from types import SimpleNamespace

import pytest

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.protocol.terms import Verdict
from tdml_node.adversaries.sleeper import FORGED_ROUND
from tdml_node.compute.seat_session import SeatSession
from tdml_node.localnet import entrypoints
from tests.end_to_end.jobs import small_job
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig, assert_nobody_lost_anything
from tests.end_to_end.trials import honest

pytestmark = pytest.mark.slow


def _daemon(line, settings, adversary):
    """It opens nothing for the audit of a round while its folder has the file `hold-ROUND`."""
    open_blobs = SeatSession.open_blobs

    def open_when_let(seat, attempt, digests):
        while (settings.home / f"hold-{attempt.round}").exists():
            seat.node.watch.wait(lambda: False, 0.02)
        open_blobs(seat, attempt, digests)

    SeatSession.open_blobs = open_when_let
    entrypoints.daemon(line, settings, adversary)


class _SlowAuditRig(Rig):
    def _forks_for(self, role, number):
        start = super()._forks_for(role, number).start
        return SimpleNamespace(start=lambda _, *rest: start(f"{__name__}:_daemon", *rest))

    def hold_audit(self, round, *, held=True):
        for node in self.of_role("trainer"):
            path = node.home / f"hold-{round}"
            path.touch() if held else path.unlink(missing_ok=True)

    def held(self, node, run, folder):
        return self.files(node, f"blobs/*/jobs/{run.id}/{folder}/*")

    def await_early_work(self, run, round, nodes):
        """Until each has the state that the round ends with, and the one before is still open."""
        self.until(lambda: all(self.held(node, run, f"work/state-{round}") for node in nodes))
        assert self.job(run).current.round == round - 1

    def count(self, node, run, words):
        return self.log(node).count(f"Job {run.id}: {words}")


@pytest.fixture(scope="module")
def running_rig():
    with _SlowAuditRig(trainers=3, adversaries=["sleeper"]) as rig:
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    for round in range(1, FORGED_ROUND + 1):
        running_rig.hold_audit(round, held=False)
    running_rig.reset()


def job(rig=None, **settings):
    """Given the rig, it hires only honest nodes."""
    allow = {"allow": honest(rig, "server") + honest(rig, "trainer")} if rig else {}
    return small_job(**{"stages": 1, "rounds": 3, "audit_rate": 1.0, **allow} | settings)


def digest_without_overlap(job, absent=()):
    """Each round is run only once the last has been judged. `absent` are (round, pipeline)."""
    attempt = Attempt(Arena(job))
    for round in range(1, job.rounds + 1):
        for pipeline in (each for each in range(job.pipelines) if (round, each) not in absent):
            attempt.hand_in(pipeline, attempt.train(pipeline))
        report = attempt.judge()
        attempt = attempt.following(report)
    return report.model


def test_a_conviction_drops_the_early_work_and_every_other_round_keeps_it(rig):
    rig.hold_audit(2)
    rig.hold_audit(FORGED_ROUND)
    rounds = FORGED_ROUND + 1
    run = rig.user.submit(job(rounds=rounds))
    rig.until(lambda: rig.job(run).current)
    cheat, sound = sorted(rig.seated(run, "trainer"), key=lambda node: not node.adversary)
    pipeline = rig.job(run).seat(cheat.address).pipeline
    rig.await_early_work(run, FORGED_ROUND, [cheat, sound])
    rig.hold_audit(2, held=False)
    rig.await_early_work(run, rounds, [sound])
    offered = {path.name for path in rig.held(sound, run, "models")}
    assert offered <= {path.name for path in rig.files(rig.validator, "blobs/*/jobs/*/models/*")}
    rig.hold_audit(FORGED_ROUND, held=False)
    result = run.wait(PATIENCE_SECONDS)

    verdicts = [each.outcome.verdicts for each in rig.job(run).history]
    assert verdicts[FORGED_ROUND - 1][cheat.address] is Verdict.FRAUD
    assert [each[sound.address] for each in verdicts] == [Verdict.ACCEPTED] * rounds
    assert result.digest == digest_without_overlap(job(rounds=rounds), [(FORGED_ROUND, pipeline)])
    assert rig.count(sound, run, f"dropped the early work on round {rounds}") == 1
    assert rig.count(sound, run, "dropped") == 1
    assert offered - {path.name for path in rig.files(rig.validator, "blobs/*/jobs/*/models/*")}


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", ["trainer", "worker", "validator"])
def test_a_crash_in_early_work_costs_no_bit_and_no_wei(rig, victim):
    rig.hold_audit(1)
    rig.gate.hold("commit")
    run = rig.user.submit(job(rig))
    rig.until(lambda: rig.job(run).current)
    trainers = rig.seated(run, "trainer")
    rig.until(lambda: all(rig.files(n, f"**/{run.id}/work/1-1/delivery") for n in trainers))
    workers = rig.workers(trainers[0])
    rig.gate.hold("closeRound")
    rig.await_early_work(run, 2, trainers)
    if victim == "worker":
        for worker in workers:
            worker.kill()
    else:
        rig.kill([trainers[0] if victim == "trainer" else rig.validator])
    rig.hold_audit(1, held=False)
    rig.mend()
    if victim == "trainer":
        rig.until(lambda: rig.count(trainers[0], run, "starting round 2 early") == 2)
    rig.gate.hold(None)
    result = run.wait(PATIENCE_SECONDS)
    assert result.digest == digest_without_overlap(job())
    assert_nobody_lost_anything(rig, run, result)
