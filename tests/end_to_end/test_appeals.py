"""Each dispute is a job on one network, and the daemons file and hear appeals by themselves."""

import contextlib
from concurrent import futures
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tdml.core import TdmlError
from tdml.protocol.reasons import Reason
from tdml.protocol.settlement import Taint, demand_of
from tdml.protocol.terms import Ruling, Verdict
from tdml.receipts.receipt import Receipt
from tdml_client.following.fetching import write_folder
from tdml_client.verification import _read_job, verify
from tests.end_to_end.jobs import blobs, small_model
from tests.end_to_end.networks import QuickNetwork, assert_books_balance
from tests.end_to_end.trials import (
    PATIENCE_SECONDS,
    first_attempt,
    honest,
    node_called,
    on_chain,
    reason_for,
    said,
    skip_ahead,
    submit_with,
)
from tests.rpc.calls import wait_until

pytestmark = pytest.mark.slow

ROUND_SECONDS, WINDOW_SECONDS = 600, 6 * 3600
VALIDATORS = [
    *("false-conviction", "withhold-wages", "false-absence", "false-model", "blind"),
    *("skip-audits", "hide-evidence", "keep-model", "keep-model-from-all", "guessing-member"),
]
TRAINERS = ["lazy", "never-deliver", "escalate"]
SEATS_APPEAL = ["false-conviction", "withhold-wages", "false-absence", "true-conviction", "staged"]


def all_ruled(job):
    return job.appeals and not job.open_appeals


def heard(run):
    return [(each.subject, each.ruling) for each in on_chain(run).appeals]


def poll(run):
    """As a program would that has other things to do."""
    while True:
        with contextlib.suppress(TimeoutError):
            return run.wait(timeout=1)


def mean_output(output, target):
    return output.mean()


class Court:
    """The jobs, by what goes wrong in each, and what could be seen of them on the way."""

    def __init__(self, network, folders):
        self.network, self.client, self._folders = network, network.client(), folders
        self.nodes = {name: node_called(network, name) for name in VALIDATORS + TRAINERS}
        self.fair, self.unlucky = honest(network, "validator")
        self.sound, self.cheat = honest(network, "trainer"), self.nodes["lazy"]
        self.runs, self.rulings = {}, {}

    def check(self, run, **options):
        folder = run.fetch(self._folders.mktemp("fetched"), evidence=True)
        return folder, verify(folder, self.network.rpc_url, self.network.contract, **options)

    def submit(self, name, trainers, validator=None, panel=None, **settings):
        """A liar lies only about its own jobs, so it can sit on another's panel."""
        validator = validator or self.nodes[name]
        panel = panel or [self.nodes["withhold-wages"] if validator == self.fair else self.fair]
        clock = {"round_timeout": ROUND_SECONDS, "appeal_window": WINDOW_SECONDS}
        settings |= clock | {"validator": validator, "panel": panel}
        self.runs[name] = submit_with(self.client, self.network, trainers, **settings)
        return self.runs[name]

    def submit_all(self):
        nodes, fair, sound, cheat = self.nodes, self.fair, self.sound, self.cheat
        three = [fair, nodes["withhold-wages"], nodes["guessing-member"]]
        self.submit("false-conviction", sound, panel=three, top_k=1)
        for name in ("withhold-wages", "false-absence"):
            self.submit(name, sound, top_k=1)
        self.submit("false-model", sound[:1], rounds=2)
        self.submit("blind", [cheat, sound[0]], rounds=2)
        self.submit("skip-audits", [cheat], audit_rate=1)
        self.submit("hide-evidence", [cheat])
        for name in ("keep-model", "keep-model-from-all"):
            self.submit(name, sound[:1])
        self.submit("true-conviction", [cheat, sound[0]], fair, audit_rate=1)
        self.submit("down", sound[:1], self.unlucky)
        self.submit("standby", sound[:1], self.unlucky, standby=nodes["guessing-member"])
        self.submit("gradient", sound, fair, mode="gradient")
        self.submit("federated", sound, fair, train="visits")
        rolled_back = {"rounds": 4, "audit_rate": 0, "top_k": 3, "metrics": {"mean": mean_output}}
        self.submit("rollback", [nodes["escalate"], *sound], fair, **rolled_back)
        for name, first in (("staged", cheat), ("undelivered", nodes["never-deliver"])):
            run = self.submit(name, [first, sound[0]], fair, audit_rate=1, stages=2)
            on_chain(run, lambda job: job.attempts)
            run.cancel()  # its only pipeline loses a stage in that round

    def predict(self):
        judges = {"validator": self.nodes["keep-model"], "panel": [self.fair]}
        clock = {"round_timeout": ROUND_SECONDS, "appeal_window": WINDOW_SECONDS}
        allow = [self.sound[0], *honest(self.network, "server")]
        rows, _ = blobs(40)
        return self.client.predict(small_model(), rows, pipelines=1, allow=allow, **judges, **clock)

    def demands_heard(self):
        jobs = self.runs["down"]._session.watch.ledger.jobs.values()
        return sum(bool(demand_of(job) and all_ruled(job)) for job in jobs)

    def appeal_all(self):
        runs, rulings = self.runs, self.rulings
        self.early = {
            name: self.check(runs[name], replay=True) for name in ("false-model", "blind")
        }
        rulings["false-model"] = runs["false-model"].appeal(1)
        rulings["blind"] = runs["blind"].appeal(2, self.cheat)
        rulings["sound"] = runs["blind"].appeal(1, self.sound[0]), runs["blind"].appeal(1)
        skipping = runs["skip-audits"]
        rulings["skip-audits"] = skipping.appeal(1, self.cheat), skipping.appeal(1)
        rulings["hide-evidence"] = runs["hide-evidence"].appeal(1, self.cheat)
        for name in ("gradient", "federated"):
            server = first_attempt(runs[name]).seats[0].address
            rulings[name] = [runs[name].appeal(1, seat) for seat in (None, server, self.sound[0])]
        rulings["rollback"] = [
            runs["rollback"].appeal(round, attempt=attempt)
            for round, attempt in ((2, 1), (4, 1), (2, 2))
        ]
        for name in SEATS_APPEAL:
            on_chain(runs[name], all_ruled)

    def let_a_delivery_run_out(self):
        run = self.runs["undelivered"]
        on_chain(run, lambda job: job.attempts[0].sealed)
        skip_ahead(self.network, ROUND_SECONDS + 10)
        on_chain(run, all_ruled)

    def appeal_while_the_validator_is_down(self, threads):
        down, member = (self.node(each) for each in (self.unlucky, self.fair))
        psutil.Process(down.pid).kill()
        self.rulings["standby"] = self.runs["standby"].appeal(1)
        ruling = threads.submit(self.runs["down"].appeal, 1)
        job = on_chain(self.runs["down"], lambda job: job.appeals)
        scratch = f"Job {job.id}: cannot get the evidence yet"
        wait_until(lambda: scratch in (member.home / "log").read_text(), PATIENCE_SECONDS)
        left = job.appeals[0].ballot_deadline - self.runs["down"]._session.watch.now()
        skip_ahead(self.network, int(left - 0.15 * job.terms.hearing_timeout))
        self.rulings["down"] = ruling.result(PATIENCE_SECONDS)
        down.restart()

    def node(self, address):
        return next(node for node in self.network.nodes[2:] if node.address == address)


@pytest.fixture(scope="module")
def court(tmp_path_factory):
    sizes = {"servers": 3, "trainers": len(TRAINERS) + 2, "validators": len(VALIDATORS) + 2}
    threads = futures.ThreadPoolExecutor()
    file, (rows, labels) = tmp_path_factory.mktemp("rows") / "visits.safetensors", blobs(128)
    save_file({"0": rows, "1": labels}, file)
    datasets = {"visits": [file] * sizes["trainers"]}
    with QuickNetwork(**sizes, adversaries=VALIDATORS + TRAINERS, datasets=datasets) as network:
        court = Court(network, tmp_path_factory)
        court.submit_all()
        runs = court.runs
        court.waits = {n: threads.submit(poll, runs[n]) for n in runs if n.startswith("keep-model")}
        court.waits["predict"] = threads.submit(court.predict)
        court.followed = list(runs["rollback"].follow(retries=True))
        for name in runs.keys() - {"undelivered"}:
            on_chain(runs[name], lambda job: not job.running)
        court.appeal_all()
        wait_until(lambda: court.demands_heard() == len(court.waits), PATIENCE_SECONDS)
        court.let_a_delivery_run_out()
        court.appeal_while_the_validator_is_down(threads)
        skip_ahead(network, WINDOW_SECONDS + 10)
        for run in runs.values():
            on_chain(run, lambda job: job.settled)
        futures.wait(court.waits.values(), PATIENCE_SECONDS)
        yield court
    threads.shutdown()


def wage_in(job, address, attempt=0):
    return job.wage(job.history[attempt], job.history[attempt].seat(address))


@pytest.mark.main_case
def test_a_false_conviction_is_overturned_at_the_validators_cost(court):
    run = court.runs["false-conviction"]
    result, job = run.wait(), on_chain(run)
    (appeal,), terms = job.appeals, job.terms
    victim = appeal.subject
    assert first_attempt(run).outcome.verdicts[victim] is Verdict.FRAUD
    assert (appeal.appellant, appeal.ruling) == (victim, Ruling.OVERTURNED)
    paid = result.payouts.get(victim, 0) + result.compensation[victim]
    assert paid == appeal.wage_restored == wage_in(job, victim)
    assert run._session.contracts.funds(victim).locked == 0
    assert result.slashed == {terms.validator: terms.validator_bond}
    assert terms.validator not in result.payouts
    assert_books_balance(result)
    assert result.cost == result.budget - result.refund
    _, found = court.check(run, replay=True)
    assert found.problems == () and said(found.notes, victim, "overturned")


def test_a_member_that_votes_without_replaying_loses_its_fee(court):
    job, guesser = on_chain(court.runs["false-conviction"]), court.nodes["guessing-member"]
    (appeal,) = job.appeals
    assert appeal.votes[guesser] is Ruling.UPHELD
    fees = {member: job.compensation.get(member, 0) for member in appeal.panel}
    assert fees == dict.fromkeys(appeal.panel, job.terms.panel_fee) | {guesser: 0}


@pytest.mark.parametrize("name", ["true-conviction", "staged"])
def test_a_true_conviction_is_upheld(court, name):
    run = court.runs[name]
    result, job = run.wait(), on_chain(run)
    assert heard(run) == [(court.cheat, Ruling.UPHELD)]
    assert result.slashed == {court.cheat: job.terms.bond} and court.cheat not in result.payouts
    assert result.payouts[court.fair] == len(job.history) * job.terms.validator_fee
    assert court.check(run, replay=True)[1].problems == ()


@pytest.mark.parametrize(
    ("name", "verdict", "ruling"),
    [
        ("withhold-wages", Verdict.UNVERIFIED, Ruling.OVERTURNED),
        ("false-absence", Verdict.ABSENT, Ruling.RESTORED),
    ],
)
def test_a_withheld_wage_is_restored_at_the_validators_cost(court, name, verdict, ruling):
    run = court.runs[name]
    result, job = run.wait(), on_chain(run)
    (appeal,), fee = job.appeals, job.terms.panel_fee
    assert (first_attempt(run).outcome.verdicts[appeal.subject], appeal.ruling) == (verdict, ruling)
    seat, wage = appeal.subject, wage_in(job, appeal.subject)
    assert result.payouts[seat] + result.compensation[seat] == wage
    assert (result.slashed, result.compensation[court.fair]) == ({job.validator: fee + wage}, fee)
    assert court.check(run)[1].problems == ()


def test_a_stage_that_commits_and_never_delivers_earns_nothing_on_appeal(court):
    run, hoarder = court.runs["undelivered"], court.nodes["never-deliver"]
    result = run.wait()
    assert reason_for(first_attempt(run), hoarder) is Reason.NOT_DELIVERED
    assert heard(run) == [(hoarder, Ruling.UPHELD)]
    assert hoarder not in result.payouts and court.sound[0] in result.payouts
    assert (result.status, result.slashed) == ("cancelled", {})


def test_verify_catches_a_false_model(court):
    validator, (_, found) = court.nodes["false-model"], court.early["false-model"]
    assert said(found.problems, "Round 1", validator, "not the aggregate")
    assert not found.ok


def test_a_false_model_is_overturned_and_never_given_as_good(court):
    network, job = court.network, on_chain(run := court.runs["false-model"])
    assert court.rulings["false-model"] == "overturned"
    assert job.slashed == {job.terms.validator: job.terms.validator_bond}
    stale = verify(court.early["false-model"][0], network.rpc_url, network.contract)
    assert said(stale.problems, "Round 1", "fell on appeal", "Fetch the job again")
    folder, found = court.check(run)
    assert (found.problems, found.rounds, found.model) == ((), 0, job.terms.model)
    assert job.model != found.model and said(found.notes, "Round 1", "fell on appeal")
    torch.testing.assert_close(load_file(folder / "model.safetensors"), small_model().state_dict())
    result = run.wait()
    assert (result.digest, result.rounds, result.status) == (job.terms.model, (), "overturned")
    assert (result.cost, result.refund) == (0, result.budget)


def test_verify_catches_a_validator_that_does_not_audit(court):
    validator, (_, found) = court.nodes["blind"], court.early["blind"]
    assert said(found.problems, "Round 1", validator, "were not replayed")
    assert said(found.problems, "Round 1", court.cheat, "was accepted", "does not replay")
    assert found.rerun == found.segments / 2


def test_the_clients_appeal_convicts_a_cheat_that_was_accepted(court):
    job, cheat = on_chain(run := court.runs["blind"]), court.cheat
    assert court.rulings["blind"] == "overturned"
    assert job.slashed == {cheat: job.terms.bond} and job.payouts[cheat] == wage_in(job, cheat)
    folder, found = court.check(run)
    receipt = Receipt.read((folder / "receipt.json").read_bytes())
    assert receipt.taints == (Taint(1, cheat, proven=False), Taint(2, cheat, proven=True))
    assert receipt.compensation == {court.fair: str(3 * job.terms.panel_fee)}
    assert said(found.notes, "Round 1", cheat, "convicted later")
    assert said(found.problems, "Round 2", cheat, "found to be fraud")
    assert not said(found.problems, "Settlement")


def test_the_clients_appeals_against_sound_work_fail(court):
    assert court.rulings["sound"] == ("upheld", "upheld")


def test_a_validator_that_claims_an_audit_which_would_have_caught_a_cheat_loses_its_bond(court):
    job = on_chain(court.runs["skip-audits"])
    assert court.rulings["skip-audits"] == ("overturned", "overturned")
    assert job.slashed == {court.cheat: job.terms.bond, job.validator: job.terms.validator_bond}
    assert (job.payouts, job.refund) == ({}, job.budget)


def test_a_validator_that_pays_its_own_seat_and_hides_the_evidence_pays_for_the_job(court, caplog):
    result, job = (run := court.runs["hide-evidence"]).wait(), on_chain(run)
    assert court.rulings["hide-evidence"] == "restored"
    assert (result.cost, result.refund) == (0, result.budget)
    assert result.slashed == {job.validator: job.terms.validator_bond}
    assert result.compensation[court.cheat] == wage_in(job, court.cheat) < job.terms.validator_bond
    assert said(caplog.messages, "no evidence for round 1")


def test_a_model_that_the_validator_keeps_comes_from_the_panel(court, tmp_path):
    result, job = court.waits["keep-model"].result(), on_chain(court.runs["keep-model"])
    assert demand_of(job).ruling is Ruling.UPHELD
    assert (result.status, result.digest, result.slashed) == ("completed", job.model, {})
    assert job.model != job.terms.model
    psutil.Process(court.node(job.validator).pid).kill()
    afresh = court.network.client()
    folder = afresh.attach(job.id).fetch(tmp_path)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), result.state_dict)
    found = verify(folder, court.network.rpc_url, court.network.contract)
    assert found.problems == () and said(found.notes, "model, and the panel was given it (upheld)")


def test_a_map_jobs_outputs_come_from_the_panel_too(court):
    torch.testing.assert_close(
        court.waits["predict"].result(), small_model()(blobs(40)[0]).detach()
    )


def test_a_validator_that_gives_nobody_the_model_pays_for_the_job(court):
    with pytest.raises(TdmlError, match=r"does not hand over the model.*restored.*bond pays"):
        court.waits["keep-model-from-all"].result()
    job = on_chain(court.runs["keep-model-from-all"])
    assert (job.payouts, job.refund) == ({}, job.budget)
    assert job.slashed == {job.validator: job.terms.validator_bond}
    assert job.compensation[court.sound[0]] == wage_in(job, court.sound[0])


def test_a_validator_that_is_down_for_a_hearing_does_not_cost_the_client_its_model(court):
    result, job = (run := court.runs["down"]).wait(), on_chain(run)
    assert court.rulings["down"] == "restored"
    assert (result.status, result.digest, len(result.rounds)) == ("completed", job.model, 1)
    assert (result.cost, set(result.slashed)) == (0, {court.unlucky})
    _, found = court.check(run, replay=True)
    assert found.problems == () and said(found.notes, "Round 1", "no evidence")


def test_a_standby_shows_the_evidence_for_a_validator_that_is_down(court):
    assert court.rulings["standby"] == "upheld"
    assert court.runs["standby"].wait().slashed == {}


@pytest.mark.parametrize(
    ("mode", "on_trainer"), [("gradient", "upheld"), ("federated", "dismissed")]
)
def test_no_appeal_in_another_mode_costs_an_honest_node_anything(court, mode, on_trainer):
    assert court.rulings[mode] == ["upheld", "upheld", on_trainer]
    assert court.runs[mode].wait().slashed == {}
    assert court.check(court.runs[mode])[1].problems == ()


def test_no_appeal_across_a_rollback_convicts_an_honest_validator(court):
    assert court.rulings["rollback"] == ["upheld"] * 3
    assert set(on_chain(court.runs["rollback"]).slashed) == {court.nodes["escalate"]}


def test_the_client_sees_a_rollback_and_keeps_only_the_rounds_that_stand(court, caplog):
    run, followed = court.runs["rollback"], court.followed
    assert [(r.number, r.rollback, r.redone) for r in followed] == [
        *((1, None, False), (2, None, False), (3, None, False), (4, 2, False)),
        *((2, None, True), (3, None, True), (4, None, False)),
    ]
    assert (followed[3].digest, followed[3].step) == (followed[0].digest, followed[0].step)
    result, standing = run.wait(), [followed[0], *followed[4:]]
    assert list(result.rounds) == standing == list(run.follow())
    assert said(caplog.messages, "Rounds 2 to 3 are undone")
    assert all(each.metrics["mean"] == each.metrics["mean"] for each in standing)
    assert run._history.choose(on_chain(run), "best") == min(standing, key=lambda r: r.loss).number
    assert_books_balance(result)
    from_bonds = sum(result.compensation.values()) - 3 * on_chain(run).terms.panel_fee
    assert 0 < from_bonds <= result.slashed[court.nodes["escalate"]]


def test_a_receipt_across_a_rollback_names_the_redone_round_and_verifies(court, tmp_path):
    run, network = court.runs["rollback"], court.network
    folder = run.fetch(tmp_path, round=2, evidence=True)
    found = verify(folder, network.rpc_url, network.contract, replay=True)
    assert (found.problems, found.model) == ((), court.followed[4].digest)
    assert (found.rounds, found.aggregates, found.rerun) == (2, 2, found.segments)
    assert said(found.notes, "a rollback undid the rounds from 2 on")
    attempts = Receipt.read((folder / "receipt.json").read_bytes()).attempts
    assert [each.undone for each in attempts] == [False, True, True, True, False]


def test_a_model_that_was_fetched_before_its_rollback_no_longer_verifies(court, tmp_path):
    run, network = court.runs["rollback"], court.network
    third = SimpleNamespace(job=run.id, as_of=on_chain(run).history[2].outcome.at)
    then, _ = _read_job(run._session.contracts, third)
    write_folder(run._downloads, then, tmp_path, 3, evidence=False, adapter_only=False)
    (problem,) = verify(tmp_path, network.rpc_url, network.contract).problems
    assert said([problem], "Round 2", "a rollback has undone it", "Fetch the job again")


@pytest.fixture(scope="module")
def drawn():
    """Three can be drawn, and one never votes. Another is killed between its commit and reveal."""
    adversaries = ["false-conviction", "silent-member"]
    with QuickNetwork(servers=2, trainers=2, validators=4, adversaries=adversaries) as network:
        liar, silent = (node_called(network, name) for name in adversaries)
        clock = {"round_timeout": ROUND_SECONDS, "appeal_window": WINDOW_SECONDS}
        trainers = honest(network, "trainer")
        run = submit_with(network.client(), network, trainers, validator=liar, top_k=1, **clock)
        job = on_chain(run, lambda job: job.appeals and len(job.appeals[0].ballots) == 2)
        committed = job.appeals[0]
        killed = next(each for each in network.of_role("validator") if not each.adversary)
        psutil.Process(killed.pid).kill()
        killed.restart()
        skip_ahead(network, int(committed.ballot_deadline - run._session.watch.now()) + 5)
        job = on_chain(run, all_ruled)
        nodes = run._session.watch.ledger.nodes
        yield SimpleNamespace(job=job, committed=committed, silent=nodes[silent], network=network)


def test_a_drawn_panel_commits_in_secret_and_reveals_across_a_restart(drawn):
    (appeal,), members = drawn.job.appeals, honest(drawn.network, "validator")
    assert drawn.job.terms.panel == () and set(appeal.panel) == {*members, drawn.silent.address}
    assert drawn.committed.votes == {} and len(set(drawn.committed.ballots.values())) == 2
    assert appeal.votes == dict.fromkeys(members, Ruling.OVERTURNED)
    assert appeal.ruling is Ruling.OVERTURNED


def test_a_silent_member_earns_nothing(drawn):
    members = honest(drawn.network, "validator")
    assert drawn.job.compensation == dict.fromkeys(members, drawn.job.terms.panel_fee)
