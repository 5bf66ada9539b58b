"""Each way to lose a bond, on both versions of the contracts."""

import pytest

from tdml.protocol.summary.penalties import penalties_of, penalty_title, ruling_text
from tests.contracts.world import ADDRESS, JOB, NAME, SEALED, WITH_PANEL, shared_world


def appealed(appellant, *votes, subject=None, **verdicts):
    def play(world):
        world.close(**verdicts)
        world.appeal(appellant, subject=subject)
        world.hear(*votes)
        if world.job.open_appeals:
            world.pass_deadline(world.job.open_appeals[0].deadline)
            world.stranger.resolve(JOB, 1)

    return play


def equivocates(world):
    world.stranger.commit(JOB, [world.signed("t2", b"second")])


def misses_a_challenge(world):
    world.validator.challenge(JOB, ADDRESS["t2"], [0])
    world.pass_deadline(world.job.current.challenges[ADDRESS["t2"]].deadline)
    world.close(t2="fraud")


def equivocates_and_is_judged(world):
    equivocates(world)
    world.close(t2="fraud")


CONVICTED = {"validator": "conviction final"}
PAYS = {"validator": "damages final"}
CASES = {
    "unappealed": (lambda world: world.close(t2="fraud"), {"t2": "conviction final"}, {}),
    "upheld": (appealed("t2", "upheld", "upheld", t2="fraud"), {"t2": "conviction upheld"}, {}),
    "overturned": (
        appealed("t2", "overturned", "overturned", t2="fraud"),
        {"t2": "conviction overturned"} | CONVICTED,
        {},
    ),
    "unproven": (
        appealed("t2", "restored", "restored", t2="fraud"),
        {"t2": "conviction overturned"},
        CONVICTED,
    ),
    "silent panel": (appealed("t2", t2="fraud"), {"t2": "conviction lapsed"}, PAYS),
    "wage withheld": (appealed("t2", "restored", "restored", t2="unverified"), {}, PAYS),
    "found by the client": (
        appealed("client", "overturned", "overturned", subject="t2"),
        {"t2": "conviction final"},
        {},
    ),
    "false aggregate": (appealed("client", "overturned", "overturned"), CONVICTED, {}),
    "hidden evidence": (appealed("client", "restored", "restored"), {}, CONVICTED),
    "equivocation": (equivocates_and_is_judged, {"t2": "conviction final"}, {}),
    "missed challenge": (misses_a_challenge, {"t2": "conviction final"}, {}),
}
"""Each has its steps, the penalties once it is settled, and those that version 2 adds."""


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_whoever_loses_money_has_a_penalty_that_stands_and_nobody_else(case, version):
    play, expected, later = CASES[case]
    play(world := shared_world(version).go_to(*SEALED, **WITH_PANEL))
    convictions = [e for e in penalties_of(world.job) if e.stands and e.kind == "conviction"]
    job = world.settle()
    penalties = penalties_of(job)
    assert {NAME[each.address]: f"{each.kind} {each.standing}" for each in penalties} == (
        expected | (later if version > 1 else {})
    )
    assert {each.address: each.amount for each in penalties if each.stands} == job.slashed
    foretold = {each.address: each.amount for each in convictions}
    assert foretold == {address: job.slashed[address] for address in job.convicted}


@pytest.mark.parametrize("version", [1, 2])
def test_an_equivocation_is_a_penalty_before_any_verdict_with_its_own_transaction(version):
    equivocates(world := shared_world(version).go_to(*SEALED, **WITH_PANEL))
    (penalty,) = penalties_of(job := world.job)
    assert penalty.at.transaction == world.chain.logs[-1].transaction
    assert penalty_title(job, penalty) == "to be slashed"
    assert "no appeal can undo it" in ruling_text(job, penalty)
