"""The path from the gateway to the replicas, while nodes die and either side tries to cheat."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tdml.core import TdmlError
from tdml.protocol.metadata import service_of
from tdml.protocol.terms import BPS
from tdml.serving.limits import batches_in_flight
from tdml.serving.metering import rows_paid
from tdml_client.serving.pipeline_account import PipelineAccount
from tdml_node.localnet import entrypoints
from tdml_node.validator.serving.coordinator import ServiceCoordinator
from tdml_node.validator.serving.tallies import Tallies
from tests.end_to_end.rig import Rig

pytestmark = pytest.mark.exhaustive

BATCH_ROWS = 4


def _daemon(line, settings, adversary):
    """A validator pays what its folder's file `usage` says, and challenges if `challenge` is."""
    usage_bps, work_duties = Tallies.usage_bps, ServiceCoordinator.work_duties

    def pay(tallies, job, window):
        due, file = usage_bps(tallies, job, window), settings.home / "usage"
        return dict.fromkeys(due, int(file.read_text())) if file.exists() else due

    def duties(coordinator, job):
        yield from work_duties(coordinator, job)
        if job.current and (settings.home / "challenge").exists():
            for seat in (s.address for s in job.seats if s.address not in job.current.challenges):
                call = coordinator.node.contracts.challenge, job.id, seat, [0]
                yield "challenge", partial(coordinator.node.send, *call)

    Tallies.usage_bps, ServiceCoordinator.work_duties = pay, duties
    entrypoints.daemon(line, settings, adversary)


class _ServingRig(Rig):
    def _forks_for(self, role, number):
        start = super()._forks_for(role, number).start
        return SimpleNamespace(start=lambda _, *rest: start(f"{__name__}:_daemon", *rest))

    def serve(self, **settings):
        self.model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 3))
        usual = {"batch_size": BATCH_ROWS, "window": 5, "duration": 600, "rows_per_second": 2000}
        return self.user.serve(self.model.eval(), example=torch.randn(4, 8), **usual | settings)

    def check(self, service, seed=0, rows=1):
        given = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
        torch.testing.assert_close(service.predict(given), self.model(given).detach())

    @contextmanager
    def load(self, service, callers=4):
        """A request that is lost or wrong fails the test. Gives a way to wait for more of them."""
        stop, seeds, answered = threading.Event(), itertools.count(), []

        def call():
            while not stop.wait(0.01):
                answered.append(self.check(service, next(seeds)))

        def more(count=50):
            goal = len(answered) + count
            self.until(lambda: len(answered) >= goal or any(each.done() for each in calls))
            return answered

        with ThreadPoolExecutor(callers) as pool:
            calls = [pool.submit(call) for _ in range(callers)]
            try:
                yield more
            finally:
                stop.set()
        for each in calls:
            each.result()

    def serving(self, service):
        return {seat for r in service._replicas.replicas for seat in (r.server, *r.trainers)}


@pytest.fixture(scope="module")
def running():
    with _ServingRig(servers=3, trainers=3) as rig:
        yield rig


@pytest.fixture
def rig(running):
    yield running
    for name in ("usage", "challenge"):
        (running.validator.home / name).unlink(missing_ok=True)
    running.reset()


@pytest.mark.parametrize("harm", ["kill", "pause"])
@pytest.mark.parametrize("role", ["trainer", "server"])
def test_no_request_is_lost_or_wrong_when_one_of_two_replicas_stops(rig, role, harm):
    with rig.serve(replicas=2) as service, rig.load(service) as more:
        more()
        victim = rig.seated(service, role)[0]
        if harm == "kill":
            rig.kill([victim])
        else:
            rig.pause(rig.family(victim))
        rig.until(lambda: victim.address not in rig.serving(service))
        more()
        rig.until(lambda: service.replicas == 2)
        more()
        assert victim.address not in rig.serving(service)
    rig.watch.catch_up()
    assert not rig.job(service).convicted


def test_a_service_scales_under_load_and_pays_for_each_row_that_it_accepted(rig):
    with rig.serve(replicas=1, max_replicas=3) as service:
        with rig.load(service, callers=8) as more:
            for replicas in (3, 1):
                service.scale(replicas)
                assert service.replicas == replicas
                answered = more()
        accepted = [account.accepted_rows for account in service._replicas._accounts]
    rig.watch.catch_up()
    job = rig.job(service)
    per_window = service_of(job).rows_per_window
    assert not job.running
    assert not job.resigned
    assert sum(accepted) >= len(answered)
    assert all(accepted)
    assert [rows_paid(job, pipeline, per_window) for pipeline in range(3)] == accepted


def test_a_stage_that_restarts_or_loses_its_worker_serves_again_in_its_seat(rig):
    with rig.serve(stages=2, timeout=60) as service:
        seats, trainers = rig.serving(service), rig.seated(service, "trainer")
        rig.check(service, rows=9)
        for worker in rig.workers(trainers[0]):
            worker.kill()
        rig.check(service, seed=1)
        trainers[1].restart()
        rig.until(lambda: service.replicas)
        rig.check(service, seed=2)
        assert rig.serving(service) == seats


def test_a_new_stage_joins_the_old_one_and_goes_on_from_the_pipelines_total(rig):
    with rig.serve(stages=2) as service:
        rig.check(service, rows=200)
        victim, survivor = rig.seated(service, "trainer")
        rig.kill([victim])
        rig.until(lambda: service.replicas and victim.address not in rig.serving(service))
        assert survivor.address in rig.serving(service)
        rig.check(service, seed=1, rows=200)
    rig.watch.catch_up()
    assert not rig.job(service).resigned


def test_an_owner_that_does_not_acknowledge_gets_only_a_few_batches(rig, monkeypatch):
    settle, answered = PipelineAccount.settle, []
    monkeypatch.setattr(
        PipelineAccount, "settle", lambda account, rows, **_: settle(account, rows, answered=False)
    )
    with rig.serve(window=60, timeout=2) as service:

        def keep_asking():
            for seed in range(100):
                answered.append(rig.check(service, seed, BATCH_ROWS))

        with pytest.raises(TdmlError):
            keep_asking()
        [link] = service._replicas._links.values()
        assert "has not acknowledged" in link.health.problem
    assert len(answered) == 2 * batches_in_flight(1)


def test_seats_that_are_underpaid_resign(rig):
    (rig.validator.home / "usage").write_text("0")
    with rig.serve() as service:
        seats = rig.serving(service)
        rig.check(service, rows=40)
        rig.until(lambda: seats & rig.job(service).resigned.keys())


def test_the_owner_cancels_at_the_first_window_that_is_overpaid(rig):
    (rig.validator.home / "usage").write_text(str(BPS))
    with rig.serve() as service:
        assert "paid replica 0 for 10,000 rows" in rig.until(lambda: service._replicas.ended)
        assert service.replicas == 0
    rig.watch.catch_up()
    assert (rig.job(service).end_reason, len(rig.job(service).history)) == ("cancelled", 2)


def test_every_seat_answers_a_challenge(rig):
    def answers():
        challenges = rig.job(service).current.challenges
        return {seat for seat, challenge in challenges.items() if challenge.answer}

    with rig.serve(window=60) as service:
        (rig.validator.home / "challenge").touch()
        rig.until(lambda: answers() == rig.serving(service))
        rig.check(service)
