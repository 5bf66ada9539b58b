import pytest

from tdml.chain.abi import NO_DIGEST, NOBODY
from tdml.chain.connection import ChainError
from tdml.protocol import terms as limits
from tdml.protocol.state import EndReason, JobStatus
from tests.contracts.world import (
    ACCEPTED,
    ADDRESS,
    CLOSED,
    FEE,
    JOB,
    OPENED,
    PANEL,
    POSTED,
    RESERVE,
    SEALED,
    STAFFED,
    STAKE,
    WAGE,
    addresses,
    by_address,
    make_terms,
    only,
    refused,
)


def test_a_whole_job_pays_everyone_and_frees_every_bond(world):
    world.go_to(*CLOSED).play_round(t2="outranked")
    job = world.job
    assert (job.status, job.end_reason) == (JobStatus.SETTLED, EndReason.COMPLETED)
    assert job.payouts == by_address(validator=1000, **{n: 2 * wage for n, wage in WAGE.items()})
    assert job.refund == RESERVE + 2  # One wei of dust a round.
    assert job.slashed == {}
    for name in ("validator", *WAGE):
        assert world.reader.funds(ADDRESS[name]) == (STAKE, 0, job.payouts[ADDRESS[name]])
    assert world.reader.funds(ADDRESS["client"]).balance == job.refund


def test_the_posted_terms_come_back_whole(world):
    changes = {"panel": addresses(*PANEL), "allow": addresses("t0"), "servers_commit": True}
    assert [world.post()[0], world.post(**changes)[0]] == [1, 2]
    job = world.ledger.jobs[2]
    assert (job.terms, job.notice, job.reserve) == (make_terms(**changes), b"notice", RESERVE)
    for name, value in world.reader.read("terms", 2).items():
        assert getattr(job.terms, name) == (None if value in (NOBODY, NO_DIGEST) else value)


@pytest.mark.parametrize(
    ("term", "value"),
    [
        ("rounds", 0),
        ("rounds", 2**24),
        ("pipelines", 0),
        ("pipelines", limits.MAX_PIPELINES + 1),
        ("max_trainers", 0),
        ("max_trainers", limits.MAX_TRAINERS + 1),
        ("server_share_bps", limits.BPS + 1),
        ("max_attempts", 0),
        ("hire_timeout", 0),
        ("round_timeout", limits.MAX_TIMEOUT_SECONDS + 1),
        ("judge_timeout", 0),
        ("challenge_timeout", 0),
        ("appeal_window", 0),
        ("hearing_timeout", 0),
        ("panel", addresses("p0") * (limits.MAX_PANEL + 1)),
        ("allow", addresses("t0") * (limits.MAX_ALLOW + 1)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_term_out_of_range_is_named(world, term, value):
    with refused("TermOutOfRange") as caught:
        world.post(**{"panel": addresses("p0"), term: value})
    assert caught.value.details["term"] == term


def test_a_job_needs_admitted_judges_and_a_budget(world):
    with refused("BudgetTooSmall"):
        world.post(reserve=-1)
    with pytest.raises(ChainError, match="TermOutOfRange" if world.version == 1 else "Cannot send"):
        world.post(reserve=2**96)
    with refused("TooLong"):
        world.client.post(make_terms(), 10**6, bytes(limits.MAX_NOTICE_BYTES + 1))
    world.owner.admit(ADDRESS["t0"])
    for changes in ({"validator": ADDRESS["t0"]}, {"panel": addresses("stranger")}):
        with refused("NotAdmitted"):
            world.post(**changes)
    for panel in (["validator"], ["client"], ["p0", "p1", "p0"]):
        with refused("BadPanel"):
            world.post(panel=addresses(*panel))
    with refused("NoSuchJob"):
        world.validator.accept(JOB)


def test_only_the_named_parties_start_or_end_a_job(world):
    world.go_to(*POSTED)
    with refused("NotValidator"):
        world.p0.accept(JOB)
    with refused("NotValidator"):
        world.client.decline(JOB, "")
    with refused("NotValidator"):
        world.client.abandon(JOB, "")
    with refused("NotClient"):
        world.validator.cancel(JOB)
    world.accept()
    with refused("WrongStatus"):
        world.accept()
    with refused("WrongStatus"):
        world.validator.decline(JOB, "")
    with refused("WrongStatus"):
        world.stranger.settle(JOB)


def test_a_validator_without_the_bond_cannot_accept(world):
    world.post(validator_bond=STAKE + 1)
    with refused("InsufficientStake"):
        world.accept()


def test_a_declined_job_is_refunded_at_once_even_with_a_panel(world):
    world.post(panel=addresses(*PANEL))
    world.validator.decline(JOB, "é" * 600)
    job = world.job
    assert (job.end_reason, job.end_note) == (EndReason.DECLINED, "é" * 256)
    assert (job.status, job.refund) == (JobStatus.SETTLED, job.budget)


@pytest.mark.parametrize("steps", [POSTED, ACCEPTED, STAFFED, OPENED], ids=lambda steps: steps[-1])
def test_a_job_that_stalls_before_any_work_is_refunded_in_full(world, steps):
    world.go_to(*steps)
    world.chain.now = world.job.deadline
    with refused("TooEarly"):
        world.stranger.wind_up(JOB)
    world.pass_deadline()
    world.stranger.wind_up(JOB)
    assert (world.job.end_reason, world.job.refund) == (EndReason.EXPIRED, world.job.budget)
    assert not any(node.locked for node in world.ledger.nodes.values())


@only(1)
@pytest.mark.parametrize("reason", ["cancelled", "abandoned", "expired"])
def test_walking_away_from_committed_work_still_pays_for_it(world, reason):
    world.go_to(*SEALED).pass_deadline()
    endings = {
        "cancelled": lambda: world.client.cancel(JOB),
        "abandoned": lambda: world.validator.abandon(JOB, "The disk is full."),
        "expired": lambda: world.stranger.wind_up(JOB),
    }
    endings[reason]()
    job = world.job
    assert job.end_reason == reason
    assert job.payouts == job.attempts[-1].wages == by_address(**WAGE)
    assert job.attempts[-1].outcome is None
    for end_again in endings.values():
        with refused("WrongStatus"):
            end_again()


@only(1)
def test_a_cancelled_round_pays_no_idler_and_still_slashes_an_equivocator(world):
    world.go_to(*OPENED)
    world.stranger.commit(JOB, [world.signed("t0"), world.signed("t2"), world.signed("t2", b"2")])
    world.client.cancel(JOB)
    assert world.job.payouts == by_address(t0=WAGE["t0"])
    assert world.job.slashed == by_address(t2=world.job.terms.bond)


@only(2)
def test_a_validators_bond_covers_all_that_it_can_award(world):
    least = make_terms().min_budget
    with refused("TermOutOfRange"):
        world.post(validator_bond=least - 1)
    world.go_to(*SEALED, validator_bond=least).close(advance=False)
    assert world.job.end_reason is EndReason.OUT_OF_RESERVE


@only(2)
@pytest.mark.parametrize(("reason", "fees"), [("expired", {}), ("abandoned", {"validator": FEE})])
def test_an_attempt_that_is_never_closed_is_paid_from_the_validators_bond(world, reason, fees):
    world.go_to(*CLOSED, "open", "commit")
    if reason == "expired":
        world.pass_deadline()
        world.stranger.wind_up(JOB)
    else:
        world.validator.challenge(JOB, ADDRESS["t2"], [0])
        world.validator.drop_job(JOB, "The disk failed.")
    job = world.job
    assert (job.end_reason, job.payouts) == (reason, by_address(**WAGE, **fees))
    assert job.compensation == job.history[1].compensation == by_address(**WAGE)
    assert job.slashed == by_address(validator=sum(WAGE.values()))


@only(2)
def test_a_validator_that_abandons_committed_work_judges_it_first(world):
    world.go_to(*OPENED).s1.commit(JOB, [world.signed("t2")])
    world.validator.abandon(JOB, "The disk is full.")
    world.client.cancel(JOB)
    world.validator.seal_round(JOB)
    world.close(advance=False)
    job = world.job
    assert (job.end_reason, job.end_note) == (EndReason.ABANDONED, "The disk is full.")
    assert job.payouts == by_address(validator=FEE, s1=WAGE["s1"], t2=WAGE["t2"])
