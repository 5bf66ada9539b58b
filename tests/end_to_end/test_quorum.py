"""Rounds go on without their slowest pipelines, whose work is still paid or slashed."""

import json
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from tdml.protocol.terms import Verdict
from tdml_client import JobWarning
from tdml_client.verification import verify
from tdml_node.compute.seat_session import SeatSession
from tdml_node.localnet import entrypoints
from tests.end_to_end.jobs import blobs, small_job
from tests.end_to_end.networks import assert_books_balance
from tests.end_to_end.rig import Rig

pytestmark = pytest.mark.slow


def _daemon(line, settings, adversary):
    """It waits to `compute` or `deliver` a round while its folder has the file `STEP-ROUND`."""

    def held(step, round_of):
        go_on = getattr(SeatSession, step)

        def when_let(seat, first, second):
            while (settings.home / f"{step}-{round_of(first)}").exists():
                seat.node.watch.wait(lambda: False, 0.02)
            return go_on(seat, first, second)

        setattr(SeatSession, step, when_let)

    held("compute", lambda context: context.attempt.round)
    held("deliver", lambda attempt: attempt.round)
    entrypoints.daemon(line, settings, adversary)


class _HoldingRig(Rig):
    def _forks_for(self, role, number):
        start = super()._forks_for(role, number).start
        return SimpleNamespace(start=lambda _, *rest: start(f"{__name__}:_daemon", *rest))

    def hold(self, name, *nodes):
        for node in nodes:
            (node.home / name).touch()

    def let_go(self, name, *nodes):
        for node in nodes:
            (node.home / name).unlink()

    def submit(self, **settings):
        with pytest.warns(JobWarning, match="depends on which of them are fast"):
            return self.user.submit(small_job(**settings))


def verdicts_on(node, rounds):
    return [each.verdicts.get(node.address) for each in rounds]


@pytest.mark.main_case
def test_a_late_seat_is_paid_its_share_and_a_late_cheat_is_slashed(tmp_path):
    with _HoldingRig(servers=4, trainers=4, adversaries=["gaussian"]) as rig:
        cheat, slow, *fast = rig.of_role("trainer")
        rig.hold("compute-1", cheat, slow)
        rig.hold("compute-3", *fast)
        rig.hold("deliver-4", slow)
        run = rig.submit(pipelines=4, quorum=2, rounds=4)
        rounds = run.follow(progress=False)
        assert verdicts_on(slow, [next(rounds), next(rounds)]) == ["pending", None]

        rig.until(lambda: rig.job(run).current)
        rig.let_go("compute-1", cheat, slow)
        rig.until(lambda: len(rig.job(run).late_history) == 2)
        rig.let_go("compute-3", *fast)
        rig.until(lambda: rig.job(run).finishing)
        rig.let_go("deliver-4", slow)
        result = run.wait()
        folder = run.fetch(tmp_path / "out", evidence=True)
        checked = verify(folder, rig.rpc_url, replay=True)
        rig.watch.catch_up()
        job = rig.job(run)

    assert verdicts_on(slow, result.rounds) == ["late", None, None, "late"]
    assert verdicts_on(cheat, result.rounds) == ["fraud", None, None, None]
    assert verdicts_on(fast[0], result.rounds) == ["accepted"] * 4
    assert result.payouts[slow.address] == 2 * (job.asks[slow.address] // 2)
    assert result.payouts[fast[0].address] == 4 * job.asks[fast[0].address]
    assert (result.slashed, job.dismissals) == ({cheat.address: job.terms.bond}, ())
    assert (result.status, result.unread_rows) == ("completed", 4 * 2 * 4 * 16)
    assert_books_balance(result)
    assert checked.ok, checked.problems
    assert any("was late in 2 attempt(s)" in note for note in checked.notes)
    attempts = json.loads((folder / "receipt.json").read_text())["body"]["attempts"]
    assert sum("late_pipeline" in each for each in attempts) == 3


@pytest.mark.exhaustive
def test_late_stages_outlast_a_restart_and_an_appeal_and_then_rejoin(tmp_path):
    with _HoldingRig(servers=2, trainers=4, validators=3) as rig:
        first, standby, member = rig.of_role("validator")
        trainers = rig.of_role("trainer")
        for name in ("compute-1", "compute-2"):
            rig.hold(name, *trainers)
        judges = {"validator": first.address, "standby": standby.address, "panel": [member.address]}
        lean = {"compression": "sparse", "audit": "rounds", "audit_rate": 1}
        run = rig.submit(
            pipelines=2, stages=2, quorum=1, rounds=7, round_timeout=600, **judges | lean
        )
        rig.until(lambda: rig.job(run).current)
        rig.skip_to(rig.watch.now() + 300)  # a long round has a long grace, so both are in time
        rig.let_go("compute-1", *trainers)
        rig.until(lambda: (current := rig.job(run).current) and current.round == 2)
        slow, fast = ([*map(rig.node, each.trainers)] for each in rig.job(run).pipelines)
        rig.hold("compute-5", *fast)
        rig.let_go("compute-2", *fast)
        rig.until(lambda: rig.job(run).rounds_done == 4 and rig.job(run).current)
        rig.kill([first, slow[0]])
        rig.mend()
        rig.let_go("compute-2", *slow)
        (work,) = rig.until(lambda: rig.job(run).late_history)
        assert set(work.outcome.verdicts.values()) == {Verdict.LATE}
        assert work.previous_updates, "its audit starts from carried state"
        rig.until(lambda: rig.files(standby, "blobs/*/jobs/*/work/2-1/mirrored-0"))
        assert run.appeal(2, slow[1].address) == "upheld"

        rig.hold("compute-6", *fast)
        rig.let_go("compute-5", *fast)
        rig.until(lambda: rig.job(run).rounds_done == 6)
        rig.let_go("compute-6", *fast)
        result = run.wait()
        checked = verify(run.fetch(tmp_path / "out", evidence=True), rig.rpc_url, replay=True)

    assert verdicts_on(slow[0], result.rounds)[1:6] == ["late", None, None, None, "accepted"]
    assert verdicts_on(fast[0], result.rounds)[5] == "late"
    assert not result.slashed
    assert checked.ok, checked.problems


@pytest.mark.exhaustive
def test_a_commitment_without_an_update_makes_no_quorum_and_stalls_no_round():
    with _HoldingRig(servers=3, trainers=3, adversaries=["never-deliver"]) as rig:
        hoarder, slow, fast = rig.of_role("trainer")
        rig.hold("compute-1", slow)
        run = rig.submit(pipelines=3, quorum=2, rounds=2, round_timeout=120)
        rig.until(lambda: (current := rig.job(run).current) and len(current.commitments) == 2)
        rig.skip_to(rig.watch.now() + 30)
        assert not rig.job(run).current.sealed
        rig.let_go("compute-1", slow)
        rig.until(lambda: rig.job(run).finishing)
        rig.skip_to(rig.job(run).open_late[0].commit_deadline + 60)
        result = run.wait()

    assert verdicts_on(slow, result.rounds) == verdicts_on(fast, result.rounds) == ["accepted"] * 2
    assert verdicts_on(hoarder, result.rounds) == ["absent", None]
    assert hoarder.address not in result.payouts


@pytest.mark.exhaustive
def test_a_federated_member_that_is_late_with_no_work_is_found_out_by_its_peers(tmp_path):
    files = [tmp_path / f"{member}.safetensors" for member in range(5)]
    for member, file in enumerate(files):
        save_file(dict(zip("01", blobs(640, seed=10 + member), strict=True)), file)
    rig = _HoldingRig(servers=5, trainers=5, adversaries=["zero"])
    rig._datasets = {"visits": files}
    with rig:
        idler, slow, *_ = rig.of_role("trainer")
        rig.hold("compute-1", idler, slow)
        sizes = {"rounds": 1, "steps_per_round": 20, "batch_size": 32}
        run = rig.submit(train="visits", pipelines=5, quorum=3, **sizes)
        rig.until(lambda: rig.job(run).finishing)
        rig.let_go("compute-1", idler, slow)
        (only,) = run.wait().rounds

    verdicts = only.verdicts[idler.address], only.verdicts[slow.address]
    assert verdicts == ("unverified", "late"), [(seat.score, seat.reason) for seat in only.seats]
