"""On version 1 of the contracts, the daemons file and hear appeals as they always have."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tdml.core import TdmlError
from tdml.protocol.settlement import Taint
from tdml.protocol.terms import Ruling, Verdict
from tdml.receipts.receipt import Receipt
from tdml_client.verification import verify
from tdml_node.settings import DEV_STAKE
from tests.end_to_end.jobs import small_model
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.outsiders import outsider
from tests.end_to_end.trials import (
    first_attempt,
    honest,
    node_called,
    on_chain,
    said,
    skip_ahead,
    submit_with,
)

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

WINDOW_SECONDS = 3600
LIARS = ["false-conviction", "withhold-wages", "false-model", "blind"]


class FirstNetwork(QuickNetwork):
    _versions = (1,)


@pytest.fixture(scope="module")
def court(tmp_path_factory):
    """The settled jobs, by what goes wrong in each, and what could be seen before the appeals."""
    with FirstNetwork(servers=2, trainers=3, validators=5, adversaries=[*LIARS, "lazy"]) as network:
        client, cheat = network.client(), node_called(network, "lazy")
        (fair,), sound = honest(network, "validator"), honest(network, "trainer")
        liars = {name: node_called(network, name) for name in LIARS}
        # A liar lies only about its own jobs, so it can sit on another's panel.
        three = [fair, liars["withhold-wages"], liars["false-model"]]

        def submit(validator, trainers, panel=(fair,), **settings):
            judges = {"validator": validator, "panel": panel, "appeal_window": WINDOW_SECONDS}
            return submit_with(client, network, trainers, **judges, **settings)

        def check(run, **options):
            folder = run.fetch(tmp_path_factory.mktemp("fetched"), evidence=True)
            return folder, verify(folder, network.rpc_url, network.contract, **options)

        runs = {
            "false-conviction": submit(liars["false-conviction"], sound, three, top_k=1),
            "withhold-wages": submit(liars["withhold-wages"], sound, top_k=1),
            "false-model": submit(liars["false-model"], sound, rounds=2),
            "blind": submit(liars["blind"], [cheat, sound[0]], rounds=2),
            "true-conviction": submit(fair, [cheat, sound[0]], three[1:], audit_rate=1),
            "unheard": submit(liars["false-conviction"], sound, [], top_k=1),
            "staged": submit(fair, [cheat, sound[0]], three[1:2], audit_rate=1, stages=2),
            "lost-evidence": submit(fair, sound[:1], three[1:2]),
        }
        first_attempt(runs["staged"])
        runs["staged"].cancel()  # its only pipeline has lost a stage
        for run in runs.values():
            on_chain(run, lambda job: not job.running)
        lose_the_updates(network, runs["lost-evidence"])
        with pytest.raises(TdmlError, match=f"withholds 1 blob.*Round 1.*{sound[0]}"):
            check(runs["lost-evidence"])
        early = {name: check(runs[name], replay=True) for name in ("false-model", "blind")}
        rulings = {
            "false-model": runs["false-model"].appeal(1),
            "blind": runs["blind"].appeal(2, cheat),
            "lost-evidence": runs["lost-evidence"].appeal(1),
            "sound seat": runs["blind"].appeal(1, sound[0]),
            "sound aggregate": runs["blind"].appeal(1),
        }
        for name in ("false-conviction", "withhold-wages", "true-conviction", "staged"):
            on_chain(runs[name], lambda job: job.appeals and not job.open_appeals)
        skip_ahead(network, WINDOW_SECONDS + 10)
        for run in runs.values():
            on_chain(run, lambda job: job.settled)
        yield SimpleNamespace(
            network=network, runs=runs, early=early, rulings=rulings, check=check, cheat=cheat
        )


def lose_the_updates(network, run):
    report = first_attempt(run).outcome.report
    (stored,) = network.home.glob(f"validator-*/blobs/**/reports/{report}.*")
    # In one step, since the validator may still be deleting checkpoints from the same folder.
    (stored.parent.parent / "work").rename(network.home / "lost")


def test_a_false_conviction_is_overturned_at_the_validators_cost(court):
    run = court.runs["false-conviction"]
    result, job = run.wait(), on_chain(run)
    (appeal,), terms = job.appeals, job.terms
    victim = appeal.subject
    assert first_attempt(run).outcome.verdicts[victim] is Verdict.FRAUD
    assert (appeal.appellant, appeal.ruling, len(appeal.votes)) == (victim, Ruling.OVERTURNED, 2)
    assert result.payouts[victim] == appeal.wage_restored == terms.trainer_wage(10_000)
    lost_elsewhere = on_chain(court.runs["unheard"]).slashed.get(victim, 0)
    funds = run._session.contracts.funds(victim)
    assert (funds.stake, funds.locked) == (DEV_STAKE - lost_elsewhere, 0)
    assert result.slashed == {terms.validator: terms.validator_bond}
    assert terms.validator not in result.payouts
    assert all(result.payouts[member] == terms.panel_fee for member in appeal.votes)
    assert_books_balance(result)
    _, found = court.check(run, replay=True)
    assert found.problems == () and said(found.notes, victim, "overturned")


@pytest.mark.parametrize("name", ["true-conviction", "staged"])
def test_a_true_conviction_is_upheld(court, name):
    run = court.runs[name]
    result, job = run.wait(), on_chain(run)
    assert [(each.subject, each.ruling) for each in job.appeals] == [(court.cheat, Ruling.UPHELD)]
    assert result.slashed == {court.cheat: job.terms.bond}
    assert court.cheat not in result.payouts
    assert result.payouts.get(job.terms.validator, 0) == job.rounds_done * job.terms.validator_fee
    assert court.check(run, replay=True)[1].problems == ()


def test_withheld_wages_are_restored(court):
    run = court.runs["withhold-wages"]
    result, job = run.wait(), on_chain(run)
    (appeal,) = job.appeals
    assert first_attempt(run).outcome.verdicts[appeal.subject] is Verdict.UNVERIFIED
    assert appeal.ruling is Ruling.RESTORED
    assert result.payouts[appeal.subject] == job.terms.trainer_wage(10_000)
    assert result.slashed == {}
    assert court.check(run)[1].problems == ()


def test_verify_exposes_a_false_conviction_that_no_panel_heard(court):
    job = on_chain(run := court.runs["unheard"])
    (victim,), (_, found) = job.slashed, court.check(run, replay=True)
    assert said(found.problems, "Round 1", job.terms.validator, victim, "its work is sound")


def test_verify_catches_a_false_model(court):
    validator, (_, found) = node_called(court.network, "false-model"), court.early["false-model"]
    assert said(found.problems, "Round 1", validator, "not the aggregate")
    assert not found.ok and not said(found.problems, "Round 2")


def test_a_false_model_is_overturned_and_never_fetched_as_good(court):
    network, job = court.network, on_chain(run := court.runs["false-model"])
    assert court.rulings["false-model"] == "overturned"
    assert job.slashed == {job.terms.validator: job.terms.validator_bond}
    stale = verify(court.early["false-model"][0], network.rpc_url, network.contract)
    assert said(stale.problems, "Round 1", "fell on appeal", "Fetch the job again")
    folder, found = court.check(run)
    assert (found.problems, found.rounds, found.model) == ((), 0, job.terms.model)
    assert job.model != found.model and said(found.notes, "Round 1", "fell on appeal")
    torch.testing.assert_close(load_file(folder / "model.safetensors"), small_model().state_dict())


def test_wait_gives_the_model_from_before_an_overturned_aggregate(court):
    result = (run := court.runs["false-model"]).wait()
    assert (result.digest, result.rounds) == (on_chain(run).terms.model, ())
    assert result.status == "overturned"


def test_verify_catches_a_validator_that_does_not_audit(court):
    validator, (_, found) = node_called(court.network, "blind"), court.early["blind"]
    assert said(found.problems, "Round 1", validator, "were not replayed")
    assert said(found.problems, "Round 1", court.cheat, "was accepted", "does not replay")
    assert found.rerun == found.segments / 2


def test_the_clients_appeal_convicts_a_cheat_that_was_accepted(court):
    job, cheat = on_chain(run := court.runs["blind"]), court.cheat
    assert court.rulings["blind"] == "overturned"
    assert job.slashed == {cheat: job.terms.bond} and cheat not in job.payouts
    folder, found = court.check(run)
    receipt = Receipt.read((folder / "receipt.json").read_bytes())
    assert receipt.taints == (Taint(1, cheat, proven=False), Taint(2, cheat, proven=True))
    assert said(found.notes, "Round 1", cheat, "convicted later")
    assert said(found.problems, "Round 2", cheat, "found to be fraud")
    assert not said(found.problems, "Settlement")


def test_the_clients_appeals_against_sound_work_fail(court):
    assert (court.rulings["sound seat"], court.rulings["sound aggregate"]) == ("upheld", "upheld")


def test_an_aggregate_without_evidence_costs_the_validator_its_fees(court):
    job = on_chain(run := court.runs["lost-evidence"])
    assert court.rulings["lost-evidence"] == "restored"
    assert job.terms.validator not in job.payouts and not job.slashed
    _, found = court.check(run)
    assert (found.problems, found.model) == ((), job.terms.model)


def test_committing_to_a_forgery_and_delivering_nothing_wins_no_appeal():
    with (
        FirstNetwork(servers=2, trainers=1, validators=2) as network,
        outsider(network, "hoarder", "hoarder") as hoarder,
    ):
        trainers = [hoarder(), *honest(network, "trainer")]
        run = submit_with(
            network.client(), network, trainers, round_timeout=30, appeal_window=WINDOW_SECONDS
        )
        assert first_attempt(run).outcome.verdicts[hoarder()] is Verdict.ABSENT
        job = on_chain(run, lambda job: job.appeals and not job.open_appeals)
        assert [(a.subject, a.ruling) for a in job.appeals] == [(hoarder(), Ruling.UPHELD)]
