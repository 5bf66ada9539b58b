import pytest

from tdml.protocol.state import PipelineState
from tdml.protocol.terms import MAX_PLAN_BYTES, Role
from tests.contracts.world import (
    ACCEPTED,
    ADDRESS,
    APPLIED,
    CLOSED,
    JOB,
    OPENED,
    POSTED,
    RESERVE,
    STAFFED,
    STAKE,
    WAGE,
    WITH_PANEL,
    addresses,
    by_address,
    only,
    refused,
)


def test_hiring_seats_applicants_and_locks_their_bonds(world):
    job = world.go_to(*STAFFED).job
    assert job.pipelines[0] == PipelineState(
        0, ADDRESS["s0"], False, addresses("t0", "t1"), (3000, 7000), b"plan 0"
    )
    assert job.applicants == by_address(spare_server=Role.SERVER, spare=Role.TRAINER)
    assert [world.node(name).locked for name in ("s0", "t1", "spare")] == [50_000, 50_000, 0]


def test_applicants_are_kept_in_order_and_can_withdraw_and_return(world):
    world.go_to(*POSTED)
    world.t1.apply(JOB)
    world.t0.apply(JOB)
    with refused("AlreadyInJob"):
        world.t1.apply(JOB)
    world.t1.withdraw_application(JOB)
    with refused("NotApplicant"):
        world.t1.withdraw_application(JOB)
    world.t1.apply(JOB)
    assert tuple(world.job.applicants) == addresses("t0", "t1")


def test_only_allowed_and_staked_outsiders_can_apply(world):
    world.post(panel=addresses("p0"), allow=addresses("client", "stranger", "p0", "p1", "t0"))
    world.t0.unstake(STAKE - world.job.seat_stake + 1)
    errors = {
        "client": "PartyToJob",
        "validator": "PartyToJob",
        "p0": "PartyToJob",
        "t1": "NotAllowed",
        "stranger": "NotRegistered",
        "p1": "WrongRole",
        "t0": "InsufficientStake",
    }
    for name, error in errors.items():
        with refused(error):
            world[name].apply(JOB)
    world.t0.stake(1)
    world.t0.apply(JOB)


def test_nobody_is_hired_before_the_validator_is_bonded_or_after_the_end(world):
    world.go_to(*POSTED).s0.apply(JOB)
    with refused("WrongStatus"):
        world.validator.hire_servers(JOB, [(0, ADDRESS["s0"])])
    world.go_to(*STAFFED).client.cancel(JOB)
    for late in (
        lambda: world.spare.apply(JOB),
        lambda: world.validator.hire_servers(JOB, [(0, ADDRESS["spare_server"])]),
        lambda: world.s1.staff(JOB, 1, addresses("t2", "spare"), [5000, 5000]),
        lambda: world.validator.dismiss(JOB, addresses("t0"), ""),
    ):
        with refused("WrongStatus"):
            late()


def test_bad_server_hires_are_refused(world):
    world.go_to(*APPLIED)
    with refused("NotValidator"):
        world.client.hire_servers(JOB, [(0, ADDRESS["s0"])])
    for error, hires in {
        "NoSuchPipeline": [(2, "s0")],
        "SeatTaken": [(0, "s0"), (0, "s1")],
        "NotApplicant": [(0, "s0"), (1, "s0")],
        "WrongRole": [(0, "t0")],
    }.items():
        with refused(error):
            world.validator.hire_servers(JOB, [(index, ADDRESS[name]) for index, name in hires])


@pytest.mark.parametrize(
    ("error", "trainers", "shares"),
    [
        ("BadLineUp", [], []),
        ("BadLineUp", ["t0", "spare"], [10_000]),
        ("BadLineUp", ["t0", "t1", "spare", "t2"], [2500] * 4),
        ("BadShares", ["t0", "spare"], [5000, 5001]),
        ("ListedTwice", ["t0", "t0"], [5000, 5000]),
        ("TrainerLeftOut", ["spare"], [10_000]),
        ("NotApplicant", ["t0", "spare", "t2"], [5000, 5000, 0]),
        ("NotApplicant", ["t0", "spare", "s0"], [5000, 5000, 0]),
        ("WrongRole", ["t0", "spare", "spare_server"], [5000, 5000, 0]),
    ],
)
def test_a_bad_line_up_is_refused(world, error, trainers, shares):
    world.go_to(*STAFFED, "dismiss")
    with refused(error):
        world.s0.staff(JOB, 0, addresses(*trainers), shares)


def test_only_its_server_staffs_a_pipeline(world):
    world.go_to(*STAFFED, "dismiss")
    with refused("NotServer"):
        world.s0.request_trainers(JOB, 1)
    with refused("NotServer"):
        world.s0.staff(JOB, 1, addresses("t2"), [10_000])
    with refused("TooLong"):
        world.s0.staff(JOB, 0, addresses("t0"), [10_000], bytes(MAX_PLAN_BYTES + 1))
    world.spare.unstake(STAKE)
    with refused("InsufficientStake") as caught:
        world.s0.staff(JOB, 0, addresses("t0", "spare"), [5000, 5000])
    assert caught.value.details["node"] == ADDRESS["spare"]


def test_a_reordered_line_up_is_paid_by_its_new_shares(world):
    world.go_to(*APPLIED).validator.hire_servers(JOB, [(0, ADDRESS["s0"])])
    world.s0.staff(JOB, 0, addresses("t0", "t1", "t2"), [3000, 3000, 4000])
    world.validator.dismiss(JOB, addresses("t2"), "")
    world.s0.request_trainers(JOB, 0)
    assert world.job.pipelines[0].requested
    world.s0.staff(JOB, 0, addresses("t1", "spare", "t0"), [1111, 2222, 6667])
    assert not world.job.pipelines[0].requested
    assert world.node("t0").locked == world.job.terms.bond
    world.play_round()
    wages, terms = world.job.attempts[0].wages, world.job.terms
    assert [wages[who] for who in addresses("s0", "t1", "spare", "t0")] == [
        terms.server_wage,
        *map(terms.trainer_wage, [1111, 2222, 6667]),
    ]


def test_a_share_that_a_line_up_leaves_unspent_joins_the_reserve_and_is_refunded(world):
    world.go_to(*STAFFED, "dismiss").s0.staff(JOB, 0, addresses("t0"), [4000])
    terms = world.job.terms
    wages = {name: WAGE[name] for name in ("s0", "s1", "t2")} | {"t0": terms.trainer_wage(4000)}
    unspent = terms.pipelines * terms.pipeline_wage - sum(wages.values())
    world.play_round()
    assert world.job.attempts[0].wages == by_address(**wages)
    assert world.job.reserve == RESERVE + unspent
    world.play_round()
    assert world.job.refund == RESERVE + 2 * unspent


def test_the_open_round_freezes_its_pipelines(world):
    world.go_to(*OPENED)
    with refused("PipelineBusy"):
        world.s0.staff(JOB, 0, addresses("t1", "t0"), [5000, 5000])
    with refused("PipelineBusy"):
        world.validator.dismiss(JOB, addresses("t0"), "")


def test_a_dismissed_node_that_never_worked_is_barred_and_gets_its_bond_back(world):
    world.go_to(*STAFFED)
    with refused("NotValidator"):
        world.s0.dismiss(JOB, addresses("t0"), "")
    world.validator.dismiss(JOB, addresses("t0", "spare", "t2"), "The probe did not match.")
    assert world.job.pipelines[0].trainers == (None, ADDRESS["t1"])
    assert world.job.barred == set(addresses("t0", "spare", "t2"))
    assert world.job.dismissals[1].reason == "The probe did not match."
    assert world.node("t0").locked == 0
    assert set(world.reader.read("summary", JOB)["members"]) == set(addresses("s0", "s1", "t1"))
    for name in ("t0", "spare"):
        with refused("Barred"):
            world[name].apply(JOB)
    with refused("NotInJob"):
        world.validator.dismiss(JOB, addresses("t0"), "")


def test_a_new_server_inherits_the_line_up_and_the_old_one_keeps_its_wage(world):
    world.go_to(*CLOSED).validator.dismiss(JOB, addresses("s0"), "Silent.")
    assert world.node("s0").locked == world.job.terms.bond
    world.validator.hire_servers(JOB, [(0, ADDRESS["spare_server"])])
    world.play_round()
    paid = [world.job.payouts[who] for who in addresses("s0", "spare_server", "t0")]
    assert paid == [WAGE["s0"], WAGE["s0"], 2 * WAGE["t0"]]
    assert world.job.attempts[0].pipelines[0].server == ADDRESS["s0"]


def test_the_validator_and_the_servers_can_say_why_a_job_waits(world):
    world.go_to(*STAFFED)
    world.validator.announce(JOB, "No servers.")
    world.s1.announce(JOB, "No trainer has 9 GiB.")
    for name in ("t0", "spare_server"):
        with refused("CannotAnnounce"):
            world[name].announce(JOB, "Hire me.")
    assert [(each.author, each.text) for each in world.job.announcements] == [
        (ADDRESS["validator"], "No servers."),
        (ADDRESS["s1"], "No trainer has 9 GiB."),
    ]


@only(2)
def test_a_seat_is_paid_what_it_asked_which_is_at_most_what_the_terms_offer(world):
    world.go_to(*ACCEPTED)
    for name, ask in (("s0", 1001), ("t0", 9008)):
        with refused("TermOutOfRange"):
            world[name].apply(JOB, ask)
    for name, ask in (("s0", 400), ("t0", 1000), ("t1", 9007)):
        world[name].apply(JOB, ask)
    world.validator.hire_servers(JOB, [(0, ADDRESS["s0"])])
    world.s0.staff(JOB, 0, addresses("t0", "t1"), [3000, 7000])
    world.play_round()
    assert world.job.history[0].wages == by_address(s0=400, t0=300, t1=WAGE["t1"])


@only(2)
def test_a_node_that_has_not_authorized_the_jobs_contract_is_never_bonded(world):
    world.go_to(*ACCEPTED).s0.apply(JOB)
    for name in ("s0", "s1"):
        world[name]._send("authorize", world.reader.address, False)
    with refused("NotAuthorized"):
        world.s1.apply(JOB)
    with refused("NotAuthorized"):
        world.validator.hire_servers(JOB, [(0, ADDRESS["s0"])])


@only(2)
def test_a_seat_resigns_between_rounds_and_its_bond_is_free_an_appeal_window_later(world):
    world.go_to(*CLOSED, **WITH_PANEL)
    with refused("BondHeld"):
        world.t2.release_bond(JOB)
    world.t2.resign(JOB)
    assert world.job.pipelines[1].trainers == (None,)
    world.chain.now = world.job.left[ADDRESS["t2"]] + world.job.terms.appeal_window
    with refused("TooEarly"):
        world.t2.release_bond(JOB)
    world.appeal("client", 1, "t2")
    with refused("AppealsOpen"):
        world.t2.release_bond(JOB)
    world.hear("upheld", "upheld", "upheld")
    world.stranger.release_bond(JOB, ADDRESS["t2"])
    assert (world.node("t2").locked, world.job.released) == (0, {ADDRESS["t2"]})
    world.check_ledger()
    assert world.settle().payouts[ADDRESS["t2"]] == WAGE["t2"]


@only(2)
def test_a_seat_that_resigns_in_a_round_leaves_at_its_close(world):
    world.go_to(*OPENED)
    for name in ("t0", "t1", "t2"):
        world[name].resign(JOB)
    assert len(world.job.seats) == len(WAGE)
    world.stranger.commit(JOB, [world.signed("t1"), world.signed("t2")])
    world.seal()
    world.close(t1="fraud")
    assert world.job.barred == set(addresses("t0", "t1", "t2"))
    world.chain.now += world.job.terms.appeal_window
    for name in ("t0", "t2"):
        world[name].release_bond(JOB)
    with refused("BondHeld"):
        world.t1.release_bond(JOB)


def test_a_settled_job_has_no_more_events(world):
    world.post()
    world.accept()
    world.t0.apply(JOB)
    world.client.cancel(JOB)
    if world.version > 1:
        with refused("WrongStatus"):
            world.t0.withdraw_application(JOB)
    assert world.job.settled
