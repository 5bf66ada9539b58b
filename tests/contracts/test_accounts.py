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
    WITH_QUORUM,
    WITH_STANDBY,
    only,
)

TERMS = {"rounds": 3, "validator_bond": 110_000, "metered_bps": 4000} | WITH_QUORUM
UNPAID = [Verdict.UNVERIFIED, Verdict.ABSENT, Verdict.FRAUD]
SEEDS_IN_CI = 6


def close_a_round(world, draw):
    world.open()
    world.commit()
    if len(world.job.current.pipelines) > 1 and draw.random() < 0.4:
        world.leave_behind(draw.randrange(2))
    trainers = [NAME[s.address] for s in world.job.current.seats if s.role == "trainer"]
    possible = [*UNPAID, Verdict.OUTRANKED, *[Verdict.ACCEPTED] * 7]
    verdicts = {name: draw.choice(possible) for name in trainers}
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


def end_late_work(world, draw):
    (work,) = world.job.open_late
    if draw.random() < 0.2:
        world.pass_deadline(max(work.judge_deadline, world.chain.now))
        world.stranger.drop_late(JOB, work.pipelines[0].index)
    else:
        trainer = NAME[work.pipelines[0].trainers[0]]
        verdict = draw.choice([*UNPAID, *[Verdict.LATE] * 3])
        world.close_late(usage={trainer: draw.randrange(10_001)}, **{trainer: verdict})


def hear_an_appeal(world, draw):
    job, possible = world.job, []
    for attempt in (each for each in job.past_work if each.outcome):
        where = attempt.round, attempt.attempt
        possible += [("client", *where, None)] * (not attempt.late)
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
    if draw.random() < 0.7 and world.ready and not world.job.finishing:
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
    while world.job.running and (world.ready or world.job.open_late):
        moves = [close_a_round] * 5 * bool(world.ready and not world.job.finishing)
        moves += [end_late_work] * 3 * bool(world.job.open_late)
        draw.choice([*moves, hear_an_appeal, hear_an_appeal, lose_the_validator])(world, draw)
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
