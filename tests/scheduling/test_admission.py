import pytest
from msgspec import structs

from benchmarks.byzantine.arena import wallet_of
from tdml.scheduling.admission import why_too_risky
from tests.scheduling.postings import terms_for

PANEL = [wallet_of(number).address for number in range(3)]
TRUSTED = frozenset(PANEL[:2])
TERMS = terms_for(
    bond=None,
    panel=tuple(PANEL),
    rounds=1000,
    pipelines=64,
    max_trainers=1,
    round_timeout=600,
    hire_timeout=600,
    appeal_window=3600,
)


def test_the_terms_that_the_client_draws_up_are_taken():
    assert why_too_risky(TERMS, TRUSTED) is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"appeal_window": 365 * 24 * 3600}, "the limit is 30 days"),
        ({"challenge_timeout": 1}, "to answer a challenge"),
        ({"panel": tuple(PANEL[1:])}, "no majority"),
        ({"appeal_window": 1}, "window too short"),
        ({"appeal_bond": 2**90}, "too dear"),
    ],
)
def test_terms_that_trap_a_bond_are_not(change, reason):
    assert reason in why_too_risky(structs.replace(TERMS, **change), TRUSTED)
