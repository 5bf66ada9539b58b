from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdml.core import JobError
from tdml.graph.planning.plan import split_shares
from tdml.proof.schemes import ROLLBACK_ROUNDS, scheme_named
from tdml.protocol.terms import BPS, MAX_PANEL, MAX_PIPELINES, MAX_TRAINERS
from tdml.scheduling.pricing import Pricing, Wages
from tests.scheduling.postings import ETHER, terms_for

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
budgets = st.integers(10**12, 10**27)
rounds = st.integers(1, 10_000)
pipelines = st.integers(1, MAX_PIPELINES)
rates = st.integers(1, 1000).map(lambda thousandths: thousandths / 1000)
weights = st.lists(st.integers(1, 10**15), min_size=1, max_size=MAX_TRAINERS)


def price(budget, rounds, pipelines, audit_rate, bond):
    return terms_for(budget, rounds=rounds, pipelines=pipelines, audit_rate=audit_rate, bond=bond)


def test_a_worked_example():
    terms = price(20 * ETHER, rounds=18, pipelines=9, audit_rate=0.1, bond=None)
    assert (terms.validator_fee, terms.pipeline_wage) == (ETHER // 10, ETHER // 10)
    assert terms.bond == ETHER
    assert (terms.server_wage, terms.trainer_wage(BPS // 2)) == (5 * 10**15, 475 * 10**14)


@seeded
@given(budgets, rounds, pipelines, rates)
def test_the_budget_covers_every_round_a_retry_and_two_hearings(budget, rounds, pipelines, rate):
    terms = price(budget, rounds, pipelines, rate, None)
    assert budget - terms.min_budget >= terms.round_cost + 2 * MAX_PANEL * terms.panel_fee


@seeded
@given(budgets, rounds, pipelines, rates)
def test_the_default_bond_is_the_least_that_makes_cheating_a_loss(budget, rounds, pipelines, rate):
    terms, chance = price(budget, rounds, pipelines, rate, None), Fraction(round(rate * 1000), 1000)
    assert (terms.bond - 1) * chance < terms.pipeline_wage <= terms.bond * chance
    assert terms.validator_bond >= max(terms.bond, rounds * terms.validator_fee)


@seeded
@given(budgets, weights)
def test_a_pipelines_seats_share_its_wage_to_within_a_wei_each(budget, weights):
    terms, shares = price(budget, 2, 1, 0.1, None), split_shares(weights)
    assert sum(shares) == BPS
    for share, weight in zip(shares, weights, strict=True):
        assert share >= 1 and abs(share - BPS * weight / sum(weights)) <= len(weights)
    paid = terms.server_wage + sum(map(terms.trainer_wage, shares))
    assert 0 <= terms.pipeline_wage - paid < len(shares)


def test_a_chosen_bond_stands_and_an_unaudited_job_still_has_one():
    assert price(ETHER, 2, 2, 0.1, 0).bond == 0
    unaudited = price(ETHER, 2, 2, 0, None)
    assert unaudited.bond == 100 * unaudited.pipeline_wage


def test_a_budget_of_a_few_wei_is_refused_with_the_likely_cause():
    with pytest.raises(JobError, match="A bare number is wei"):
        price(5, 10, 4, 0.1, None)


@seeded
@given(st.integers(0, 10**24), st.integers(0, 10**24), rounds, pipelines, rates)
def test_terms_cover_the_asks_a_rollback_and_all_that_can_be_awarded(
    trainers, server, rounds, pipelines, rate
):
    draft, wages = terms_for(rounds=rounds, pipelines=pipelines), Wages(trainers, server, 10**9)
    money = {"budget": 10**40, "audit_rate": rate, "bond": None, "contracts_version": 2}
    terms = Pricing(draft=draft, retries=3, **money).paying(wages)
    assert terms.server_wage >= server and terms.trainer_wage(BPS) >= trainers
    assert terms.pipeline_wage <= (trainers + server) * 1.0002 + 1
    undone = (ROLLBACK_ROUNDS + 1) * terms.round_cost
    assert (terms.bond - undone) * Fraction(str(rate)) >= terms.pipeline_wage
    assert terms.validator_bond >= terms.min_budget + 3 * terms.round_cost + undone


@seeded
@given(budgets, rounds, pipelines, rates | st.sampled_from([1e-5, 1e-3]))
def test_where_whole_rounds_are_drawn_doing_no_work_is_a_loss_even_in_the_last(
    budget, rounds, pipelines, rate
):
    """The cheat is new, so it has no wages to lose, and one seat's bond backs all the stages."""
    draft, chance = terms_for(rounds=rounds, pipelines=pipelines), Fraction(str(rate))
    money = {"budget": budget, "audit_rate": rate, "bond": None, "contracts_version": 2}
    terms = Pricing(draft=draft, audit="rounds", **money).dividing()

    def gain(bond):
        return (1 - chance) * terms.pipeline_wage - chance * bond

    least = scheme_named("rounds").least_bond(terms.pipeline_wage, rate)
    assert terms.bond >= least and gain(terms.bond) < 0
    assert rate == 1 or gain(least) < 0 <= gain(least - 1)
    usual_depth = min(1 / chance, 20, rounds - 1)
    assert terms.bond >= (usual_depth + 1) * terms.round_cost


def test_at_a_rate_of_0_whole_rounds_have_the_bond_of_a_small_rate_and_need_none():
    draft = terms_for(rounds=100)
    money = {"budget": ETHER, "bond": None, "contracts_version": 2, "audit": "rounds"}
    none, few = (Pricing(draft=draft, audit_rate=rate, **money).dividing() for rate in (0, 0.01))
    assert none.bond == few.bond and scheme_named("rounds").least_bond(ETHER, 0) == 0
