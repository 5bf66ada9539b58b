from types import SimpleNamespace

import pytest

from tdml.protocol.terms import Verdict
from tdml_node.runtime.resignations import may_release, why_kept_unpaid

VERDICTS = {
    "p": Verdict.ACCEPTED,
    "u": Verdict.UNVERIFIED,
    "a": Verdict.ABSENT,
    "-": Verdict.ABSENT,
}


def attempt(letter):
    """With "-", the seat did not commit."""
    outcome = SimpleNamespace(verdicts={"ann": VERDICTS[letter]})
    return SimpleNamespace(outcome=outcome, has_committed=lambda _: letter != "-")


@pytest.mark.parametrize(
    ("history", "resigns"),
    [
        ("puau", True),
        ("u-u-u", True),
        ("uu", False),
        ("uuup", False),
        ("upuu", False),
        ("p---", False),
    ],
)
def test_a_seat_resigns_when_its_commitments_go_unpaid(history, resigns):
    job = SimpleNamespace(work_of=lambda _: map(attempt, reversed(history)))
    assert bool(why_kept_unpaid(job, "ann")) == resigns


@pytest.mark.parametrize(
    "change",
    [
        {"left": {}},
        {"left": {"ann": 101}},
        {"released": {"ann"}},
        {"convicted": {"ann"}},
        {"audits_pending": True},
        {"open_appeals": [SimpleNamespace(subject="ann")]},
    ],
)
def test_a_bond_is_asked_back_only_when_the_contracts_would_give_it(change):
    free = {"left": {"ann": 100}, "released": (), "convicted": (), "audits_pending": False}
    free |= {"open_appeals": (), "terms": SimpleNamespace(appeal_window=10)}
    assert may_release(SimpleNamespace(**free), "ann", 111)
    assert not may_release(SimpleNamespace(**free | change), "ann", 111)
