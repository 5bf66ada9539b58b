"""Jobs and listings that no honest client or node would make. The daemons go on to the next."""

import psutil
import pytest
from msgspec import structs
from torch import nn

from tdml.chain.dev import dev_wallet
from tdml.core import JobError, encode
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.graph.ir import Node
from tdml.proof.executor import MAX_THREADS
from tdml.protocol.metadata import Hardware, Listing
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Role
from tdml.services.job_vaults import SPEC
from tdml_client import preparation
from tdml_node.settings import ETHER
from tests.end_to_end.jobs import blobs, small_job
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig, Version1Rig, assert_nobody_lost_anything

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig():
    with Rig(servers=1, trainers=2) as running:
        yield running


def job(model=None, **settings):
    return small_job(model, **{"pipelines": 1, "rounds": 1, "round_timeout": 240} | settings)


def assert_the_next_job_runs(rig, **settings):
    run = rig.user.submit(job(**settings))
    assert_nobody_lost_anything(rig, run, run.wait(PATIENCE_SECONDS))
    assert "Traceback" not in "".join(map(rig.log, rig.nodes))
    return run


def with_call(op, **args):
    def tamper(spec):
        train = spec.program.train
        train = structs.replace(train, nodes=(*train.nodes, Node(op, args)))
        return structs.replace(spec, program=structs.replace(spec.program, train=train))

    return tamper


def test_hostile_graphs_are_declined_with_the_reason_and_a_full_refund(rig, monkeypatch, tmp_path):
    target = tmp_path / "written"
    hostile = [
        (with_call("from_file.default", filename=str(target), shared=True, size=8), "from_file"),
        (with_call("os.system", command=f"touch {target}"), "os.system"),
        (with_call("as_strided.default"), "as_strided"),
        (with_call("zeros.default", size=(10**12,)), "4,000,000,000,000 bytes"),
        (lambda spec: structs.replace(spec, folds=()), "no validation set"),
    ]
    honestly = preparation.prepare
    for tamper, reason in hostile:

        def prepare(job, target, vault, tamper=tamper):
            honest = honestly(job, target, vault)
            digest = vault(SPEC).put(encode(tamper(honest.spec)))
            changes = {"spec_digest": digest, "blobs": honest.blobs | {SPEC: [digest]}}
            return preparation.Prepared(**vars(honest) | changes)

        with monkeypatch.context() as patch:
            patch.setattr(preparation, "prepare", prepare)
            run = rig.user.submit(job())
        with pytest.raises(JobError, match=rf"\(declined\).*{reason}"):
            run.wait(PATIENCE_SECONDS)
        assert rig.until(lambda run=run: rig.job(run).refund) == rig.job(run).budget
    assert not target.exists()
    rig.until(lambda: not rig.files(rig.validator, "blobs/*/jobs/**/*"))  # nobody paid for those
    assert_the_next_job_runs(rig)


class Lookup(nn.Module):
    """Takes an index from the first feature, in training or in evaluation alone."""

    def __init__(self, *, in_training):
        super().__init__()
        self.in_training = in_training
        self.linear, self.table = nn.Linear(12, 3), nn.Embedding(50, 3)

    def forward(self, rows):
        index = rows[:, 0].abs().long()
        index = index if self.training == self.in_training else index * 0
        return self.linear(rows) + self.table(index)


def with_one_wild_row(rows, position):
    rows[0][position, 0] = 1000.0
    return rows


def test_an_error_on_a_training_row_reaches_the_client_as_the_reason(rig):
    train = with_one_wild_row(blobs(64), 37)
    run = rig.user.submit(job(Lookup(in_training=True), train=train))
    with pytest.raises(JobError, match=r"fails in round 1, on shard 0.*out of range"):
        run.wait(PATIENCE_SECONDS)
    ended = rig.until(lambda: rig.job(run).settled and rig.job(run))
    assert (ended.refund, ended.slashed, ended.dismissals) == (ended.budget, {}, ())


def fail(rig, failing_job):
    run = rig.user.submit(failing_job)
    with pytest.raises(JobError, match="out of range"):
        run.wait(PATIENCE_SECONDS)
    return rig.until(lambda: rig.job(run).settled and rig.job(run))


def due_for(ended, attempt):
    worked = [seat for seat in attempt.seats if attempt.has_committed(seat.address)]
    wages = {seat.address: ended.wage(attempt, seat) for seat in worked}
    return wages | {ended.validator: ended.terms.validator_fee}


def fail_as_it_is_scored(rig, **settings):
    """A job is declined for a row in its first fold, and rows are dealt to folds at random."""
    for position in range(37, 64):
        validation = with_one_wild_row(blobs(64, seed=1), position)
        ended = fail(rig, job(Lookup(in_training=False), validation=validation, **settings))
        if ended.accepted:
            return ended
        assert ended.refund == ended.budget
    pytest.fail("Every row was in the first fold.")


def test_an_error_on_a_validation_row_reaches_the_client_which_pays_for_audited_work(rig):
    ended = fail_as_it_is_scored(rig, rounds=2)
    (attempt,) = ended.history
    assert set(attempt.outcome.reasons.values()) == {Reason.JOB_FAILED}
    assert (ended.payouts, ended.slashed, ended.compensation) == (due_for(ended, attempt), {}, {})


@pytest.mark.exhaustive
def test_in_version_1_a_job_that_fails_as_it_is_scored_pays_its_seats_unaudited():
    with Version1Rig(servers=1, trainers=1) as rig:
        ended = fail_as_it_is_scored(rig)
    assert sum(ended.payouts.values()) == ended.terms.pipeline_wage


@pytest.mark.exhaustive
def test_a_job_that_fails_as_it_is_scored_pays_no_cheat():
    with Rig(servers=2, trainers=2, adversaries=["lazy"]) as rig:
        ended = fail_as_it_is_scored(rig, pipelines=2, rounds=3)
        (cheat,) = rig.hostile()
    assert set(ended.history[0].outcome.reasons.values()) >= {Reason.JOB_FAILED}
    assert ended.history[0].outcome.verdicts[cheat] == "fraud"
    assert list(ended.slashed) == [cheat]
    assert cheat not in ended.payouts


def test_an_error_on_one_shard_ends_the_job_at_once_and_the_other_pipeline_is_paid():
    train = with_one_wild_row(blobs(64), 37)
    with Rig(servers=2, trainers=2) as rig:
        rig.gate.hold("abandon")
        run = rig.user.submit(job(Lookup(in_training=True), train=train, pipelines=2, rounds=2))
        rig.until(lambda: rig.gate.reached and (now := rig.job(run).current) and now.delivered)
        rig.gate.hold(None)
        ended = rig.until(lambda: rig.job(run).settled and rig.job(run))
    (attempt,) = ended.history
    assert (ended.end_reason, len(attempt.commitments)) == ("abandoned", 1)
    assert "out of range" in ended.end_note
    assert ended.ended.timestamp < attempt.commit_deadline
    assert ended.payouts == due_for(ended, attempt)
    assert (ended.slashed, ended.compensation) == ({}, {})


def test_junk_jobs_are_declined_and_leave_the_daemons_idle(rig):
    model = rig.job(assert_the_next_job_runs(rig))
    stranger, terms = rig.contracts(), model.terms
    junk = [
        (terms, b""),
        (terms, b"\xff" * 2048),
        (terms, b"[" * 2048),
        (terms, model.notice),  # another client's job, copied off the chain
        (structs.replace(terms, validator_bond=2**95), model.notice),
    ]
    numbers = [stranger.post(each, model.budget, notice)[0] for each, notice in junk]
    for number in numbers:
        assert rig.until(lambda n=number: rig.user.attach(n)._job.end_reason) == "declined"
    assert rig.user.attach(model.id).wait(PATIENCE_SECONDS).digest == model.model

    daemons = [psutil.Process(node.pid) for node in rig.nodes[1:]]
    before, head = [sum(each.cpu_times()[:2]) for each in daemons], rig.connection.head()
    rig.watch.wait(lambda: False, 2)
    assert max(sum(each.cpu_times()[:2]) - b for each, b in zip(daemons, before, strict=True)) < 0.2
    assert rig.connection.head() == head


def test_junk_listings_stop_no_job(rig):
    def claiming(gflops):
        hardware = Hardware("cpu", 2**60, MAX_THREADS, gflops)
        junk = Listing(b"", hardware, "no endpoint", b"junk", execution_versions=EXECUTION_VERSIONS)
        return encode(junk)

    listings = [b"", b"\xff" * 4096, b"[" * 4096, claiming(5e-324), claiming(1e9), claiming(1e9)]
    roles = [Role.SERVER, *[Role.TRAINER] * 4, Role.SERVER]
    strangers = [rig.contracts(dev_wallet(3 + number)) for number in range(len(listings))]
    for stranger, role, listing in zip(strangers, roles, listings, strict=True):
        stranger.register(role, listing, 10 * ETHER)
    rig.gate.hold("hireServers")
    run = rig.user.submit(job(stages=2, round_timeout=600, hire_timeout=3600))
    rig.until(lambda: rig.gate.reached)
    for stranger in strangers:
        stranger.apply(run.id, 1 if stranger is strangers[-2] else None)  # the lowest ask wins
    strangers[-1].register(Role.TRAINER, listings[-1])  # it applied as a server
    rig.gate.hold(None)

    braggart, turncoat = (each.sender.address for each in strangers[-2:])
    rig.until(lambda: rig.job(run).seat(braggart))
    rig.until(lambda: f"Job {run.id}: hired" in "".join(map(rig.log, rig.of_role("trainer"))))
    rig.skip_to(rig.watch.now() + 610)  # it returns no probe
    assert run.wait(PATIENCE_SECONDS).status == "completed"
    assert [each.address for each in rig.job(run).dismissals] == [turncoat, braggart]
    assert "Traceback" not in "".join(map(rig.log, rig.nodes))
