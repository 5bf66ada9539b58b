import pytest

from tdml.core import JobError, JobWarning
from tdml.protocol.metadata import Notice, PrivacyOffer
from tdml_client.members import check_members
from tests.scheduling.postings import trainer

LIMITED = PrivacyOffer(3.0, 1e-5, {"visits": 2.0})


def notice(epsilon=None, delta=1e-5):
    rules = {"replay": "exact", "audit_rate": 0, "aggregator": "mean", "outer_momentum": 0}
    asked = {"dataset": "visits", "epsilon": epsilon, "delta": epsilon and delta}
    return Notice(name="", stages=1, memory_bytes=0, top_k=1, **rules, **asked)


def member(name, offer):
    return trainer(name, listed={"datasets": ("visits",), "privacy": offer})


@pytest.mark.parametrize(
    ("offer", "asked", "words"),
    [
        (LIMITED, notice(), "only jobs with an epsilon"),
        (LIMITED, notice(2.1), "'visits' has 2 left"),
        (LIMITED, notice(1.9, delta=1e-2), "'visits' has 2 left"),
        (PrivacyOffer(3.0, 1e-5), notice(0.5), "has 0 left"),
        (None, notice(1.0), r"tdml\[privacy\]"),
    ],
)
def test_a_job_that_no_member_would_take_is_refused_before_payment(offer, asked, words):
    with pytest.raises(JobError, match=f"{words}.*Nothing was paid"):
        check_members(asked, 1, [member("a", offer)], ())


@pytest.mark.filterwarnings("error")
def test_it_warns_only_if_too_few_of_the_allowed_members_would():
    nodes = [member("a", LIMITED), member("b", PrivacyOffer()), member("c", PrivacyOffer())]
    for asked in (notice(2.0), notice(2.1, delta=1e-9)):
        check_members(asked, 3, nodes, ())
    check_members(notice(), 2, nodes, ())
    with pytest.warns(JobWarning, match="2 pipelines, and 1 member"):
        check_members(notice(), 2, nodes, [each.address for each in nodes[:2]])
