from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import STAMP
from tdml.protocol.state import AttemptState, JobStatus, PipelineState
from tdml.protocol.terms import MAX_HOLD_SECONDS
from tdml_node.validator.deadlines import (
    MAX_JUDGE_TIMEOUTS,
    DeadlineKeeper,
    can_replay_more,
    margin_seconds,
    may_extend,
)
from tdml_node.validator.ending import JobEnding
from tests.scheduling.postings import job_for

HIRING = job_for(None, [PipelineState(0)], [], contracts_version=2, deadline=1000)
OPEN = AttemptState(1, 1, HIRING.pipelines, HIRING.model, "", 0, 1000, STAMP)
TRAINING = replace(HIRING, status=JobStatus.TRAINING, current=OPEN)
JUDGING = replace(
    HIRING, status=JobStatus.JUDGING, current=replace(OPEN, sealed=replace(STAMP, timestamp=700))
)


def calls_of(job, now):
    """What the keeper sends at that time, while every other duty is stuck."""
    sent = []
    calls = {name: name for name in ("abandon", "seal_round", "extend_deadline", "drop_job")}
    node = SimpleNamespace(
        address=job.validator,
        job=lambda _: job,
        contracts=SimpleNamespace(safe_timeout=1, **calls),
        send=lambda call, *_: sent.append(call),
        watch=SimpleNamespace(
            now=lambda: now, passed=lambda due: now >= due, wait=lambda *_: None, notify=list
        ),
    )
    ending = JobEnding(node, job.id, SimpleNamespace(is_up=False))
    for _, act in DeadlineKeeper(node, ending).duties(job):
        act()
    if ending.fault:
        ending.give_up(0)
    return sent


@pytest.mark.parametrize(
    ("job", "call"),
    [
        (HIRING, "abandon"),
        (TRAINING, "seal_round"),
        (JUDGING, "extend_deadline"),
        (replace(JUDGING, extensions=HIRING.terms.rounds + 2), "drop_job"),
    ],
)
def test_in_every_state_one_call_keeps_the_job_from_expiring(job, call):
    assert calls_of(job, job.deadline - 20) == []
    assert calls_of(job, job.deadline - 4) == [call]
    assert calls_of(replace(job, contracts_version=1), job.deadline - 4) == []


def test_the_margin_grows_with_the_timeout_and_the_chains_floor():
    assert margin_seconds(HIRING, 60, 1) == 5
    assert margin_seconds(HIRING, 3600, 1) == 180
    assert margin_seconds(HIRING, 600, 360) == 180
    assert margin_seconds(HIRING, 4, 1) == 2
    assert margin_seconds(replace(HIRING, contracts_version=1), 3600, 1) == 5


def test_one_attempt_cannot_take_the_extensions_of_a_long_job():
    long = replace(JUDGING, terms=replace(JUDGING.terms, rounds=1000))
    last = long.current.sealed.timestamp + MAX_JUDGE_TIMEOUTS * long.terms.judge_timeout
    assert may_extend(replace(long, deadline=last - 1))
    assert not may_extend(replace(long, deadline=last))


def test_no_extension_holds_a_seat_until_it_could_wind_the_job_up():
    slow = replace(JUDGING, terms=replace(JUDGING.terms, judge_timeout=MAX_HOLD_SECONDS // 2))
    assert may_extend(replace(slow, deadline=MAX_HOLD_SECONDS // 2 - 1))
    assert not may_extend(replace(slow, deadline=MAX_HOLD_SECONDS // 2 + 1))


def test_replaying_earlier_rounds_leaves_extensions_for_the_audits_that_are_due():
    late, spent = JUDGING.deadline - 1, replace(JUDGING, extensions=JUDGING.terms.rounds)
    assert can_replay_more(JUDGING, late)
    assert may_extend(spent)
    assert not can_replay_more(spent, late)
    assert can_replay_more(spent, JUDGING.current.sealed.timestamp)
