"""A job with a standby outlives its validator. The chain's clock is moved to deadlines."""

import shutil
from functools import cache

import pytest
import torch

from tdml.core import JobError
from tdml.core.retry import retry
from tdml.crypto.keys import Identity
from tdml.rpc.errors import RefusedError
from tdml.services import messages
from tdml.services.directory import Directory
from tdml_client import Client, uploads, verify
from tdml_node.runtime.folder import NodeFolder
from tdml_node.settings import DEV_PASSWORD
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.networks import assert_books_balance
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig

pytestmark = pytest.mark.slow

exhaustive = pytest.mark.exhaustive
ROUNDS = 3
RETENTION_SECONDS = 30 * 24 * 3600


@pytest.fixture(scope="module")
def running_rig():
    settings = {"validators": 3, "retention_seconds": RETENTION_SECONDS}
    with Rig(servers=2, trainers=2, adversaries=["empty-standby"], **settings) as rig:
        rig.empty, rig.validator, rig.standby = rig.of_role("validator")
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    running_rig.reset()


def job(rig, stages=1, **settings):
    """Adam's state is kept from round to round, so a seat that lost it would change the digest."""
    model = small_model()
    defaults = {
        "optimizer": torch.optim.Adam(model.parameters(), lr=0.01),
        "validator": rig.validator.address,
        "standby": rig.standby.address,
        "panel": [],
        "rounds": ROUNDS,
        "round_timeout": 240,
        "audit_rate": 0.5,
        "outer_momentum": 0.5,
    }
    return small_job(model, stages=stages, pipelines=2 // stages, **defaults | settings)


@cache
def undisturbed(rig, stages, rounds=ROUNDS):
    return rig.user.submit(job(rig, stages, standby=None, rounds=rounds)).wait(PATIENCE_SECONDS)


def submit_and_stop_after(rig, rounds, training_job):
    """It stops with the next round still to be opened."""
    rig.gate.hold("openRound", refusing=True)
    run = rig.user.submit(training_job)
    rig.until(lambda: rig.gate.reached)
    rig.go_on_to(run, rounds)
    return run


def lose(rig, node):
    """For good: it comes back with an empty folder, and so with another address."""
    rig.kill([node])
    # A worker outlives its daemon by a moment, and may still be writing.
    retry(lambda: shutil.rmtree(node.home), on=OSError, seconds=PATIENCE_SECONDS)


def await_silence(rig, run):
    rig.until(lambda: f"Job {run.id}: its validator does not answer" in rig.log(rig.standby))


def await_query(rig, run):
    await_silence(rig, run)
    rig.skip_to(rig.watch.now() + 62)
    return rig.until(lambda: rig.job(run).query_deadline)


def await_takeover(rig, run):
    rig.skip_to(await_query(rig, run) + 3)
    rig.until(lambda: rig.job(run).taken_over)


def fetch_anew(rig, run, folder, **options):
    """As a client that has kept nothing but its key."""
    with Client(rig.rpc_url, rig.contract) as client:
        result = client.attach(run.id).wait(PATIENCE_SECONDS)
        client.attach(run.id).fetch(folder, **options)
        return result


def assert_all_are_made_whole(rig, run, result):
    """A seat is paid for every attempt that it committed to, and the client for none twice."""
    rig.watch.catch_up()
    ended = rig.job(run)
    first, standby, terms = ended.terms.validator, ended.terms.standby, ended.terms
    closed = [each for each in ended.history if each.outcome]
    dropped = [each for each in ended.history if not each.outcome]
    assert (result.status, len(closed), ended.dismissals) == ("completed", terms.rounds, ())
    for seat in ended.seats:
        missed = [ended.wage(each, seat) for each in dropped if each.has_committed(seat.address)]
        assert ended.payouts[seat.address] == sum(ended.wage(each, seat) for each in closed)
        assert ended.compensation.get(seat.address, 0) == sum(missed)
    by_first = sum(not each.by_standby for each in closed)
    assert ended.payouts.get(first, 0) == by_first * terms.validator_fee
    own_fees = (terms.rounds - by_first) * terms.validator_fee
    assert ended.payouts[standby] == by_first * terms.standby_fee + own_fees
    assert sum(ended.slashed.values()) == ended.slashed.get(first, 0)
    assert sum(ended.slashed.values()) == sum(ended.compensation.values())
    assert_books_balance(result)


# Each of these begins with round 2 about to open, and loses the validator in its own phase.


def between_rounds(rig, run):
    lose(rig, rig.validator)
    rig.gate.hold(None)


def before_the_seats_have_the_model(rig, run):
    rig.pause([rig.family(node)[0] for node in rig.seated(run, "trainer")])
    rig.gate.hold(None)
    rig.until(lambda: rig.job(run).current)
    lose(rig, rig.validator)
    rig.resume()


def in_training(rig, run):
    rig.gate.hold("commit")
    rig.until(lambda: rig.gate.reached)
    for node in rig.seated(run, "trainer"):
        rig.until(lambda node=node: rig.files(node, f"blobs/*/jobs/{run.id}/work/2-1/delivery"))
    lose(rig, rig.validator)
    rig.gate.hold(None)
    rig.until(lambda: rig.job(run).current.sealed)


def in_judging(rig, run):
    rig.pause_workers(rig.validator)
    rig.gate.hold(None)
    rig.until(lambda: (now := rig.job(run).current) and now.sealed)
    lose(rig, rig.validator)


def just_before_the_close(rig, run):
    rig.gate.hold("closeRound", refusing=True)
    rig.until(lambda: rig.gate.reached)
    lose(rig, rig.validator)
    rig.gate.hold(None)


def just_after_the_close(rig, run):
    """The close is on its way, so the standby has only what it copied before."""
    rig.gate.hold("closeRound")
    rig.until(lambda: rig.gate.reached)
    lose(rig, rig.validator)
    rig.gate.hold(None)
    rig.until(lambda: not rig.job(run).current)


def with_a_damaged_standby(rig, run):
    """A bit flips in its copy of the latest model, and in that of the report."""
    job = rig.job(run)
    for pattern in (f"models/{job.model}", f"reports/{job.history[-1].outcome.report}"):
        for path in rig.files(rig.standby, f"blobs/*/jobs/*/{pattern}.*"):
            data = bytearray(path.read_bytes())
            data[len(data) // 2] ^= 1
            path.write_bytes(data)
    between_rounds(rig, run)


@pytest.mark.parametrize(
    ("phase", "stages", "dropped"),
    [
        (in_training, 2, 1),
        pytest.param(just_after_the_close, 1, 0, marks=exhaustive),
        pytest.param(in_training, 1, 1, marks=exhaustive),
        pytest.param(in_judging, 1, 1, marks=exhaustive),
        pytest.param(in_judging, 2, 1, marks=exhaustive),
        pytest.param(between_rounds, 2, 0, marks=exhaustive),
        pytest.param(before_the_seats_have_the_model, 2, 1, marks=exhaustive),
        pytest.param(with_a_damaged_standby, 1, 0, marks=exhaustive),
        pytest.param(just_before_the_close, 1, 1, marks=exhaustive),
    ],
)
def test_losing_the_validators_folder_costs_no_bit_and_no_wage(
    rig, tmp_path, phase, stages, dropped
):
    expected = undisturbed(rig, stages).digest
    run = submit_and_stop_after(rig, 1, job(rig, stages))
    phase(rig, run)
    await_takeover(rig, run)
    result = run.wait(PATIENCE_SECONDS)
    assert result.digest == expected
    assert len(rig.job(run).history) == ROUNDS + dropped
    assert_all_are_made_whole(rig, run, result)
    fetch_anew(rig, run, tmp_path, evidence=True)
    assert verify(tmp_path, rig.rpc_url, rig.contract).problems == ()


@pytest.mark.exhaustive
def test_after_the_last_close_the_standby_serves_the_model_and_an_extension(rig, tmp_path):
    expected, longer = undisturbed(rig, 1, ROUNDS - 1), undisturbed(rig, 1)
    run = submit_and_stop_after(rig, 1, job(rig, rounds=ROUNDS - 1))
    just_after_the_close(rig, run)
    result = fetch_anew(rig, run, tmp_path, evidence=True)
    assert (result.digest, rig.job(run).taken_over) == (expected.digest, None)
    assert_all_are_made_whole(rig, run, result)
    assert verify(tmp_path, rig.rpc_url, rig.contract).problems == ()
    extended = rig.user.extend(run.id, rounds=1)
    assert rig.job(extended).terms.validator == rig.standby.address
    state = extended.wait(PATIENCE_SECONDS).state_dict
    torch.testing.assert_close(state, longer.state_dict, rtol=0, atol=0)


@exhaustive
def test_a_job_in_gradient_mode_survives_a_takeover(rig):
    expected = rig.user.submit(job(rig, mode="gradient", outer_momentum=0, standby=None))
    digest = expected.wait(PATIENCE_SECONDS).digest
    run = submit_and_stop_after(rig, 1, job(rig, mode="gradient", outer_momentum=0))
    in_judging(rig, run)
    await_takeover(rig, run)
    result = run.wait(PATIENCE_SECONDS)
    assert result.digest == digest
    assert_all_are_made_whole(rig, run, result)


@exhaustive
@pytest.mark.filterwarnings("error::tdml_client.JobWarning")
def test_the_standby_has_the_optimizer_state_of_a_job_that_patience_ended(rig):
    rows, labels = blobs(64, seed=1)
    wrong = {"validation": (rows, (labels + 1) % 3)}  # so the better it learns, the worse it scores
    run = rig.user.submit(job(rig, rounds=50, patience=1, **wrong))
    done = len(run.wait(PATIENCE_SECONDS).rounds)
    longer = rig.user.submit(job(rig, rounds=done + 1, **wrong)).wait(PATIENCE_SECONDS)
    lose(rig, rig.validator)
    state = rig.user.extend(run.id, rounds=1).wait(PATIENCE_SECONDS).state_dict
    assert done == 2  # not a round whose state is handed in anyway
    torch.testing.assert_close(state, longer.state_dict, rtol=0, atol=0)


def test_a_validator_that_restarts_answers_the_query_and_keeps_its_job(rig):
    run = submit_and_stop_after(rig, 1, job(rig))
    rig.kill([rig.validator])
    deadline = await_query(rig, run)
    rig.mend()
    rig.until(lambda: not rig.job(run).query_deadline)
    rig.skip_to(min(deadline + 3, rig.job(run).deadline - 60))
    rig.gate.hold(None)
    result = run.wait(PATIENCE_SECONDS)
    assert (result.digest, rig.job(run).taken_over) == (undisturbed(rig, 1).digest, None)
    assert_all_are_made_whole(rig, run, result)


@exhaustive
def test_a_validator_that_comes_back_too_late_stands_down_and_the_job_can_be_extended(rig):
    longer = undisturbed(rig, 2, ROUNDS + 1)
    run = submit_and_stop_after(rig, 1, job(rig, 2))
    rig.pause_workers(rig.validator)
    rig.gate.hold(None)
    rig.until(lambda: (now := rig.job(run).current) and now.sealed)
    rig.gate.hold("openRound")
    rig.pause(rig.family(rig.validator))  # so it wakes in mid-judgement
    await_takeover(rig, run)
    rig.resume()
    sent = rig.nonce(rig.validator)
    rig.gate.hold(None)
    assert_all_are_made_whole(rig, run, run.wait(PATIENCE_SECONDS))
    assert rig.nonce(rig.validator) == sent
    extended = rig.user.extend(run.id, rounds=1)
    assert rig.job(extended).terms.validator == rig.standby.address
    state = extended.wait(PATIENCE_SECONDS).state_dict
    torch.testing.assert_close(state, longer.state_dict, rtol=0, atol=0)


@exhaustive
def test_a_validator_that_keeps_its_key_and_loses_its_blobs_leaves_the_job_to_the_standby(rig):
    run = submit_and_stop_after(rig, 1, job(rig))
    rig.kill([rig.validator])
    shutil.rmtree(rig.validator.home / "blobs")
    rig.gate.hold(None)
    rig.mend()
    rig.until(lambda: f"Job {run.id}: leaving it to the standby" in rig.log(rig.validator))
    await_takeover(rig, run)
    result = run.wait(PATIENCE_SECONDS)
    assert result.digest == undisturbed(rig, 1).digest
    assert_all_are_made_whole(rig, run, result)


@exhaustive
def test_a_validator_fetches_from_the_standby_what_no_seat_could_give_back(rig):
    run = submit_and_stop_after(rig, 1, job(rig))
    lost = rig.files(rig.validator, "blobs/*/jobs/**/folds/*")
    lost += rig.files(rig.validator, "blobs/*/jobs/**/reports/*")
    for path in lost:
        path.unlink()
    rig.gate.hold(None)
    result = run.wait(PATIENCE_SECONDS)
    assert lost
    assert (result.digest, rig.job(run).taken_over) == (undisturbed(rig, 1).digest, None)
    assert_all_are_made_whole(rig, run, result)


@exhaustive
def test_a_standby_that_is_down_holds_nothing_up_and_catches_up_after_the_end(rig, tmp_path):
    run = submit_and_stop_after(rig, 0, job(rig))
    rig.kill([rig.standby])
    rig.gate.hold(None)
    ended = rig.until(lambda: rig.job(run).settled and rig.job(run))
    assert ended.settled.timestamp < ended.history[0].commit_deadline
    before = len(rig.files(rig.standby, marks := "blobs/*/jobs/*/work/*/mirrored"))
    rig.mend()
    rig.until(lambda: len(rig.files(rig.standby, marks)) == before + ROUNDS)
    lose(rig, rig.validator)
    assert fetch_anew(rig, run, tmp_path, evidence=True).digest == ended.model
    assert verify(tmp_path, rig.rpc_url, rig.contract).problems == ()


@exhaustive
def test_a_standby_that_lacks_the_latest_model_does_not_take_over(rig):
    run = submit_and_stop_after(rig, 0, job(rig))
    rig.kill([rig.standby])
    rig.go_on_to(run, 1)
    lose(rig, rig.validator)
    rig.gate.hold(None)
    rig.mend()
    rig.skip_to(rig.job(run).deadline + 3)
    rig.until(
        lambda: f"Job {run.id}: cannot take over yet: This node lacks" in rig.log(rig.standby)
    )
    rig.skip_to(rig.job(run).wind_up_deadline + 10)
    ended = rig.until(lambda: rig.job(run).settled and rig.job(run))
    assert (ended.end_reason, ended.taken_over, ended.slashed) == ("expired", None, {})
    assert set(ended.payouts) == {seat.address for seat in ended.seats}


@exhaustive
def test_the_standby_shows_a_panel_the_evidence_and_the_model_of_a_lost_validator(rig):
    judges = {"panel": [rig.empty.address], "appeal_window": 3600}  # it is honest on a panel
    run = rig.user.submit(job(rig, rounds=2, **judges))
    rig.until(lambda: rig.job(run).ended)
    lose(rig, rig.validator)
    assert run.appeal(1) == "upheld"
    assert run.appeal(2, rig.seated(run, "trainer")[0].address) == "upheld"
    rig.contracts(rig.user._session.wallet).demand_model(run.id)
    assert (
        rig.until(lambda: rig.job(run).appeals[2:] and rig.job(run).appeals[2].ruling) == "upheld"
    )
    rig.skip_to(rig.job(run).deadline + 10)
    assert not run.wait(PATIENCE_SECONDS).slashed


def test_a_standby_that_holds_nothing_is_paid_only_while_the_validator_lasts(rig):
    run = rig.user.submit(job(rig, rounds=1, standby=rig.empty.address))
    result = run.wait(PATIENCE_SECONDS)
    assert result.payouts[rig.empty.address] == rig.job(run).terms.standby_fee > 0
    assert not rig.files(rig.empty, "blobs/*/jobs/*/models/*")

    run = submit_and_stop_after(rig, 1, job(rig, standby=rig.empty.address))
    assert rig.job(run).earned[rig.empty.address] == rig.job(run).terms.standby_fee
    between_rounds(rig, run)
    rig.skip_to(rig.job(run).wind_up_deadline + 10)
    ended = rig.until(lambda: rig.job(run).settled and rig.job(run))
    assert (ended.end_reason, ended.slashed) == ("expired", {})
    assert set(ended.payouts) == {seat.address for seat in ended.seats}


def test_a_standby_declines_a_job_that_it_cannot_hold(rig, monkeypatch):
    offer = uploads._offer_to_standby
    flaws = {
        "does not hold job": lambda *_: None,
        "more than the offer declared": lambda *given: offer(*given[:-1], 20_000),
    }
    for reason, flawed in flaws.items():
        monkeypatch.setattr(uploads, "_offer_to_standby", flawed)
        run = rig.user.submit(job(rig))
        with pytest.raises(JobError, match=f"The standby declines: .*{reason}"):
            run.wait(PATIENCE_SECONDS)
        assert rig.until(lambda run=run: rig.job(run).refund) == rig.job(run).budget


def test_a_seat_gets_nothing_from_the_standby_and_cannot_pass_for_it(rig):
    run = submit_and_stop_after(rig, 0, job(rig, rounds=1))
    wallet = NodeFolder(rig.seated(run, "trainer")[0].home).wallet(DEV_PASSWORD)
    directory = Directory(wallet, lambda: rig.watch.ledger.nodes)
    keys = messages.KeyRequest(run.id, Identity(wallet).sealing_key)
    refused = [
        (rig.standby, messages.GET_KEYS, keys, "The validator of job"),
        (rig.validator, messages.POLL_VALIDATOR, messages.StandbyPoll(run.id), "not stand by"),
    ]
    for node, method, request, why in refused:
        with pytest.raises(RefusedError, match=why):
            directory.peer(node.address).call(method, request, timeout=PATIENCE_SECONDS)
    directory.close()
    rig.gate.hold(None)
    assert_all_are_made_whole(rig, run, run.wait(PATIENCE_SECONDS))


@exhaustive
def test_the_standby_keeps_a_job_for_the_retention_period_and_no_longer(rig, tmp_path):
    run = rig.user.submit(job(rig, rounds=1))
    expected = run.wait(PATIENCE_SECONDS).digest
    lose(rig, rig.validator)
    rig.kill([rig.standby])
    rig.mend()
    rig.skip_to(rig.job(run).settled.timestamp + RETENTION_SECONDS - 3600)
    assert fetch_anew(rig, run, tmp_path).digest == expected
    rig.skip_to(rig.watch.now() + 3700)
    rig.until(lambda: not rig.files(rig.standby, "blobs/*/jobs/**/*"))
