"""Trainers begin the next round while this one is judged, and that changes no bit."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks.byzantine.arena import Arena, Attempt
from tdml.protocol.terms import Verdict
from tdml.training.stage_round import StageRound
from tdml_node.adversaries.sleeper import FORGED_ROUND
from tdml_node.compute.seat_session import SeatSession
from tdml_node.localnet import entrypoints
from tests.end_to_end.jobs import small_job
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig, assert_nobody_lost_anything
from tests.end_to_end.trials import honest

pytestmark = pytest.mark.slow


def _daemon(line, settings, adversary):
    """A file in its folder stops it at a point of a round, such as `opening-2`, or fails a step."""
    open_blobs, run_segment = SeatSession.open_blobs, StageRound.run_segment

    def pass_point(point):
        while (settings.home / point).exists():
            (settings.home / f"{point}.reached").touch()
            time.sleep(0.02)

    def open_when_let(seat, attempt, digests):
        pass_point(f"opening-{attempt.round}")
        open_blobs(seat, attempt, digests)

    def run_when_let(work, segment, channel):
        run_segment(work, segment, channel)
        pass_point(f"training-{work.task.assignment.round}")
        if (failure := settings.home / f"failure-{work.task.assignment.round}").exists():
            failure.unlink()
            raise ValueError("These weights make an operator raise.")

    SeatSession.open_blobs, StageRound.run_segment = open_when_let, run_when_let
    entrypoints.daemon(line, settings, adversary)


class _SteppingRig(Rig):
    def _forks_for(self, role, number):
        start = super()._forks_for(role, number).start
        return SimpleNamespace(start=lambda _, *rest: start(f"{__name__}:_daemon", *rest))

    def mark(self, point, role="trainer"):
        for node in self.of_role(role):
            (node.home / point).touch()

    def unmark(self, pattern):
        for node in self.nodes:
            for path in node.home.glob(pattern):
                path.unlink(missing_ok=True)

    def stopped_at(self, *points):
        """The trainers that have come to all those points."""
        trainers = self.of_role("trainer")
        return [n for n in trainers if all((n.home / f"{p}.reached").exists() for p in points)]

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
    with _SteppingRig(trainers=3, adversaries=["sleeper"]) as rig:
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    for point in ("opening", "training", "failure"):
        running_rig.unmark(f"{point}-*")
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


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"audit": "rounds", "compression": "sparse"}, marks=pytest.mark.exhaustive)],
    ids=["dense segments", "sparse rounds"],
)
def test_a_conviction_drops_the_early_work_and_every_other_round_keeps_it(rig, settings):
    rig.mark("training-2", "validator")
    rig.mark(f"training-{FORGED_ROUND}", "validator")
    rounds = FORGED_ROUND + 1
    settings = settings | {"rounds": rounds}
    run = rig.user.submit(job(**settings))
    rig.until(lambda: rig.job(run).current)
    cheat, sound = sorted(rig.seated(run, "trainer"), key=lambda node: not node.adversary)
    pipeline = rig.job(run).seat(cheat.address).pipeline
    rig.await_early_work(run, FORGED_ROUND, [cheat, sound])
    rig.unmark("training-2")
    rig.await_early_work(run, rounds, [sound])
    offered = {path.name for path in rig.held(sound, run, "models")}
    assert offered <= {path.name for path in rig.files(rig.validator, "blobs/*/jobs/*/models/*")}
    rig.unmark(f"training-{FORGED_ROUND}")
    result = run.wait(PATIENCE_SECONDS)

    verdicts = [each.outcome.verdicts for each in rig.job(run).history]
    assert verdicts[FORGED_ROUND - 1][cheat.address] is Verdict.FRAUD
    assert [each[sound.address] for each in verdicts] == [Verdict.ACCEPTED] * rounds
    assert result.digest == digest_without_overlap(job(**settings), [(FORGED_ROUND, pipeline)])
    assert rig.count(sound, run, f"dropped the early work on round {rounds}") == 1
    assert rig.count(sound, run, "dropped") == 1
    assert offered - {path.name for path in rig.files(rig.validator, "blobs/*/jobs/*/models/*")}


def in_early_work(rig, **settings):
    """A job whose first round cannot close, and whose trainers stand in the midst of the second."""
    rig.mark("training-2")
    rig.gate.hold("closeRound")
    run = rig.user.submit(job(rig, **settings))
    rig.until(lambda: len(rig.stopped_at("training-2")) == 2)
    return run, rig.stopped_at("training-2")


def assert_undisturbed(rig, run, **settings):
    rig.unmark("training-*")
    rig.gate.hold(None)
    result = run.wait(PATIENCE_SECONDS)
    assert result.digest == digest_without_overlap(job(**settings))
    assert_nobody_lost_anything(rig, run, result)


@pytest.mark.parametrize(
    "victim",
    ["trainer", *(pytest.param(v, marks=pytest.mark.exhaustive) for v in ("worker", "validator"))],
)
def test_a_crash_in_early_work_costs_no_bit_and_no_wei(rig, victim):
    run, (trainer, _) = in_early_work(rig)
    if victim == "worker":
        for worker in rig.workers(trainer):
            worker.kill()
        rig.until(lambda: rig.count(trainer, run, "dropped the early work on round 2"))
    else:
        rig.kill([trainer if victim == "trainer" else rig.validator])
    rig.mend()
    if victim == "trainer":
        rig.until(lambda: rig.count(trainer, run, "starting round 2 early") == 2)
    assert_undisturbed(rig, run)


@pytest.mark.exhaustive
def test_the_model_before_is_deleted_while_early_work_goes_on(rig):
    run, trainers = in_early_work(rig)
    first = rig.job(run).model

    def held():
        return [any(p.name.startswith(first) for p in rig.held(n, run, "models")) for n in trainers]

    assert all(held())
    rig.gate.hold(None)
    rig.until(lambda: not any(held()))
    assert_undisturbed(rig, run)


@pytest.mark.exhaustive
def test_early_work_that_fails_is_reported_to_nobody(rig):
    run, trainers = in_early_work(rig)
    rig.mark("failure-2")
    rig.unmark("training-2")
    rig.until(lambda: all(rig.count(node, run, "dropped the early work") for node in trainers))
    assert not any(rig.count(node, run, "the work fails") for node in trainers)
    assert_undisturbed(rig, run)


@pytest.mark.exhaustive
def test_early_work_gives_way_to_rebuilding_what_an_audit_asks_for(rig):
    settings = {"steps_per_round": 10, "audit_rate": 0.5}
    rig.mark("opening-1")
    run, _ = in_early_work(rig, **settings)
    trainer, *_ = rig.until(lambda: rig.stopped_at("opening-1"))
    for path in rig.held(trainer, run, "work/1-1"):
        if "delivery" not in path.name:
            path.unlink()
    rig.unmark("opening-1")
    rig.until(lambda: rig.gate.reached)
    assert rig.count(trainer, run, "running round 1 again") and not rig.job(run).current.challenges
    assert_undisturbed(rig, run, **settings)


@pytest.mark.exhaustive
def test_early_work_stops_when_the_job_is_cancelled(rig):
    run, trainers = in_early_work(rig)
    with ThreadPoolExecutor() as threads:
        threads.submit(run.cancel)
        rig.until(lambda: rig.job(run).stopping or not rig.job(run).running)
        rig.gate.hold(None)
        rig.until(lambda: all(rig.count(node, run, "dropped the early work") for node in trainers))
    assert len(rig.job(run).history) == 1


@pytest.mark.exhaustive
def test_a_stage_with_neighbours_fetches_the_next_model_and_signs_nothing_for_it(rig):
    settings = {"stages": 2, "pipelines": 1}
    rig.gate.hold("commit")
    run = rig.user.submit(job(rig, **settings))
    rig.until(lambda: rig.gate.reached)
    first = {node: len(rig.held(node, run, "models")) for node in rig.seated(run, "trainer")}
    rig.gate.hold("closeRound")
    rig.until(lambda: all(len(rig.held(n, run, "models")) == 2 * first[n] for n in first))
    rig.until(lambda: rig.gate.reached)
    assert not any(
        rig.held(node, run, "work/2-1") or rig.count(node, run, "starting") for node in first
    )
    assert_undisturbed(rig, run, **settings)
