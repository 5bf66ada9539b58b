"""What a client is told of a quorum before it pays, and of late work afterwards."""

import warnings

import pytest
from msgspec.structs import replace

from tdml.core import FormatError
from tdml.core.blobs import MemoryBlobs
from tdml.scheduling.admission import why_too_risky
from tdml.scheduling.validation import validate_spec
from tdml_client import JobError, JobWarning
from tdml_client.differences import warn_of_quorum
from tdml_client.job import later_settings
from tdml_client.judges import Judges
from tdml_client.posting import posting_for
from tdml_client.posting_records import Conditions
from tdml_client.preparation import Target, prepare
from tdml_client.results import describe_round
from tdml_client.terms import request_of, terms_of
from tdml_node.api.round_views import round_of
from tests.client.statuses import status_of
from tests.contracts.world import ADDRESS, JOB, LATE, WAGE, WITH_QUORUM, shared_world
from tests.end_to_end.jobs import small_job


def prepared(job, version=2):
    return prepare(job, Target(job.pipelines, execution_version=version), lambda _: MemoryBlobs())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quorum": 0}, "quorum is 0"),
        ({"quorum": 3}, "there are only 2"),
        ({"quorum": 1, "pipelines": None}, "pipelines is left out"),
        ({"quorum": 1, "mode": "gradient"}, "quorum has no meaning in gradient mode"),
    ],
)
def test_a_quorum_that_cannot_work_is_refused(settings, message):
    with pytest.raises(JobError, match=message):
        small_job(**settings)


def test_a_quorum_comes_with_a_warning_half_pay_and_no_way_onto_version_1():
    job = small_job(quorum=1)
    with pytest.warns(JobWarning, match="its rows are never trained on"):
        ready = prepared(job)
    terms = terms_of(job, ready)
    assert (terms.quorum, terms.late_share_bps, why_too_risky(terms, 2)) == (1, 5000, None)
    assert "for late work" in why_too_risky(replace(terms, late_share_bps=4999), 2)
    with pytest.raises(JobError, match="quorum needs version 2 of the contracts"):
        posting_for(request_of(job), ready, [Judges()], Conditions(contracts_version=1))
    assert later_settings(job) == ["quorum"]
    old = prepared(plain := small_job(), version=1)
    with pytest.raises(FormatError, match="has a quorum"):
        validate_spec(old.spec, replace(terms_of(plain, old), quorum=1), old.notice)


@pytest.mark.parametrize(
    ("settings", "top_k", "count"),
    [
        ({"quorum": 4}, 3, 0),
        ({"quorum": 3}, 4, 1),
        ({"quorum": 3, "aggregator": "multi-krum"}, 3, 2),
        ({"quorum": 3, "aggregator": "multi-krum", "top_k": 2}, 2, 1),
    ],
)
def test_a_rule_that_a_bare_quorum_would_disarm_gets_its_own_warning(settings, top_k, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_quorum(small_job(pipelines=4, **settings), top_k)
    assert len(caught) == count


def shown(job):
    """Of the late trainer, in the client's round and in the API's."""
    (attempt,) = job.history
    late = [(work, None) for work in job.late_work_of(attempt)]
    seat = describe_round(attempt, None, None, None, late).seats[1]
    listed = round_of(job, attempt, 0).seats[1]
    assert (seat.address, seat.wage) == (listed.address, int(listed.wage))
    assert (seat.address, listed.late) == (ADDRESS["t0"], True)
    assert listed.pending == (seat.verdict == "pending")
    return seat.verdict, listed.verdict, seat.wage


def test_a_round_shows_its_late_work_as_that_stands():
    steps, half = (*LATE, "close", "commit_late"), WAGE["t0"] // 2
    world = shared_world(2).go_to(*steps, **WITH_QUORUM)
    assert shown(world.job) == ("pending", None, 0)
    world.close_late()
    assert shown(world.job) == ("late", "late", half)
    world.go_to(*steps, **WITH_QUORUM).pass_deadline(world.job.open_late[0].judge_deadline)
    world.t0.drop_late(JOB, 0)
    assert shown(world.job) == ("unjudged", None, half)


def test_status_follows_late_work_from_the_last_round_to_the_end_of_the_job():
    world, t0 = shared_world(2).go_to(*LATE, "close", **WITH_QUORUM, rounds=1), ADDRESS["t0"]
    words, document = status_of(world.job)
    assert "status waiting for late work (completed after that) rounds 1 of 1" in words
    assert "1 of 2; a pipeline was late 1 time; late now: pipeline 0 with round 1" in words
    assert "its work is due" in words
    assert (document["status"], document["stopping"]) == ("running", "completed")
    assert document["rounds"][0]["verdicts"][t0] == "pending"

    world.commit_late()
    words, _ = status_of(world.job)
    assert "its work awaits its verdict" in words and "is due" not in words

    world.close_late()
    words, document = status_of(world.job)
    assert "settled (completed)" in words and "was late 1 time budget" in words
    assert (document["status"], document["stopping"]) == ("completed", None)
    (seat,) = (each for each in document["rounds"][0]["seats"] if each["address"] == t0)
    assert (seat["verdict"], seat["wage"]) == ("late", document["payouts"][t0])
