import pytest
from msgspec.structs import replace

from tdml.core import encode
from tdml.protocol.metadata import ServiceNotice, StagePlan
from tdml.serving.answers import Replica
from tdml_client.serving.oversight import is_bonded, why_cheated
from tests.serving.histories import SERVICE, with_window

NOTICE = ServiceNotice(window_seconds=60, rows_per_window=1000, replicas=1)
REPLICA = Replica(0, "server", ("trainer",), (5,), ("numerics",))


def bonded(committed=("server", "trainer"), **changes):
    line_up = replace(SERVICE.pipelines[0], plan=encode(StagePlan((5,))))
    window = replace(SERVICE.current, pipelines=(line_up,), commitments=dict.fromkeys(committed))
    return replace(SERVICE, **{"current": window} | changes)


def after(windows, **each):
    job = SERVICE
    for _ in range(windows):
        job = with_window(job, **each)
    return job


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        (bonded(), {"trainers": ("a stranger",)}),
        (bonded(), {"server": "a stranger"}),
        (bonded(), {"pipeline": 1}),
        (bonded(), {"cuts": (4,)}),
        (bonded(), {"numerics": ()}),
        (bonded(committed=["server"]), {}),
        (bonded(convicted=frozenset(["trainer"])), {}),
        (bonded(current=None), {}),
    ],
)
def test_the_validators_word_makes_no_replica_of_seats_that_cannot_be_convicted(job, changes):
    assert is_bonded(bonded(), REPLICA)
    assert not is_bonded(job, replace(REPLICA, **changes))


def test_one_row_paid_beyond_the_owners_total_is_cheating():
    job = after(2, usage=1000)
    assert why_cheated(job, NOTICE, [200], 1, 0) is None
    assert "for 200 rows" in why_cheated(job, NOTICE, [199], 1, 0)


def test_a_validator_gets_a_few_windows_to_let_replicas_go():
    assert why_cheated(after(4), NOTICE, [0], wanted=0, since_round=2) is None
    assert "keeps paying" in why_cheated(after(5), NOTICE, [0], wanted=0, since_round=2)


def test_surplus_replicas_count_in_windows_that_are_not_in_a_row_and_under_any_verdict():
    job, surplus = after(5), replace(SERVICE.pipelines[0], index=1, trainers=("unpaid",))
    history = tuple(
        replace(each, pipelines=(*each.pipelines, surplus)) if each.round % 2 else each
        for each in job.history
    )
    assert why_cheated(replace(job, history=history[:4]), NOTICE, [0], 1, 0) is None
    assert "paying 2 replicas" in why_cheated(replace(job, history=history), NOTICE, [0], 1, 0)
