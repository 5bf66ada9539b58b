from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import wallet_of
from tdml.protocol.metadata import ListedProfile, Notice, Workload
from tdml.protocol.state import PipelineState
from tdml.scheduling.admission import Admission, why_too_risky
from tdml.scheduling.asks import NO_WORK
from tdml.scheduling.floors import NO_FLOORS, Floors
from tdml.scheduling.panels import can_draw, pool_of
from tdml_node.runtime.node_terms import NodeTerms
from tests.scheduling.postings import (
    ETHER,
    POOL,
    PROFILE,
    by_address,
    job_for,
    priced,
    server,
    terms_for,
    trainer,
    validator,
)

DAY = 24 * 3600
JUDGES = [validator(name) for name in ("validator", 0, 1, 2)]
PANEL = tuple(node.address for node in JUDGES[1:])
TRUSTS = {"trusted_panel": PANEL[:2]}
NOTICE = Notice(
    name="job",
    stages=1,
    memory_bytes=1000,
    replay="exact",
    audit_rate=0.1,
    aggregator="mean",
    top_k=1,
    outer_momentum=0,
    execution_version=2,
    work=NO_WORK,
    gas_price=10**9,
)
BUDGET = ETHER // 7
DRAWN = terms_for(BUDGET, bond=ETHER // 10, panel_pool=POOL)
NAMED, NONE = (terms_for(BUDGET, bond=ETHER // 10, panel=panel) for panel in (PANEL, ()))
CARD = ListedProfile(PROFILE.build, "cuda H100", PROFILE.instructions)


def why_not(
    node, terms=DRAWN, judges=JUDGES, notice=NOTICE, version=2, floors=NO_FLOORS, **changes
):
    job = job_for(notice, [PipelineState(0)], [], terms=terms, contracts_version=version, **changes)
    return Admission(job, notice, by_address(*judges, node), floors).why_not(node)


def every_role(**changes):
    return [
        make(name, stake=9 * ETHER, **changes)
        for make, name in ((trainer, "ann"), (server, "bob"), (validator, "validator"))
    ]


def test_the_terms_that_the_released_client_draws_up_are_taken():
    usual = {"round_timeout": 600, "hire_timeout": 600, "appeal_window": 3600, "bond": None}
    assert why_too_risky(terms_for(rounds=1000, pipelines=64, **usual)) is None
    terms = terms_for(rounds=10, pipelines=4, max_trainers=1, panel=PANEL, **usual)
    unstated = replace(NOTICE, execution_version=1, work=None)
    for node in every_role(listed=TRUSTS):
        assert why_not(node, terms, notice=unstated, version=1) is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"appeal_window": 365 * DAY}, "the limit is 30 days"),
        ({"challenge_timeout": 1}, "to answer a challenge"),
        ({"rounds": 2**24 - 1}, "can lock a bond for 11,650 days"),
        ({"panel": PANEL[1:]}, "no majority"),
        ({"appeal_window": 1}, "window is too short"),
        ({"appeal_bond": 2**90}, "too dear"),
    ],
)
def test_terms_that_trap_a_bond_are_not(change, reason):
    assert reason in why_not(trainer("ann", listed=TRUSTS), replace(NAMED, **change), version=1)


def test_a_seat_that_can_resign_is_not_bound_by_the_number_of_rounds():
    assert why_too_risky(replace(DRAWN, rounds=2**24 - 1), 2) is None
    long = dict.fromkeys(
        ("hearing_timeout", "judge_timeout", "appeal_window", "hire_timeout"), 29 * DAY
    )
    assert "can lock a bond" in why_too_risky(replace(DRAWN, **long), 2)


@pytest.mark.parametrize("version", [1, 2])
def test_default_nodes_do_not_work_for_nothing(version):
    free = replace(NONE, pipeline_wage=0, validator_fee=0)
    for notice in (NOTICE, replace(NOTICE, work=None, gas_price=None)):
        for node in every_role():
            assert " 0 ether" in why_not(node, free, JUDGES[:1], notice, version)


def test_the_ask_counts_work_gas_and_the_time_that_the_bond_is_locked():
    def ask(terms=DRAWN, **changes):
        notice, node = replace(NOTICE, **changes), trainer("ann")
        return Admission(job_for(notice, [PipelineState(0)], [], terms=terms), notice, {}).ask(node)

    petaflop = replace(NO_WORK, trainers=Workload(flops=10**15))
    assert ask(work=petaflop) - ask() == ETHER // 1000
    assert ask(work=replace(NO_WORK, trainers=Workload(bytes=10**9))) > ask()
    assert ask(gas_price=2 * 10**9) - ask() == 160_000 * 10**9 // DRAWN.rounds
    stake, slow = DRAWN.bond + DRAWN.appeal_bond, replace(DRAWN, round_timeout=60 + 365 * DAY)
    assert ask(slow) - ask() == pytest.approx(stake // 10, abs=1)


@pytest.mark.parametrize(
    ("node", "changes", "why"),
    [
        (trainer("ann"), {"barred": frozenset([wallet_of("ann").address])}, "barred"),
        (trainer("ann"), {"client": wallet_of("ann").address}, "barred"),
        (trainer("ann"), {"terms": replace(DRAWN, allow=PANEL)}, "allow list"),
        (trainer("ann", stake=DRAWN.bond), {}, "free stake"),  # an appeal's bond is locked too
        (trainer("ann", locked=ETHER), {}, "free stake"),
        (trainer("ann", memory_bytes=100), {}, "memory"),
        (trainer("ann", listing=b"\xff"), {}, "cannot be read"),
        (trainer("ann", versions=(1,)), {}, "needs an upgrade"),
        (trainer("ann", listed={"profiles": (CARD,)}), {}, "Exact replay is impossible"),
        (trainer("ann", listed=priced(10**4)), {}, "--price"),
        (trainer("ann", listed=priced(10**3000)), {}, "--price"),
        (
            trainer("ann", listed=priced(min_wage=ETHER, any_budget=True)),
            {},
            "--min-wage of 1 ether",
        ),
        (
            trainer("ann", stake=10**6 * ETHER),
            {"terms": replace(DRAWN, bond=10**4 * ETHER)},
            "10,000 times",
        ),
    ],
)
def test_a_node_that_stays_out_has_the_true_reason(node, changes, why):
    assert why in why_not(node, **changes)


@pytest.mark.parametrize("terms", [NAMED, NONE], ids=["named", "none"])
def test_a_panel_of_the_clients_choosing_is_taken_only_where_none_can_be_drawn(terms):
    for node in every_role():
        assert why_not(node) is None
        assert "only one that is drawn" in why_not(node, terms)
        assert why_not(node, terms, version=1) is None
        assert why_not(node, terms, [*JUDGES[:3], validator(2, pools=(), admitted=False)]) is None
    for node in every_role(listed={"any_panel": True}):
        assert why_not(node, terms) is None
    for node in every_role(listed=TRUSTS):
        assert why_not(node) is None
        assert (why_not(node, terms) is None) == (terms is NAMED)


def test_a_trusted_panel_binds_a_drawn_one_too():
    crowded = [*JUDGES, validator(3)]
    for node in every_role(listed=TRUSTS):
        assert "no majority from its --trusted-panel" in why_not(node, judges=crowded)
        assert why_not(node, NAMED, crowded) is None


def test_volunteers_are_counted_over_the_deployment_and_not_for_the_job():
    ann, odd = trainer("ann"), validator("validator", pools=(), listed={"profiles": (CARD,)})
    screened = replace(NOTICE, replay="screen")
    assert "drawn" in why_not(ann, NONE, [odd, *JUDGES[1:], validator(3)], screened)
    assert "drawn" in why_not(ann, replace(NONE, standby=PANEL[0]))
    assert "drawn" in why_not(ann, NONE, client=PANEL[0])
    assert "only 2 volunteers" in why_not(ann, replace(DRAWN, standby=PANEL[0]))
    # Three volunteers can hear the jobs of a fourth validator, and not each other's.
    assert not can_draw(by_address(*JUDGES[1:]))
    assert can_draw(by_address(*JUDGES[1:], validator("fourth", pools=())))


def test_friends_cannot_keep_a_pool_of_their_own():
    ann, own = trainer("ann"), "77" * 32
    friends = [validator(n, pools=(POOL, own)) for n in ("validator", 0, 1, 2)]
    assert "not its validator's" in why_not(ann, replace(DRAWN, panel_pool=own), friends)

    own, screened = pool_of(2, CARD), replace(NOTICE, replay="screen")
    friends = [
        validator(n, pools=(own,), listed={"profiles": (CARD,)}) for n in ("validator", 0, 1, 2)
    ]
    everyone, terms = [*friends, *map(validator, range(3, 12))], replace(DRAWN, panel_pool=own)
    assert "3 of 13 volunteers" in why_not(ann, terms, everyone, screened)
    assert "3 of 13 volunteers" in why_not(server("bob"), terms, everyone)
    assert why_not(server("bob", listed=TRUSTS), terms, everyone) is None
    assert why_not(trainer("ann", listed={"profiles": (CARD,)}), terms, everyone) is None


@pytest.mark.parametrize(
    ("change", "work", "reason"),
    [
        ({"panel_fee": 1}, NO_WORK, "its members ask"),
        ({}, replace(NO_WORK, hearing=Workload(flops=10**17)), "its members ask"),
        ({"panel_fee": 2 * ETHER, "appeal_bond": 6 * ETHER}, NO_WORK, "too dear"),
        ({"hearing_timeout": 59}, NO_WORK, "a hearing has 59 s"),
        (
            {"panel_fee": 10**15},
            replace(NO_WORK, hearing=Workload(flops=10**14)),
            "needs 101,800 s",
        ),
        (
            {"panel_fee": 10**15, "hearing_timeout": 20_000},
            replace(NO_WORK, hearing=Workload(flops=10**14)),
            "a hearing has 20,000 s",
        ),
    ],
)
def test_a_drawn_panel_must_be_able_to_hear_an_appeal(change, work, reason):
    for node in every_role():
        assert reason in why_not(node, replace(DRAWN, **change), notice=replace(NOTICE, work=work))


def test_one_dear_volunteer_stops_no_job():
    assert why_not(trainer("ann"), judges=[*JUDGES[:3], validator(2, listed=priced(10**6))]) is None


def test_a_standby_must_be_able_to_take_over():
    def standby(**listed):
        node = validator("standby", stake=9 * ETHER, listed=listed)
        return why_not(node, terms_for(BUDGET, bond=None, panel_pool=POOL, standby=node.address))

    assert standby() is None
    assert "Exact replay is impossible" in standby(profiles=(CARD,))


def holders_say(notice=NOTICE, judges=JUDGES, **changes):
    """The validator's reason, and the standby's."""
    nodes = [validator(name, stake=9 * ETHER) for name in ("validator", "standby")]
    terms = terms_for(BUDGET, bond=ETHER // 10, panel_pool=POOL, standby=nodes[1].address)
    return [why_not(node, replace(terms, **changes), judges, notice) for node in nodes]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"round_timeout": DAY, "hearing_timeout": DAY}, "seats can use up 345,600 s"),
        ({"challenge_timeout": DAY}, "seats can use up 345,600 s"),
        ({"max_attempts": 255}, "the limit is 16"),
        ({"pipeline_wage": 4 * ETHER}, "a round's pay is 4.0"),
        ({"standby_fee": 4 * ETHER}, "a round's pay is 4.0"),
        ({"validator_fee": 4 * ETHER}, "a round's pay is 4.0"),
        ({"validator_bond": 8 * ETHER}, "the validator's bond is 8 ether"),
        ({"panel_fee": ETHER // 10, "appeal_bond": ETHER // 5}, "a vote's fee is 0.1 ether"),
    ],
)
def test_a_client_cannot_set_a_validators_bond_up_for_seats_of_its_own(change, reason):
    assert holders_say() == [None, None]
    assert [reason in each for each in holders_say(**change)] == [True, True]


@pytest.mark.parametrize("whose", ["validator", "trainers"])
def test_a_validator_wants_time_for_the_drawn_audits_and_for_suspects(whose):
    notice = replace(NOTICE, work=replace(NO_WORK, **{whose: Workload(flops=10**13)}))
    assert all("its audits need" in each for each in holders_say(notice))
    assert holders_say(notice, judge_timeout=DAY) == [None, None]


def test_a_validator_wants_a_panel_with_the_memory_to_confirm_a_conviction():
    def pool(small, size):
        memory = [2**20] * small + [2**34] * (size - small)
        return [JUDGES[0], *(validator(n, memory_bytes=each) for n, each in enumerate(memory))]

    notice = replace(NOTICE, work=replace(NO_WORK, whole_memory_bytes=2**21))
    for small, size in ((2, 3), (2, 9), (3, 20)):
        assert all(f"{small} of the {size}" in s for s in holders_say(notice, pool(small, size)))
    assert holders_say(notice, pool(1, 3)) == holders_say(notice, pool(2, 20)) == [None, None]
    in_two = replace(notice, stages=2)
    assert holders_say(in_two, pool(3, 3)) == [None, None]


def test_a_seat_counts_only_the_part_of_a_wage_that_is_not_metered():
    for node in every_role()[:2]:
        assert "is metered" in why_not(node, replace(DRAWN, metered_bps=10_000))
        assert "and it asks" in why_not(node, replace(DRAWN, bond=0, metered_bps=9_990))

    def ask(metered_bps):
        job = job_for(NOTICE, [PipelineState(0)], [], terms=replace(DRAWN, metered_bps=metered_bps))
        return Admission(job, NOTICE, {}).ask(trainer("ann"))

    assert ask(5000) == 2 * ask(0)


def test_no_node_takes_a_training_job_whose_closes_are_held_back():
    for node in every_role():
        assert "keeps closes 1 s apart" in why_not(node, replace(DRAWN, round_interval=1))


@pytest.mark.parametrize("term", ["challenge_timeout", "appeal_window", "hearing_timeout"])
def test_where_money_is_real_a_restart_costs_no_bond(term):
    real = Floors(60, answer_seconds=600)
    terms = terms_for(BUDGET, bond=ETHER // 10, panel_pool=POOL, floors=real)
    for node in [*every_role(), *every_role(listed={"any_panel": True})]:
        assert why_not(node, terms, floors=real) is None
        assert f"its {term} is 60 s" in why_not(node, replace(terms, **{term: 60}), floors=real)


def test_a_seat_keeps_the_stake_to_appeal_a_wage_as_well_as_a_conviction():
    locked = DRAWN.bond + DRAWN.appeal_bond
    assert "free stake" in why_not(trainer("ann", stake=locked))
    assert why_not(trainer("ann", stake=locked + DRAWN.appeal_bond)) is None


def test_a_gas_price_that_the_client_made_up_justifies_no_wage():
    def reason(stated, **changes):
        notice, own = replace(NOTICE, gas_price=stated), every_role(listed={"any_panel": True})[2]
        terms = terms_for(BUDGET, bond=ETHER // 10, panel_pool=POOL)
        job = job_for(notice, [PipelineState(0)], [], terms=replace(terms, **changes))
        settings, nodes = (
            SimpleNamespace(trusted_panel=(), any_panel=True),
            by_address(*JUDGES, own),
        )
        own_terms = NodeTerms(
            own.address, settings, nodes, NO_FLOORS, lambda: 10**9, lambda: None, lambda *_: None
        )
        return own_terms.why_refuse(replace(job, contracts_version=2))

    assert reason(10**9) is None
    assert "a round's pay is" in reason(10**11, pipeline_wage=4 * ETHER, validator_fee=ETHER // 10)


def test_a_node_takes_no_job_while_gas_is_near_its_ceiling():
    own = every_role(listed={"any_panel": True})[2]
    terms = terms_for(BUDGET, bond=ETHER // 10, panel_pool=POOL)
    job = job_for(NOTICE, [PipelineState(0)], [], terms=terms, contracts_version=2)
    given = own.address, SimpleNamespace(trusted_panel=(), any_panel=True), by_address(*JUDGES, own)
    given += NO_FLOORS, lambda: 10**9, lambda: None, lambda *_: None
    assert NodeTerms(*given, max_fee_wei=2 * 10**9).why_refuse(job) is None
    assert "--max-fee of 1.5 gwei" in NodeTerms(*given, max_fee_wei=15 * 10**8).why_refuse(job)


WHOLE_ROUNDS = replace(NOTICE, audit="rounds")


def test_whole_rounds_are_taken_only_with_a_bond_that_makes_idling_a_loss_and_a_rollback():
    even = 9 * DRAWN.pipeline_wage
    for node in every_role():
        assert why_not(node, replace(DRAWN, bond=even + 1), notice=WHOLE_ROUNDS) is None
        assert "doing no work" in why_not(node, replace(DRAWN, bond=even), notice=WHOLE_ROUNDS)
        assert why_not(node, replace(DRAWN, bond=even)) is None
        assert "cannot roll" in why_not(node, NAMED, notice=WHOLE_ROUNDS, version=1)


def test_a_validator_takes_whole_rounds_only_with_the_time_and_memory_to_rebuild_a_state():
    node, terms = every_role()[-1], replace(DRAWN, rounds=100, bond=9 * ETHER)

    def seconds(notice):
        notice = replace(notice, work=replace(NO_WORK, trainers=Workload(flops=10**13)))
        job = job_for(notice, [PipelineState(0)], [], terms=terms, contracts_version=2)
        return Admission(job, notice, by_address(node)).judging_seconds(node)

    assert 4 * seconds(WHOLE_ROUNDS) >= (30 + 2) * seconds(NOTICE) > 0
    large = replace(WHOLE_ROUNDS, stages=2, work=replace(NO_WORK, whole_memory_bytes=2**35))
    assert "all the stages together" in why_not(node, terms, notice=large)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["challenge_timeout", "round_timeout", "appeal_window"])
def test_no_node_takes_a_deadline_that_the_chain_is_too_slow_for(version, name):
    mainnet = Floors(transaction_seconds=60)
    ample = replace(NAMED, challenge_timeout=120, round_timeout=120, appeal_window=120)
    ample = replace(ample, judge_timeout=DAY)
    for node in every_role(listed={"any_panel": True}):
        assert why_not(node, ample, version=version, floors=mainnet) is None
        reason = why_not(node, replace(ample, **{name: 119}), version=version, floors=mainnet)
        assert f"{name} is 119 s" in reason and "can take 120 s" in reason
