"""The judge, on members that run DP-SGD on unlike numbers of rows."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs

from benchmarks.byzantine.arena import Arena, Attempt
from benchmarks.privacy import Member
from tdml.modes.federated.noise_allowance import typical_noise
from tdml.modes.federated.private_round import PrivateRound
from tdml.privacy.calibration import make_plan
from tdml.protocol.terms import Verdict
from tdml.training.updates import Update
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.judging.arenas import findings, review_of
from tests.privacy.members import plan, seeded

BATCH, ROUNDS = 32, 4
OPTIMIZERS = {"SGD": {"lr": 0.1, "momentum": 0.9}, "Adam": {"lr": 0.01}}


@cache
def arena_for(members, optimizer="SGD", steps=5):
    model = small_model()
    return Arena(
        small_job(
            model,
            train="clinics",
            validation=blobs(400, seed=1),
            optimizer=getattr(torch.optim, optimizer)(model.parameters(), **OPTIMIZERS[optimizer]),
            pipelines=members,
            batch_size=BATCH,
            rounds=ROUNDS,
            steps_per_round=steps,
            epsilon=2,
            delta=1e-5,
        )
    )


def quick_plan(recipe, rows):
    """It spares the accountant's time."""
    return plan(rows, min(1, BATCH / rows), typical_noise(recipe, recipe.privacy, rows))


class Forged(PrivateRound):
    def __init__(self, task, random, forge):
        super().__init__(task, random=random)
        self._forge = forge

    @torch.no_grad()
    def write_update(self, blobs):
        for name, start in self.starting_tensors(skip={}):
            self.state[name].copy_(start + self._forge(self.state[name] - start))
        return super().write_update(blobs)


def attempts(arena, counts, rounds=1, *, seed=0, planned=quick_plan, forge=None, claim=None):
    """Each with its report. The first member hands in what `forge` makes of its change."""
    members = [Member(arena, n, blobs(rows, seed=10 + n)) for n, rows in enumerate(counts)]
    attempt, random = Attempt(arena, seed=seed), seeded(seed)
    torch.manual_seed(seed)
    for _ in range(rounds):
        for number, member in enumerate(members):
            own = planned(arena.spec.recipe, member.rows.rows)
            if forge and not number:
                task = member.task(attempt, structs.replace(own, rows=claim or own.rows))
                member.hand_in(attempt, Forged(task, random, forge))
            else:
                member.hand_in(attempt, PrivateRound(member.task(attempt, own), random=random))
        yield attempt, (report := attempt.judge())
        attempt = attempt.following(report)


def unpaid(attempt, report):
    found = enumerate(findings(attempt, report))
    return {n: each.suspicion for n, each in found if each.verdict is Verdict.UNVERIFIED}


def test_a_member_with_few_rows_is_no_suspect_for_its_noise(monkeypatch):
    def suspects():
        return [unpaid(*each) for each in attempts(arena_for(3), (50, 3000, 4000))]

    assert suspects() == [{}]
    monkeypatch.setattr("tdml.modes.federated.mode.typical_noise", lambda *_: 1.0)
    assert suspects()[0].keys() == {0}


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "counts",
    [(60,), (60, 8000), (60, 60, 60), (60, 60, 8000), (60, 500, 8000), (60, 500, 8000, 8000, 8000)],
    ids=str,
)
def test_honest_members_are_never_suspected(counts, optimizer):
    arena = arena_for(len(counts), optimizer, steps=10)
    for seed in range(2):
        for attempt, report in attempts(arena, counts, ROUNDS, seed=seed, planned=make_plan):
            assert (unpaid(attempt, report), report.advanced) == ({}, True)


FORGERIES = {
    "huge and aimed": lambda change: -300 * change,
    "huge and random": lambda change: 300 * change.std() * torch.randn_like(change),
    "not finite": lambda change: change * torch.nan,
}


@pytest.mark.parametrize(
    ("members", "forgery", "claim"),
    [(3, "huge and aimed", 1), (3, "huge and random", 1)]
    + [
        pytest.param(members, forgery, claim, marks=pytest.mark.exhaustive)
        for members in (1, 2, 4)
        for forgery in FORGERIES
        for claim in (1, 2000, 10**30)
    ],
)
def test_no_claim_of_noise_gets_a_huge_update_through(members, forgery, claim):
    arena, counts = arena_for(members), (2000,) * members
    [(attempt, report)] = attempts(arena, counts, forge=FORGERIES[forgery], claim=claim)
    assert unpaid(attempt, report).keys() == {0}
    assert 0 not in report.aggregated


@pytest.mark.exhaustive
def test_an_update_of_the_honest_size_that_points_the_wrong_way_is_suspect():
    [(attempt, report)] = attempts(arena_for(4), (4000,) * 4, forge=torch.neg)
    assert unpaid(attempt, report).keys() == {0}


@pytest.mark.exhaustive
def test_a_panel_comes_to_the_same_model():
    [(attempt, report)] = attempts(arena_for(3), (50, 3000, 4000))
    assert review_of(attempt, report).aggregate_flaw() is None


@pytest.mark.parametrize(
    ("claims", "weights"),
    [((100, 150, 10**30, -5, 120), (100, 150, 240, 1, 120)), ((40, 9000), (40, 9000))],
)
def test_weights_are_the_noised_counts(claims, weights):
    attempt = Attempt(arena_for(3))
    context = SimpleNamespace(spec=attempt.arena.spec, group=lambda n: [SimpleNamespace(address=n)])
    deliveries = {n: SimpleNamespace(update=Update({}, n, count=7)) for n in claims}
    found = attempt.context.mode.combiner_type(context, None).weights(deliveries, claims)
    assert tuple(found.values()) == weights


@pytest.mark.parametrize("steps", [1, 100, 100_000])
def test_claiming_fewer_rows_costs_more_weight_than_it_buys_noise(steps):
    recipe = structs.replace(arena_for(3).spec.recipe, steps_per_round=steps)
    counts = (2**power for power in range(54))
    influence = [rows * typical_noise(recipe, recipe.privacy, rows) for rows in counts]
    assert influence == sorted(influence)


@pytest.mark.exhaustive
@pytest.mark.parametrize("steps", [5, 500])
def test_the_estimate_of_unlike_noise_is_near_the_accountants(steps):
    recipe, counts = (
        structs.replace(arena_for(3).spec.recipe, steps_per_round=steps),
        (40, 400, 40_000),
    )
    true = [make_plan(recipe, rows).noise_multiplier for rows in counts]
    guessed = [typical_noise(recipe, recipe.privacy, rows) for rows in counts]
    for few, many in ((0, 1), (1, 2), (0, 2)):
        assert 0.9 < guessed[few] / guessed[many] / (true[few] / true[many]) < 2.5
