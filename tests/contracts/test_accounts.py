"""What `verify` works out from verdicts and rulings is what the contracts pay, to the wei."""

import random

import pytest

from tdml.protocol.accounts import Accounts
from tdml.protocol.settlement import accounts_due, discredited, good_attempts, good_model
from tdml.protocol.terms import Ruling, Verdict
from tests.contracts.world import (
    CLOSED,
    JOB,
    NAME,
    STAFFED,
    WITH_PANEL,
    WITH_STANDBY,
    only,
)

TERMS = {"rounds": 3, "validator_bond": 110_000, "late_share_bps": 5000, "metered_bps": 4000}
SEEDS_IN_CI = 6


def close_a_round(world, draw):
    world.open()
    world.commit()
    trainers = [NAME[s.address] for s in world.job.current.seats if s.role == "trainer"]
    verdicts = {name: draw.choice([*Verdict, *[Verdict.ACCEPTED] * 5]) for name in trainers}
    last = world.job.completion_of(world.job.rounds_done)
    forgers = [
        name
        for name in trainers
        if verdicts[name] is Verdict.FRAUD and last and name in map(NAME.get, last.outcome.verdicts)
    ]
    rollback = (world.job.rounds_done, forgers[0]) if forgers else None
    usage = {trainers[0]: draw.randrange(10_001)}
    advance = not rollback and draw.random() < 0.8
    world.close(advance, rollback=rollback, audited=draw.random() < 0.8, usage=usage, **verdicts)


def hear_an_appeal(world, draw):
    job, possible = world.job, []
    for attempt in (each for each in job.history if each.outcome):
        where = attempt.round, attempt.attempt
        possible.append(("client", *where, None))
        for seat, verdict in attempt.outcome.verdicts.items():
            possible += [("client", *where, seat)] * verdict.paid
            possible += [(NAME[seat], *where, seat)] * 4 * (not verdict.paid)
    filed = {(NAME[a.appellant], a.round, a.attempt, a.subject) for a in job.appeals}
    if possible := [each for each in possible if each not in filed]:
        appellant, *disputed = draw.choice(possible)
        world[appellant].appeal(JOB, *disputed)
        usual = draw.choice(list(Ruling))
        world.hear(usual, usual, draw.choice(list(Ruling)))


def lose_the_validator(world, draw):
    if draw.random() < 0.7:
        world.open()
        world.commit()
    world.pass_deadline(world.job.wind_up_deadline)
    if world.job.standby:
        world.standby.take_over(JOB)
    else:
        world.stranger.wind_up(JOB)


@only(2)
@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=pytest.mark.exhaustive) if n >= SEEDS_IN_CI else n for n in range(60)],
)
def test_a_job_played_at_random_is_paid_as_its_accounts_say(world, seed):
    draw = random.Random(seed)
    world.go_to(*STAFFED, **TERMS | WITH_PANEL | (WITH_STANDBY if seed % 2 else {}))
    close_a_round(world, draw)
    while world.job.running and any(each.staffed for each in world.job.pipelines):
        moves = [close_a_round] * 5 + [hear_an_appeal] * 2 + [lose_the_validator]
        draw.choice(moves)(world, draw)
    if world.job.running:
        world.acting_validator.abandon(JOB, "")
    hear_an_appeal(world, draw)
    if world.job.rounds_done and draw.random() < 0.3:
        world.client.demand_model(JOB)
        world.hear(*[draw.choice(list(Ruling))] * 3)
    job = world.settle()
    assert accounts_due(job) == Accounts(job.payouts, job.compensation, job.slashed, job.refund)


@pytest.mark.parametrize("ruling", ["restored", "overturned"])
def test_only_proof_discredits_a_model_on_version_2(world, ruling):
    world.go_to(*CLOSED, **WITH_PANEL)
    world.appeal("client")
    world.hear(ruling, ruling, *[ruling] * (world.version > 1))
    job, fell = world.job, ruling == "overturned" or world.version == 1
    assert (discredited(job) is not None, len(good_attempts(job))) == (fell, 1 - fell)
    assert good_model(job) == (job.terms.model if fell else job.model)
