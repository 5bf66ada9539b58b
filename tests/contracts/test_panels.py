"""Volunteers, the draw, and secret votes."""

import pytest

from tdml.chain.connection import ChainError
from tdml.protocol.terms import MAX_POOLS, Ruling
from tests.contracts.world import (
    ADDRESS,
    CLOSED,
    JOB,
    NAME,
    PANEL,
    PANEL_BOND,
    PANEL_FEE,
    POOL,
    REPORT,
    SALT,
    STAKE,
    WAGE,
    WITH_PANEL,
    WITH_POOL,
    WITH_STANDBY,
    addresses,
    only,
    refused,
)

pytestmark = only(2)

DRAWN = ("volunteer", *CLOSED)


def draw(world):
    world.go_to(*DRAWN, **WITH_POOL).appeal("client")
    world.stranger.resolve(JOB, 1)
    return [NAME[member] for member in world.job.appeals[0].panel]


def test_a_volunteer_is_admitted_and_bonded_until_it_leaves(world):
    with refused("NotAdmitted"):
        world.t0.volunteer([POOL])
    with refused("TermOutOfRange"):
        world.p0.volunteer([POOL] * (MAX_POOLS + 1))
    with refused("NotVolunteer"):
        world.p0.leave_panels()
    world.p0.volunteer([REPORT])
    world.p0.volunteer([POOL, REPORT])
    assert (world.node("p0").pools, world.node("p0").locked) == ((POOL, REPORT), PANEL_BOND)
    with refused("StillAdmitted"):
        world.stranger.leave_panels(ADDRESS["p0"])
    world.owner.revoke(ADDRESS["p0"])
    world.stranger.leave_panels(ADDRESS["p0"])
    assert (world.node("p0").pools, world.node("p0").locked) == ((), 0)


def test_a_pool_needs_three_admitted_volunteers_that_have_no_part_in_the_job(world):
    world.go_to("volunteer").owner.revoke(ADDRESS["p3"])
    world.p4.volunteer([REPORT])
    world.p2.leave_panels()
    with refused("TooFewVolunteers") as caught:
        world.post(**WITH_POOL, **WITH_STANDBY)
    assert caught.value.details["eligible"] == 2
    for wrong in (WITH_PANEL, {"appeal_bond": 3 * PANEL_FEE - 1}):
        with refused("TermOutOfRange"):
            world.post(**WITH_POOL, **wrong)
    world.post(**WITH_POOL)


def test_each_appeal_draws_its_own_three_from_those_that_volunteered_before_it(world):
    world.go_to(*DRAWN, **WITH_POOL).p4.leave_panels()
    for subject in (None, *WAGE):
        world.appeal("client", 1, subject)
    world.p4.volunteer([POOL])
    for appeal in world.job.appeals:
        assert appeal.panel == ()
        world.stranger.resolve(JOB, appeal.id)
    panels = {frozenset(appeal.panel) for appeal in world.job.appeals}
    assert {len(panel) for panel in panels} == {3}
    assert len(panels) > 1
    assert frozenset().union(*panels) <= set(addresses(*PANEL, "p3", "standby"))


def test_no_vote_is_revealed_until_all_are_committed_and_none_can_be_copied(world):
    first, second, third = (world[name] for name in draw(world))
    with refused("NotOnPanel"):
        world.validator.commit_vote(JOB, 1, Ruling.UPHELD, SALT)
    with pytest.raises(ChainError, match="secret votes"):
        first.vote(JOB, 1, Ruling.UPHELD)
    first.commit_vote(JOB, 1, Ruling.UPHELD, SALT)
    with refused("AlreadyVoted"):
        first.commit_vote(JOB, 1, Ruling.RESTORED, SALT)
    with refused("TooEarly"):
        first.reveal_vote(JOB, 1, Ruling.UPHELD, SALT)
    second._send("commitVote", JOB, 1, world.job.appeals[0].ballots[first.sender.address])
    third.commit_vote(JOB, 1, Ruling.UPHELD, SALT)
    for member, ruling in ((first, Ruling.RESTORED), (second, Ruling.UPHELD)):
        with refused("WrongBallot"):
            member.reveal_vote(JOB, 1, ruling, SALT)
    first.reveal_vote(JOB, 1, Ruling.UPHELD, SALT)
    with refused("AlreadyVoted"):
        first.reveal_vote(JOB, 1, Ruling.UPHELD, SALT)
    world.chain.now = world.job.appeals[0].deadline
    with refused("TooEarly"):
        world.stranger.resolve(JOB, 1)
    third.reveal_vote(JOB, 1, Ruling.UPHELD, SALT)
    with refused("TooLate"):
        second.reveal_vote(JOB, 1, Ruling.UPHELD, SALT)
    world.stranger.resolve(JOB, 1)
    assert world.job.appeals[0].ruling is Ruling.UPHELD
    with refused("AppealNotOpen"):
        world.stranger.resolve(JOB, 1)


def test_a_silent_member_is_drawn_no_more_and_keeps_its_bond_if_the_others_decide(world):
    silent = draw(world)[2]
    world.hear("upheld", "upheld")
    assert world.node(silent).pools == ()
    assert world.reader.funds(ADDRESS[silent]) == (STAKE, 0, 0)


def test_silence_that_stops_a_ruling_costs_the_bond_and_another_panel_is_drawn(world):
    names = draw(world)
    world[names[1]].leave_panels()
    assert world.node(names[1]).locked == PANEL_BOND
    world.hear("upheld")
    assert (world.job.appeals[0].ruling, world.job.appeals[0].panel) == (None, ())
    assert [world.node(name).stake for name in names] == [STAKE, *[STAKE - PANEL_BOND] * 2]
    world.check_ledger()
    world.hear("overturned", "overturned", "overturned")
    assert world.job.appeals[0].ruling is Ruling.OVERTURNED
    assert set(world.job.appeals[0].panel).isdisjoint(addresses(*names[1:]))


def test_after_two_silent_panels_the_appeal_is_dismissed(world):
    draw(world)
    world.hear()
    world.hear()
    assert world.job.appeals[0].ruling is Ruling.DISMISSED
    assert world.ledger.burnt == 6 * PANEL_BOND


def test_no_drawn_member_rules_alone(world):
    world.go_to(*DRAWN, **WITH_POOL)
    for name in ("p1", "p2", "p3", "p4", "standby"):
        world[name].leave_panels()
    world.appeal("client")
    world.hear("overturned")
    world.hear("overturned")
    assert world.job.appeals[0].panel == addresses("p0")
    assert (world.job.appeals[0].ruling, world.job.running) == (Ruling.DISMISSED, True)
