"""What a client, a seat or the other validator does must not cost an honest node its bond."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import DOMAIN, STAMP, wallet_of
from tdml.core import FormatError, encode
from tdml.judging.report import Report
from tdml.proof.profile import Profile
from tdml.protocol.metadata import ListedProfile, pool_of
from tdml.protocol.state import Outcome
from tdml.rpc.blob_routes import route_to
from tdml.rpc.bucket_http import BucketPolicy
from tdml.rpc.errors import NotYetError
from tdml.services import messages
from tdml.services.remote_job import RemoteJob
from tdml.storage.folder import FolderStore
from tdml_node.validator.collecting import collect
from tdml_node.validator.coordinator import JobCoordinator
from tdml_node.validator.deadlines import opening_seconds
from tdml_node.validator.hearing import models_held_by
from tdml_node.validator.standby import Standby
from tdml_node.validator.uploads import RoundUploads
from tests.judging.arenas import arena
from tests.node.validator.test_deadlines import HIRING, JUDGING, OPEN

DAY, STANDBY = 86_400, wallet_of("standby").address
PROFILE = Profile("build", "cpu", "x86_64 AVX2", 1)


def with_terms(job, **changes):
    return replace(job, terms=replace(job.terms, **changes))


def closed(round, *, by_standby=False, **changes):
    outcome = Outcome(b"", f"model {round}", f"report {round}", True, 0.0, {}, {}, STAMP)
    start, outcome = f"model {round - 1}", replace(outcome, **changes)
    return replace(OPEN, round=round, start_model=start, outcome=outcome, by_standby=by_standby)


def held_by_two(*history, **changes):
    job = with_terms(HIRING, standby=STANDBY, model="model 0")
    return replace(job, history=history, model=history[-1].outcome.model, accepted=STAMP, **changes)


class Clock:
    steady_seconds, grace_seconds = DAY, 5

    def __init__(self, time):
        self.time = time

    def now(self):
        return self.time

    def passed(self, deadline, grace_seconds=0):
        return self.time >= deadline

    def wait(self, predicate, timeout=0, until=0):
        self.time = max(self.time + timeout, until)

    def notify(self):
        pass


def test_seats_that_commit_and_deliver_nothing_leave_half_of_the_time_for_judging():
    job = with_terms(JUDGING, round_timeout=DAY, challenge_timeout=DAY, judge_timeout=300)
    attempt = replace(job.current, commit_deadline=DAY, commitments={"a seat": None})
    node = SimpleNamespace(watch=Clock(attempt.sealed.timestamp), job=lambda _: job)
    uploads = SimpleNamespace(
        context=SimpleNamespace(job=1), current=lambda: attempt, deliveries=dict, refresh_all=list
    )
    repair = SimpleNamespace(delayed_until=0, fatal=None, restoring=False)
    assert collect(node, uploads, repair) is attempt
    assert node.watch.now() == attempt.judge_deadline - 150
    assert opening_seconds(job) == 75


def coordinator_of(job, now, profile=PROFILE):
    """It sends nothing. `sent` has the names of its calls."""
    calls = {name: name for name in ("close_round", "drop_job", "answer_query")}
    sent = []
    node = SimpleNamespace(
        address=job.validator,
        job=lambda _: job,
        contracts=SimpleNamespace(safe_timeout=1, **calls),
        send=lambda call, *_: sent.append(call),
        watch=Clock(now),
        identity=SimpleNamespace(storage_key=lambda _: bytes(32)),
        deployment="",
    )
    held = SimpleNamespace(enrolments={}, vaults={"reports": SimpleNamespace(put=len)})
    service = SimpleNamespace(
        node=node,
        reports=lambda _: SimpleNamespace(now=SimpleNamespace(failures=())),
        standby_link=lambda _: SimpleNamespace(is_up=False),
        job_store=SimpleNamespace(job=lambda _: held),
        executor=SimpleNamespace(profiles=(profile,)),
        repair=lambda _: SimpleNamespace(run=lambda duty: duty(), fatal=None),
    )
    return JobCoordinator(service, job.id), sent


def with_drawn_panel(job, **changes):
    notice = replace(arena().notice, **changes)
    machine = ListedProfile(PROFILE.build, PROFILE.device, PROFILE.instructions)
    pool = pool_of(notice.execution_version, machine)
    return replace(with_terms(job, panel_pool=pool), notice=encode(notice))


def test_with_no_time_left_an_attempt_is_closed_and_not_dropped_if_its_seats_can_appeal():
    spent = replace(JUDGING, extensions=JUDGING.terms.rounds + 2)
    report = Report(spent.model, None, 0, {}, (), (), ())
    judge = SimpleNamespace(decide_unfinished=lambda *_: report)
    uploads = SimpleNamespace(current=lambda: spent.current, deliveries_to_judge=dict)

    def calls(job, seconds_left=4):
        coordinator, sent = coordinator_of(job, job.deadline - seconds_left)
        coordinator._judging = judge, uploads
        dict(coordinator.duties(job)).get("close it unfinished", list)()
        assert bool(coordinator._ending.fault) == bool(sent)
        return sent

    assert calls(with_drawn_panel(spent)) == ["close_round"]
    assert calls(with_drawn_panel(spent), seconds_left=60) == []
    assert calls(with_drawn_panel(JUDGING)) == []
    assert calls(with_drawn_panel(spent, replay="screen")) == []


def test_a_validator_whose_profile_has_left_the_pool_gives_the_job_up():
    job = with_drawn_panel(JUDGING)
    for build, expected in [(PROFILE.build, ["answer_query"]), ("upgraded", [])]:
        coordinator, sent = coordinator_of(job, 0, replace(PROFILE, build=build))
        coordinator.perform(coordinator.answer_query)
        assert (sent, bool(coordinator._ending.fault)) == (expected, not expected)


@pytest.mark.parametrize("audited", [True, False])
def test_a_standby_does_not_take_over_while_audits_are_pending(audited):
    job = held_by_two(closed(1), closed(2, audited=audited))
    node = SimpleNamespace(address=STANDBY, watch=Clock(job.deadline + 60), keeps=lambda _: False)
    duties = dict(Standby(SimpleNamespace(node=node), job.id).duties(job))
    assert ("take over" in duties) == audited


def test_a_standby_owes_the_model_that_it_took_over_and_no_earlier_one():
    inherited = closed(1), closed(2)
    assert models_held_by(held_by_two(*inherited), STANDBY) == {"model 0", "model 2"}
    job = held_by_two(*inherited, closed(3, by_standby=True))
    assert models_held_by(job, STANDBY) == {"model 0", "model 2", "model 3"}


def test_a_standby_does_without_the_rounds_that_were_withheld_or_garbled():
    job = held_by_two(*map(closed, (1, 2, 3, 4)), taken_over=STAMP)

    def read(attempt, digest):
        if attempt.round == 4:
            raise FormatError("The update is not the one that was signed.")
        return SimpleNamespace(workers=[]), digest

    uploads = RoundUploads.__new__(RoundUploads)
    uploads._node = SimpleNamespace(job=lambda _: job)
    uploads.context = SimpleNamespace(job=1, attempt=SimpleNamespace(late=False))
    uploads._repair = SimpleNamespace(run=lambda f: f(), was_mirrored=lambda a: a.round != 1)
    uploads._read_round = read
    assert [n for n in (1, 2, 3, 4) if uploads.earlier_round(n)] == [3]


def test_the_other_holder_gets_only_a_short_turn(tmp_path):
    timeouts = []

    def busy(*_, timeout):
        timeouts.append(timeout)
        raise NotYetError("Try again.")

    peer = SimpleNamespace(call=busy, stream=busy)
    directory = SimpleNamespace(peer=lambda _: peer, blobs=lambda _: route_to(peer, BucketPolicy()))
    peers = DOMAIN, SimpleNamespace(sealing_key=b""), directory
    remote = RemoteJob(held_by_two(closed(1)), *peers, FolderStore(tmp_path), fallback_seconds=7)
    with pytest.raises(NotYetError):
        remote.fetch_keys()
    vault = type("Empty", (list,), {"ingest": lambda _, digest, pieces, limit: list(pieces)})
    remote.vaults = {"spec": vault()}
    with pytest.raises(NotYetError):
        remote.fetch("spec", ["00" * 32], 1)
    assert timeouts == [messages.CALL_SECONDS, 7] * 2
