"""Nodes that stay gone, come late or run out of disk. The chain's clock is moved to deadlines."""

import shutil
import time

import psutil
import pytest
import torch
from msgspec import structs

from tdml.chain.watch import GRACE_SECONDS
from tdml.core import TdmlError, digest_of
from tdml.proof.trace import Delivery
from tdml.rpc import limits
from tdml.services.job_vaults import work_name
from tdml.storage.folder import FolderStore
from tdml.storage.records import read_record
from tdml_node.localnet.network import LocalNode
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import DEV_PASSWORD
from tests.end_to_end.jobs import small_job, small_model
from tests.end_to_end.networks import assert_books_balance
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig, Version1Rig, assert_nobody_lost_anything

pytestmark = pytest.mark.slow

RETENTION_SECONDS = 30 * 24 * 3600


@pytest.fixture(scope="module")
def running_rig():
    with Rig(retention_seconds=RETENTION_SECONDS) as rig:
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    running_rig.reset()


@pytest.fixture(scope="module")
def running_old_rig():
    with Version1Rig(servers=1, trainers=1) as rig:
        yield rig


@pytest.fixture
def old_rig(running_old_rig):
    yield running_old_rig
    running_old_rig.reset()


def job(**settings):
    return small_job(**{"pipelines": 1, "round_timeout": 240} | settings)


def submit_and_stop(rig, function, training_job):
    rig.gate.hold(function)
    run = rig.user.submit(training_job)
    rig.until(lambda: rig.gate.reached)
    rig.watch.catch_up()
    return run


def stop_after_round(rig, run, round):
    """From a stop at `openRound`, go on to the one that follows `round`."""
    while rig.job(run).rounds_done < round:
        for function in ("commit", "openRound"):
            rig.gate.hold(function)
            rig.until(lambda: rig.gate.reached)
        rig.watch.catch_up()


def open_attempt(rig, run, round, attempt=1):
    return rig.until(lambda: rig.job(run).attempt(round, attempt))


def run_out_the_clock(rig, run, round, attempt=1, *, ready=lambda attempt: True, early_seconds=0):
    deadline = open_attempt(rig, run, round, attempt).commit_deadline
    rig.until(lambda: ready(rig.job(run).attempt(round, attempt)))
    rig.skip_to(deadline + 2 - early_seconds)
    rig.until(lambda: rig.job(run).attempt(round, attempt).outcome)


def finish_unharmed(rig, run):
    rig.gate.hold(None)
    result = run.wait(PATIENCE_SECONDS)
    assert_nobody_lost_anything(rig, run, result)
    return result


def stop_in_judgement(rig, training_job):
    run = submit_and_stop(rig, "commit", training_job)
    rig.pause_workers(rig.validator)
    rig.gate.hold(None)
    rig.until(lambda: rig.job(run).current.sealed)
    return run


# Seats that are lost


@pytest.mark.exhaustive
def test_a_stage_moves_to_a_new_trainer_and_its_pipeline_begins_adam_afresh(rig, caplog):
    def adam_job(**settings):
        model = small_model()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        return job(model=model, stages=2, optimizer=optimizer, **settings)

    expected = rig.user.submit(adam_job(optimizer_state="reset")).wait(PATIENCE_SECONDS).digest
    run = submit_and_stop(rig, "openRound", adam_job())
    stop_after_round(rig, run, 1)
    kept, gone = rig.seated(run, "trainer")
    rig.kill([gone])
    rig.gate.hold(None)
    for attempt in (1, 2):  # the last seconds are real, for the other stage to say that it waits
        run_out_the_clock(rig, run, 2, attempt, early_seconds=6)
    result = run.wait(PATIENCE_SECONDS)
    assert result.digest == expected
    assert "the optimizer began afresh for pipeline 0 in round 2" in caplog.text
    assert sum("fresh optimizer" in seat.reason for seat in result.rounds[-1].seats) == 2
    assert [each.address for each in rig.job(run).dismissals] == [gone.address]
    assert kept in rig.seated(run, "trainer")
    assert result.payouts[gone.address] == rig.job(run).history[0].wages[gone.address]
    assert not result.slashed
    assert_books_balance(result)


def test_a_server_that_stays_gone_is_replaced_and_its_trainer_loses_nothing(rig):
    run = submit_and_stop(rig, "openRound", job(rounds=3))
    (server,), (trainer,) = rig.seated(run, "server"), rig.seated(run, "trainer")
    rig.kill([server])
    rig.gate.hold(None)
    for round in (1, 2):
        open_attempt(rig, run, round)
        rig.until(lambda n=round: rig.files(trainer, f"blobs/*/jobs/{run.id}/work/{n}-1/delivery"))
        rig.skip_to(rig.watch.now() + 12)  # it gives its server 10 s
        run_out_the_clock(rig, run, round, ready=lambda attempt: attempt.commitments)
    result = run.wait(PATIENCE_SECONDS)
    (successor,) = rig.seated(run, "server")
    assert [each.verdicts[trainer.address] for each in result.rounds] == ["accepted"] * 3
    assert result.payouts[successor.address] == rig.job(run).asks[successor.address]
    assert server.address not in result.payouts
    assert not result.slashed
    assert_books_balance(result)


@pytest.mark.parametrize("adversary", ["slow", "silent"])
def test_a_round_closes_without_a_late_trainer_who_keeps_its_bond(adversary):
    with Rig(trainers=2, adversaries=[adversary]) as rig:
        run = rig.user.submit(job(pipelines=2, rounds=1))
        rig.until(lambda: (now := rig.job(run).current) and now.delivered)
        rig.gate.hold("commit")  # or a busy validator might seal after the late one had come
        run_out_the_clock(rig, run, 1)
        rig.gate.hold(None)
        result, (late,) = run.wait(PATIENCE_SECONDS), rig.hostile()
    assert result.status == "completed"
    assert result.rounds[0].verdicts[late] == "absent"
    assert late not in result.payouts
    assert not result.slashed
    assert_books_balance(result)


@pytest.mark.exhaustive
def test_when_retries_run_out_the_job_ends_with_its_last_good_model_and_a_refund(rig):
    run = submit_and_stop(rig, "openRound", job(rounds=3))
    stop_after_round(rig, run, 1)
    good, terms = rig.job(run).model, rig.job(run).terms
    rig.gate.hold("commit", refusing=True)
    for attempt in range(1, terms.max_attempts + 1):
        run_out_the_clock(rig, run, 2, attempt)
    result = run.wait(PATIENCE_SECONDS)
    assert (result.status, result.digest, len(result.rounds)) == ("out-of-attempts", good, 1)
    assert all(tensor.isfinite().all() for tensor in result.state_dict.values())
    assert result.refund >= result.budget - terms.round_cost
    assert not result.slashed
    assert_books_balance(result)


def lose_the_validator_in_training(rig):
    run = submit_and_stop(rig, "commit", job())
    rig.kill([rig.validator])
    rig.gate.hold(None)
    rig.until(lambda: rig.job(run).current.sealed)
    rig.skip_to(rig.job(run).deadline + 10)
    ended = rig.until(lambda: rig.job(run).settled and rig.job(run))
    assert ended.end_reason == "expired"
    return ended


def wages_of(job, attempt):
    return {seat.address: job.wage(attempt, seat) for seat in attempt.seats}


def test_with_the_validator_gone_for_good_the_seats_wind_up_and_its_bond_pays_them(rig):
    ended = lose_the_validator_in_training(rig)
    assert ended.compensation == wages_of(ended, ended.history[0])
    assert ended.slashed == {ended.validator: sum(ended.compensation.values())}
    assert (ended.payouts, ended.refund) == ({}, ended.budget)


def test_in_version_1_the_client_pays_the_seats_of_a_validator_that_is_gone(old_rig):
    ended = lose_the_validator_in_training(old_rig)
    assert set(ended.payouts) == {seat.address for seat in ended.seats}
    assert sum(ended.payouts.values()) == ended.terms.pipeline_wage
    assert ended.refund == ended.budget - ended.terms.pipeline_wage
    assert not ended.slashed


# Nodes that come back


def test_a_trainer_that_drops_in_mid_upload_is_counted_once_and_paid_once(rig):
    torch.manual_seed(0)
    wide = torch.nn.Sequential(torch.nn.Linear(12, 2**14), torch.nn.Linear(2**14, 3))
    optimizer = torch.optim.SGD(wide.parameters(), lr=1e-4)
    run = submit_and_stop(rig, "commit", job(model=wide, optimizer=optimizer, rounds=1))
    wire, trainers, dropped = rig.wire(rig.validator), rig.seated(run, "trainer"), []
    wire.on_cut = lambda: dropped.append(rig.kill(trainers))
    wire.up.cut_after(300_000)  # the update has a megabyte
    rig.gate.hold(None)
    rig.until(lambda: dropped)
    assert rig.job(run).rounds_done == 0
    rig.mend()
    finish_unharmed(rig, run)


@pytest.mark.exhaustive
def test_a_validator_restarted_after_round_2_of_4_gives_the_same_digest(rig):
    def momentum_job():
        return job(rounds=4, outer_momentum=0.5)

    expected = rig.user.submit(momentum_job()).wait(PATIENCE_SECONDS).digest
    run = submit_and_stop(rig, "openRound", momentum_job())
    stop_after_round(rig, run, 2)
    rig.kill([rig.validator])
    rig.gate.hold(None)
    rig.mend()
    assert finish_unharmed(rig, run).digest == expected


@pytest.mark.exhaustive
def test_a_step_longer_than_the_idle_timeout_keeps_its_seat(rig):
    run = submit_and_stop(rig, "openRound", job(stages=2, round_timeout=600))
    rig.pause_workers(rig.seated(run, "trainer")[0])
    rig.gate.hold(None)
    open_attempt(rig, run, 1)
    time.sleep(limits.IDLE_SECONDS + 10)
    assert not rig.job(run).current.commitments
    rig.resume()
    finish_unharmed(rig, run)


def test_an_outage_of_the_chain_across_the_deadline_costs_no_wage(rig):
    rig.gate.hold("commit", refusing=True)
    run = rig.user.submit(job(rounds=1))
    rig.until(lambda: rig.gate.reached)
    outages = rig.log(rig.validator).count("The chain is back")
    warnings = rig.log(rig.validator).count("Waiting for it")
    rig.cut([rig.chain])
    rig.skip_to(open_attempt(rig, run, 1).commit_deadline + 60)
    rig.until(lambda: rig.log(rig.validator).count("Waiting for it") > warnings)
    rig.mend()
    rig.until(lambda: rig.log(rig.validator).count("The chain is back") > outages)
    assert not rig.watch.wait(lambda: rig.watch.ledger.jobs[run.id].history, 1)
    finish_unharmed(rig, run)


def test_a_second_daemon_cannot_use_a_folder(rig):
    first = rig.of_role("trainer")[0]
    second = LocalNode(first._forks, first.role, first.home, None, *first._arguments)
    with pytest.raises(TdmlError, match="Another daemon is using"):
        _ = second.address
    assert psutil.Process(first.pid).is_running()


# A node's own troubles


def test_a_validator_whose_disk_is_full_past_the_deadline_costs_no_wage(rig):
    run = submit_and_stop(rig, "commit", job(rounds=1))
    wire = rig.wire(rig.validator)
    with rig.full_disk(rig.validator):
        rig.gate.hold(None)
        attempt = rig.until(lambda: rig.job(run).current.sealed and rig.job(run).current)
        for _ in range(4):  # in steps, as real time would pass between the trainer's tries
            tried = wire.down.size_bytes
            rig.until(lambda tried=tried: wire.down.size_bytes > tried + 500)
            rig.skip_to(rig.watch.now() + 80)
        assert rig.watch.now() > attempt.commit_deadline + GRACE_SECONDS
    finish_unharmed(rig, run)


def test_an_upload_to_a_full_disk_fails_clearly_and_costs_nothing(rig):
    posted = len(rig.watch.ledger.jobs)
    with rig.full_disk(rig.validator), pytest.raises(TdmlError, match=r"nothing was paid.*is full"):
        rig.user.submit(job())
    rig.watch.catch_up()
    assert len(rig.watch.ledger.jobs) == posted


def test_a_trainer_whose_disk_was_full_carries_on(rig):
    run = submit_and_stop(rig, "openRound", job(rounds=1))
    (trainer,), wire = rig.seated(run, "trainer"), rig.wire(rig.validator)
    with rig.full_disk(trainer):
        before = wire.down.size_bytes
        rig.gate.hold(None)
        open_attempt(rig, run, 1)
        rig.until(lambda: wire.down.size_bytes > before + 2000)  # it asks for the model repeatedly
        assert not rig.files(trainer, f"blobs/*/jobs/{run.id}/models/[!.]*")  # drafts aside
    finish_unharmed(rig, run)


@pytest.mark.parametrize("step", ["vetting", "probing", "judging"])
def test_dead_workers_decline_no_job_refuse_no_trainer_and_cost_no_wage(rig, step):
    if step == "judging":
        run = stop_in_judgement(rig, job(rounds=1, audit_rate=1))
    elif step == "probing":
        run = submit_and_stop(rig, "staff", job(rounds=1))
        rig.pause_workers(rig.validator)
        rig.gate.hold(None)
    else:
        rig.pause_workers(rig.validator)
        run = rig.user.submit(job(rounds=1))
    for process in rig.family(rig.validator)[
        1:
    ]:  # with its fork server, so that none replaces them
        process.kill()
    rig.until(lambda: f"Job {run.id} waits for this node" in rig.log(rig.validator))
    rig.kill([rig.validator])
    rig.mend()
    finish_unharmed(rig, run)


def await_update(rig, run):
    """Until the validator has all of it, so that no move of the clock makes the trainer late."""
    (trainer,), work = rig.seated(run, "trainer"), work_name(rig.job(run).current)
    (stored,) = rig.files(trainer, f"blobs/*/jobs/{run.id}/{work}/delivery")
    for digest in read_record(FolderStore(stored.parent), stored.name, Delivery).update.digests:
        rig.until(lambda d=digest: rig.files(rig.validator, f"blobs/*/jobs/*/{work}/{d}.*"))


def test_a_validator_whose_audits_run_long_takes_more_time_and_loses_no_fee(rig):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03)  # so no other job has this update
    run = stop_in_judgement(rig, job(model=model, optimizer=optimizer, rounds=1))
    await_update(rig, run)
    first = rig.job(run).deadline
    rig.skip_to(first - 30)
    rig.until(lambda: rig.job(run).extensions)
    rig.skip_to(first + 30)
    rig.resume()
    finish_unharmed(rig, run)


def assert_the_bond_paid_for_the_last_attempt(rig, run, reason):
    ended = rig.until(lambda: rig.job(run).settled and rig.job(run))
    closed, dropped = ended.history
    assert (ended.end_reason, dropped.outcome) == ("abandoned", None)
    assert reason in ended.end_note
    assert ended.payouts == wages_of(ended, closed) | {ended.validator: ended.terms.validator_fee}
    assert ended.compensation == wages_of(ended, dropped)
    assert ended.slashed == {ended.validator: sum(ended.compensation.values())}


def stop_in_second_judgement(rig):
    rig.gate.hold("openRound", refusing=True)
    run = rig.user.submit(job())
    rig.until(lambda: rig.gate.reached)
    rig.go_on_to(run, 1)
    rig.pause_workers(rig.validator)
    rig.gate.hold(None)
    rig.until(lambda: (now := rig.job(run).current) and now.sealed)
    return run


@pytest.mark.exhaustive
def test_a_validator_that_has_used_all_its_time_ends_the_job_before_it_expires(rig):
    run = stop_in_second_judgement(rig)
    for taken in range(rig.job(run).terms.rounds + 2):
        rig.skip_to(rig.job(run).deadline - 30)
        rig.until(lambda taken=taken: rig.job(run).extensions > taken)
    rig.skip_to(rig.job(run).deadline - 58)
    assert_the_bond_paid_for_the_last_attempt(rig, run, "could not finish its audits in time")


def test_a_validator_that_loses_a_job_in_mid_judgement_says_so_and_pays_the_seats(rig):
    run = stop_in_second_judgement(rig)
    rig.kill([rig.validator])
    shutil.rmtree(rig.validator.home / "blobs")
    rig.mend()
    assert_the_bond_paid_for_the_last_attempt(rig, run, "has lost the job's files")


# Races


def test_a_job_cancelled_in_mid_judgement_ends_once_that_round_is_audited_and_paid(rig):
    run = stop_in_judgement(rig, job())
    rig.contracts(rig.user._session.wallet).cancel(run.id)
    rig.until(lambda: rig.job(run).stopping)
    assert rig.job(run).running
    rig.resume()
    result = run.wait(PATIENCE_SECONDS)
    ended = rig.until(lambda: rig.job(run).settled and rig.job(run))
    (closed,), fee = ended.history, {ended.validator: ended.terms.validator_fee}
    assert (result.status, result.digest) == ("cancelled", closed.outcome.model)
    assert result.digest != ended.terms.model
    assert (result.payouts, result.slashed) == (wages_of(ended, closed) | fee, {})
    assert_books_balance(result)
    assert f"Job {run.id}: cannot" not in rig.log(rig.validator)


def test_in_version_1_a_cancel_in_mid_judgement_pays_the_seats_and_frees_the_validator(old_rig):
    run = stop_in_judgement(rig := old_rig, job())
    run.cancel()
    rig.resume()
    result, terms = run.wait(PATIENCE_SECONDS), rig.job(run).terms
    assert (result.status, result.digest) == ("cancelled", terms.model)
    assert sum(result.payouts.values()) == terms.pipeline_wage
    assert_books_balance(result)
    finish_unharmed(rig, rig.user.submit(job(rounds=1)))
    assert f"Job {run.id}: cannot" not in rig.log(rig.validator)


def test_an_equivocation_that_lands_just_before_the_close_is_judged(rig):
    run = submit_and_stop(rig, "closeRound", job(pipelines=2, rounds=1))
    cheat, honest = rig.seated(run, "trainer")
    wallet, contracts = NodeFolder(cheat.home).wallet(DEV_PASSWORD), rig.contracts()
    first = rig.job(run).current.commitments[cheat.address].commitment
    second = structs.replace(first, update=digest_of(b"another")).sign(contracts.domain, wallet)
    contracts.commit(run.id, [second])
    rig.gate.hold(None)
    result = run.wait(PATIENCE_SECONDS)
    assert result.rounds[0].verdicts[honest.address] == "accepted"
    assert list(result.slashed) == [cheat.address]
    assert_books_balance(result)


def test_seats_drop_a_job_at_settlement_and_the_validator_after_its_retention(rig, tmp_path):
    run = rig.user.submit(job(stages=2))
    finish_unharmed(rig, run)
    for node in rig.of_role("trainer") + rig.of_role("server"):
        rig.until(
            lambda node=node: not rig.files(node, "blobs/**/*") + rig.files(node, "relay/**/*")
        )
    rig.until(lambda: not any(map(rig.workers, rig.of_role("trainer"))))
    rig.skip_to(rig.job(run).settled.timestamp + RETENTION_SECONDS - 3600)
    assert (rig.user.attach(run.id).fetch(tmp_path / "kept") / "model.safetensors").exists()
    rig.skip_to(rig.watch.now() + 3700)
    rig.until(lambda: not rig.files(rig.validator, "blobs/*/jobs/**/*"))
    with pytest.raises(TdmlError, match="retention period is over"):
        rig.user.attach(run.id).fetch(tmp_path / "gone")
