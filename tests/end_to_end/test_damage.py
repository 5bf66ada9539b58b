"""Damaged and missing files on each role's disk cost nobody a wage, and the client no model."""

import re

import pytest

from tdml.core import TdmlError
from tdml.protocol.terms import Verdict
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import assert_books_balance
from tests.end_to_end.rig import PATIENCE_SECONDS, Rig, assert_nobody_lost_anything
from tests.storage.damage import flip

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running_rig():
    with Rig(servers=1, trainers=2) as rig:
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    running_rig.reset()


def job(stages=2, **settings):
    defaults = {"pipelines": 1, "rounds": 3, "round_timeout": 240, "outer_momentum": 0.5}
    return small_job(stages=stages, **defaults | settings)


@pytest.fixture(scope="module")
def undisturbed(running_rig):
    return running_rig.user.submit(job()).wait(PATIENCE_SECONDS).digest


class Trial:
    """A job that goes from one contract call to the next, and stops before each."""

    def __init__(self, rig, training_job):
        self.rig, before = rig, set(rig.validator.home.glob("blobs/*/jobs/*"))
        rig.gate.hold("openRound")
        self.run = rig.user.submit(training_job)
        (self._held,) = set(rig.validator.home.glob("blobs/*/jobs/*")) - before
        rig.until(lambda: rig.gate.reached)
        rig.watch.catch_up()

    def go_to(self, *functions):
        for function in functions:
            self.rig.gate.hold(function)
            self.rig.until(lambda: self.rig.gate.reached)
        self.rig.watch.catch_up()

    def next_round(self):
        self.go_to("commit", "openRound")

    def restart(self, nodes):
        """From a stop at `openRound`, to that round's commitments."""
        self.rig.kill(nodes)
        self.rig.gate.hold("commit")
        self.rig.mend()
        self.rig.until(lambda: self.rig.gate.reached)

    def files(self, node, pattern="**/*"):
        """Both copies, where there are two."""
        own = node is self.rig.validator
        folder = self._held.relative_to(node.home) if own else f"blobs/*/jobs/{self.run.id}"
        beside = re.sub(r"[^/]+/[^/]+$", r"copies/\g<0>", pattern)
        found = (self.rig.files(node, f"{folder}/{each}") for each in (pattern, beside))
        return sorted({path for each in found for path in each if not path.name.startswith(".")})

    def damage(self, node, pattern="**/*", *, copies=True):
        files = self.files(node, pattern)
        assert files
        for path in files:
            if copies or not ("copies" in path.parts or path.name.startswith("copy-of-")):
                flip(path)

    def finish(self):
        self.rig.gate.hold(None)
        result = self.run.wait(PATIENCE_SECONDS)
        assert_nobody_lost_anything(self.rig, self.run, result)
        assert not any(attempt.challenges for attempt in self.rig.job(self.run).history)
        return result


def test_a_flipped_bit_in_every_file_of_every_node_changes_nothing(rig, undisturbed, tmp_path):
    trial = Trial(rig, job())
    trial.next_round()
    nodes = [rig.validator, *rig.of_role("trainer")]
    for node in nodes:
        trial.damage(node, copies=False)
    trial.restart(nodes)  # so that the small records are read too
    trial.go_to("closeRound", "commit")
    for node in nodes[1:]:
        trial.damage(node, "work/3-1/*", copies=False)
    assert trial.finish().digest == undisturbed
    assert (trial.run.fetch(tmp_path, evidence=True) / "evidence").is_dir()


def test_with_both_copies_damaged_blobs_come_from_the_seats_or_are_rebuilt(rig, undisturbed):
    trial = Trial(rig, job())
    trial.next_round()
    for pattern in ("shard-0/*", "spec/*"):
        trial.damage(rig.validator, pattern)
    earlier = set(trial.files(rig.validator, "models/*"))
    trial.restart([rig.validator])
    trial.go_to("openRound")
    rig.until(lambda: not trial.files(rig.validator, "work/2-1/from-*"))
    for path in set(trial.files(rig.validator, "models/*")) - earlier:
        path.unlink()
    trial.damage(rig.validator, "work/2-1/*", copies=False)  # its updates have no second copy
    for trainer in rig.of_role("trainer"):
        trial.damage(trainer, "work/state-*/*")
    assert trial.finish().digest == undisturbed


@pytest.mark.exhaustive
def test_a_trainer_that_loses_its_signed_trace_signs_no_other(rig, undisturbed):
    trial, trainers = Trial(rig, job()), rig.of_role("trainer")
    trial.go_to("commit")
    for trainer in trainers:
        trial.damage(trainer, "work/1-1/*delivery")
    rig.kill(trainers)
    rig.gate.hold(None)
    rig.until(lambda: rig.job(trial.run).current.sealed)
    rig.mend()
    assert trial.finish().digest == undisturbed


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("stages", "auditing"), [(1, {}), (2, {}), (1, {"audit": "rounds", "audit_rate": 0.5})], ids=str
)
def test_a_lost_state_is_replayed_from_the_last_that_the_evidence_holds(rig, stages, auditing):
    expected = rig.user.submit(job(stages, rounds=6)).wait(PATIENCE_SECONDS).digest
    trial = Trial(rig, job(stages, rounds=6, **auditing))
    for _ in range(5):
        trial.next_round()
    for trainer in rig.seated(trial.run, "trainer"):
        trial.damage(trainer, "work/state-5/*")
    for path in trial.files(rig.validator, "work/state-*/*"):
        path.unlink(missing_ok=True)
    assert trial.finish().digest == expected


@pytest.mark.exhaustive
def test_gradient_mode_mends_its_rows_and_models_between_rounds(rig):
    def gradient_job():
        return small_job(mode="gradient", pipelines=2, servers=1, round_timeout=240)

    expected = rig.user.submit(gradient_job()).wait(PATIENCE_SECONDS).digest
    trial = Trial(rig, gradient_job())
    earlier = set(trial.files(rig.validator, "models/*"))
    trial.next_round()
    for path in set(trial.files(rig.validator, "models/*")) - earlier:
        flip(path)
    trial.damage(rig.validator, "shard-*/*", copies=False)
    for trainer in rig.of_role("trainer"):
        trial.damage(trainer, "shard-*/*")
    assert trial.finish().digest == expected


def test_the_client_gets_a_final_model_of_which_both_copies_are_damaged(rig, undisturbed):
    trial = Trial(rig, job())
    trial.next_round()
    trial.next_round()
    earlier = set(trial.files(rig.validator, "models/*"))
    trial.go_to("closeRound")
    for path in set(trial.files(rig.validator, "models/*")) - earlier:
        flip(path)
    result = trial.finish()
    assert result.digest == undisturbed
    assert all(tensor.isfinite().all() for tensor in result.state_dict.values())


def test_a_blob_that_nobody_can_restore_ends_the_job_at_no_seats_cost(rig):
    trial = Trial(rig, job())
    trial.next_round()
    good = rig.job(trial.run).model
    trial.damage(rig.validator, "folds/*")
    rig.gate.hold(None)
    result, ended = trial.run.wait(PATIENCE_SECONDS), rig.job(trial.run)
    assert (result.status, result.digest) == ("abandoned", good)
    assert "validator's disk has lost the blob" in ended.end_note and "folds" in ended.end_note
    verdicts = [v for each in ended.history if each.outcome for v in each.outcome.verdicts.values()]
    assert set(verdicts) == {Verdict.ACCEPTED}
    assert not ended.dismissals and not any(each.challenges for each in ended.history)
    assert not {seat.address for seat in ended.seats} & set(result.slashed)
    assert_books_balance(result)


def test_a_validator_that_has_lost_a_jobs_files_says_so_and_ends_it(rig):
    trial = Trial(rig, job())
    rig.kill([rig.validator])
    for path in trial.files(rig.validator):
        path.unlink()
    rig.gate.hold(None)
    rig.mend()
    ended = rig.until(lambda: rig.job(trial.run).ended and rig.job(trial.run))
    assert "it has lost the job's files" in ended.end_note
    with pytest.raises(TdmlError, match="lost"):
        rig.user.attach(trial.run.id).wait(PATIENCE_SECONDS)
