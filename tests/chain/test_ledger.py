import copy
import time

import pytest
from msgspec.structs import replace

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, decode_event, deploy
from tdml.chain.dev import fund
from tdml.chain.ledger import Ledger
from tdml.chain.sender import Sender
from tdml.chain.v1 import events
from tdml.core import FormatError, decode, encode
from tdml.protocol.state import JobState, JobStatus
from tdml.protocol.terms import Role, Ruling
from tests.chain.devchain import DevChain
from tests.contracts.world import (
    ACCEPTED,
    ADDRESS,
    CLOSED,
    JOB,
    LATE,
    PANEL,
    REPORT,
    SEALED,
    STAFFED,
    WALLETS,
    WITH_POOL,
    WITH_QUORUM,
    WITH_STANDBY,
    addresses,
    make_terms,
    refused,
    shared_world,
)

BOTH_VERSIONS = pytest.mark.parametrize("version", [1, 2])


def eventful_job_1(world):
    """Yields after each step of a job that emits every event."""
    yield world.go_to(*SEALED, panel=addresses(*PANEL), rounds=3)
    yield world.stranger.commit(JOB, [world.signed("t1", b"second")])
    yield world.validator.challenge(JOB, ADDRESS["t0"], [1, 5])
    yield world.t0.answer(JOB, REPORT)
    yield world.close(t1="fraud", t2="unverified")
    yield world.t2.appeal(JOB, 1, 1, ADDRESS["t2"])
    yield world.s0.request_trainers(JOB, 0)
    yield world.s0.announce(JOB, "Waiting for a trainer.")
    yield world.s0.staff(JOB, 0, addresses("spare", "t0"), [1, 9999])
    yield world.spare_server.withdraw_application(JOB)
    yield world.validator.dismiss(JOB, addresses("s1"), "Silent.")
    yield world.open()
    yield world.commit()
    yield world.p0.vote(JOB, 1, Ruling.OVERTURNED)
    yield world.p2.vote(JOB, 1, Ruling.OVERTURNED)
    world.pass_deadline()
    yield world.stranger.settle(JOB)
    yield world.t2.withdraw()


def eventful_job_2(world):
    terms = {"rounds": 3, "validator_bond": 200_000, **WITH_POOL, **WITH_STANDBY}
    yield world.go_to("volunteer", *CLOSED, "open", "commit", **terms)
    yield world.stranger.commit(JOB, [world.signed("t1", b"second")])
    yield world.validator.challenge(JOB, ADDRESS["t0"], [1, 5])
    yield world.t0.answer(JOB, REPORT), world.validator.extend_deadline(JOB)
    yield world.s1.resign(JOB)
    yield world.close(advance=False, rollback=(1, "t1"), t1="fraud", t2="unverified")
    yield world.appeal("t2", 2)
    yield world.s0.request_trainers(JOB, 0), world.s0.announce(JOB, "Waiting for a trainer.")
    yield world.s0.staff(JOB, 0, addresses("spare", "t0"), [1, 9999])
    yield world.spare_server.withdraw_application(JOB)
    yield world.validator.dismiss(JOB, addresses("t2"), "Silent.")
    yield world.open(), world.commit(), world.standby.query_validator(JOB)
    yield world.client.cancel(JOB)
    yield world.hear()
    yield world.hear("restored", "restored")
    yield world.stranger.release_bond(JOB, ADDRESS["s1"])
    yield world.standby.take_over(JOB)
    yield world.owner.revoke(ADDRESS["validator"])
    yield world.settle()
    yield world.t2.withdraw()


def job_with_late_work(world):
    yield world.go_to(*LATE, **WITH_QUORUM)
    yield world.close()
    yield world.commit_late()
    yield world.close_late()
    yield world.open(), world.commit(), world.leave_behind(1)
    yield world.close()
    world.pass_deadline(world.job.open_late[0].judge_deadline)
    yield world.t2.drop_late(JOB, 1)


@pytest.mark.parametrize(
    ("version", "jobs"), [(1, [eventful_job_1]), (2, [job_with_late_work, eventful_job_2])]
)
def test_the_ledger_equals_the_getters_after_every_step(version, jobs):
    world, seen, logs = shared_world(version), [], []
    for eventful_job in jobs:
        for _ in eventful_job(world):
            world.check_ledger()
            seen.append((world.job, encode(world.job)))
        logs += world.chain.logs
    for address, node in world.ledger.nodes.items():
        account = world.reader.read("account", address)
        assert account.pop("registered")
        assert account == {name: getattr(node, name) for name in account}
    deployment = world.reader.deployment
    emitted = {type(deployment.decode_event(log)).__name__ for log in logs}
    assert emitted == set(deployment.artifacts.entries("event")) - {"EIP712DomainChanged"}
    for job, encoded in seen:
        assert decode(encoded, JobState) == job, "a later event changed an earlier record"


def test_any_log_that_is_missing_or_repeated_shows_at_the_next_of_its_series():
    world = shared_world(2)
    list(eventful_job_2(world))
    logs, deployment = world.chain.logs, world.reader.deployment
    world.post(
        validator=ADDRESS["standby"]
    )  # So that every series but the job's goes on after the logs that are tried.
    ledger, hidden = Ledger(deployment), []
    for index, log in enumerate(logs):
        without = copy.copy(ledger)
        without.jobs, without.nodes = dict(ledger.jobs), dict(ledger.nodes)
        without.balances, without.totals = dict(ledger.balances), dict(ledger.totals)
        without.event_counts = dict(ledger.event_counts)
        event = ledger.apply(log)
        with pytest.raises(FormatError, match="missing or came twice"):
            ledger.apply(log)
        try:
            for later in world.chain.logs[index + 1 :]:
                without.apply(later)
            hidden.append(type(event).__name__)
        except FormatError:
            pass
    assert hidden == ["JobSettled"], "only the last of a series has none after it"


@BOTH_VERSIONS
def test_a_reader_can_iterate_while_jobs_and_nodes_are_added(version):
    world = shared_world(version).go_to(*ACCEPTED)
    ledger = world.ledger
    readers = [iter(ledger.jobs), iter(ledger.nodes), iter(ledger.balances)]
    world.stranger.register(Role.TRAINER, b"")
    world.post()
    sizes = [len(world.ledger.jobs), len(ledger.nodes), len(ledger.balances)]
    assert [len(list(reader)) + 1 for reader in readers] == sizes


@BOTH_VERSIONS
def test_no_reader_ever_sees_a_round_to_open_after_the_last(version):
    world = shared_world(version).go_to(*CLOSED)
    world.play_round()
    ledger = Ledger()
    for log in world.chain.logs:
        ledger.apply(log)
        if (job := ledger.jobs.get(JOB)) and job.rounds_done == job.terms.rounds:
            assert not job.running


@BOTH_VERSIONS
def test_text_that_is_not_utf8_stops_no_reader(version):
    world = shared_world(version).go_to(*ACCEPTED)
    call = (
        world.reader.deployment.artifacts.function("announce")
        .encode((JOB, "abcd"))
        .replace(b"abcd", b"ab\xff\xfe")
    )
    world.validator.sender.send(world.reader.address, call)
    assert world.job.announcements[0].text == "ab\ufffd\ufffd"


def test_foreign_logs_are_skipped_and_lost_or_broken_ones_are_named():
    log = shared_world().go_to(*STAFFED).chain.logs[-2]
    assert isinstance(decode_event(log), events.Staffed)
    assert Ledger().apply(replace(log, topics=())) is None
    assert Ledger().apply(replace(log, topics=(bytes(32),))) is None
    with pytest.raises(FormatError, match="never posted"):
        Ledger().apply(log)
    with pytest.raises(FormatError, match="malformed Staffed"):
        Ledger().apply(replace(log, data=log.data[:100]))


def test_a_round_is_folded_about_as_fast_after_a_thousand_others():
    world = shared_world()
    set_up = world.go_to(*STAFFED).chain.logs
    one_round = world.go_to(*CLOSED).chain.logs[len(set_up) :]
    ledger = Ledger()
    for log in set_up:
        ledger.apply(log)

    def best_round_seconds():
        times = []
        for _ in range(20):
            start = time.process_time()
            for log in one_round:
                ledger.apply(log)
            times.append(time.process_time() - start)
        return min(times)

    early = best_round_seconds()
    job = ledger.jobs[JOB]
    ledger.jobs[JOB] = replace(job, history=job.history * 50)
    assert best_round_seconds() < 2 * early


@BOTH_VERSIONS
def test_the_calls_and_the_ledger_work_over_json_rpc(tmp_path, version):
    with DevChain(tmp_path) as chain:
        connection = Connection(chain.url)
        fund(connection, ADDRESS["validator"], 10**18)
        sender = Sender(connection, WALLETS["validator"])
        contracts = Contracts(connection, deploy(sender, version=version), sender)
        contracts.register(Role.VALIDATOR, b"listing", 10**6)
        with refused("NotAdmitted"):
            contracts.post(make_terms(), 10**6)
        contracts.admit(sender.address)
        job, _ = contracts.post(make_terms(), 10**6)
        last_block = contracts.cancel(job).block
        ledger = Ledger()
        for log in connection.logs(contracts.addresses, contracts.first_block, last_block):
            ledger.apply(log)
        assert ledger.jobs[job].status is JobStatus.SETTLED
        assert ledger.balances[sender.address] == contracts.funds(sender.address).balance == 10**6
