from types import SimpleNamespace

import pytest

from tdml.protocol.state import AppealState, JobState, JobStatus, PipelineState, Stamp
from tdml.protocol.terms import Role
from tdml_node.runtime.at_stake import is_at_stake
from tdml_node.runtime.displaced_jobs import DisplacedJobs
from tests.contracts.world import make_terms

AT = Stamp(1, 0, "")
EVERYONE = {"validator", "standby", "seat", "applicant", "judge", "stranger"}
PARTIES = {"validator", "standby", "seat"}


def job_of(client="client", status=JobStatus.HIRING, seconds=3600, **changes):
    named = {"validator": "validator", "standby": "standby", "panel": ("judge",)}
    terms = make_terms(**named, appeal_window=seconds, hearing_timeout=seconds)
    seats, applicants = (PipelineState(0, server="seat"),), {"applicant": Role.TRAINER}
    given = 1, client, terms, b"", 0, 0, status, 0, terms.model, AT, seats
    return JobState(*given, accepted=AT, applicants=applicants, **changes)


@pytest.mark.parametrize(
    ("job", "attentive"),
    [
        pytest.param(job_of(), PARTIES | {"applicant"}, id="running"),
        pytest.param(job_of(status=JobStatus.ENDED), set(), id="ended"),
        pytest.param(job_of(status=JobStatus.ENDED, seconds=60), PARTIES | {"judge"}, id="hasty"),
        pytest.param(
            job_of(status=JobStatus.ENDED, appeals=(AppealState(1, "seat", 1, 1, None, 0, 0, AT),)),
            PARTIES | {"judge"},
            id="appealed",
        ),
        pytest.param(job_of(status=JobStatus.SETTLED, seconds=60), set(), id="settled"),
    ],
)
def test_only_those_whom_a_job_can_soon_cost_something_read_every_block(job, attentive):
    ledger = SimpleNamespace(nodes={})
    assert {who for who in EVERYONE if is_at_stake(job, who, ledger)} == attentive


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(("client", "replaced"), [("client", False), ("another", True)])
def test_what_is_held_of_a_job_goes_only_if_another_takes_its_number(at_once, client, replaced):
    before, after = (SimpleNamespace(jobs={1: job_of(each)}) for each in ("client", client))
    displaced, empty = DisplacedJobs(), SimpleNamespace(jobs={})
    displaced.note_reorg(before, after if at_once else empty)
    displaced.update(empty)
    assert not displaced.replaced
    displaced.update(after)
    assert displaced.replaced == (before.jobs if replaced else {})
