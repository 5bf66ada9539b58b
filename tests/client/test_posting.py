"""The terms that the client offers, on networks that exist only as records."""

import dataclasses
import warnings
from functools import cache
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tdml.core import units
from tdml.core.blobs import DiscardedBlobs
from tdml.protocol.state import JobStatus, PipelineState
from tdml.protocol.terms import BPS, Role
from tdml.rpc.errors import PeerUnreachableError, RefusedError
from tdml.scheduling.admission import Admission
from tdml.scheduling.asks import Position, default_price
from tdml.scheduling.floors import Floors
from tdml_client import JobError, JobWarning
from tdml_client.judges import Judges, Named, possible_judges
from tdml_client.posting import posting_for
from tdml_client.posting_records import Conditions
from tdml_client.preparation import Target, prepare
from tdml_client.terms import request_of
from tests.end_to_end.jobs import small_job
from tests.scheduling.postings import (
    ETHER,
    POOL,
    by_address,
    job_for,
    priced,
    server,
    terms_for,
    trainer,
    validator,
)

pytestmark = pytest.mark.filterwarnings("error::tdml.core.JobWarning")

JUDGES = [validator(n) for n in range(4)]
DRAWN = Judges(JUDGES[0].address, pool=POOL)


def network(**changes):
    judges = [validator(n, **changes) for n in range(4)]
    return [
        *judges,
        *(make((make.__name__, n), **changes) for make in (server, trainer) for n in range(3)),
    ]


@cache
def prepared(version=2, **settings):
    return prepare(
        small_job(**settings), Target(2, execution_version=version), lambda _: DiscardedBlobs()
    )


def with_steps(steps):
    made = prepared()
    recipe = replace(made.spec.recipe, steps_per_round=steps)
    return dataclasses.replace(made, spec=replace(made.spec, recipe=recipe))


def offer(nodes=None, made=None, judges=DRAWN, conditions=(), **settings):
    """Also checks that the nodes' own rules take what is offered."""
    found = Conditions(nodes=by_address(*nodes or network()), **dict(conditions))
    request = request_of(small_job(**settings), found.currency)
    posting = posting_for(request, made or prepared(), [judges], found)
    state = {"terms": posting.terms, "contracts_version": found.contracts_version}
    job = job_for(posting.notice, [PipelineState(0)], [], currency=found.currency, **state)
    admission = Admission(job, posting.notice, found.nodes, found.floors)
    takers = [node.role for node in found.nodes.values() if admission.why_not(node) is None]
    assert takers.count(Role.SERVER) >= 2 and takers.count(Role.TRAINER) >= 2
    assert admission.why_not(found.nodes[judges.validator]) is None
    assert posting.terms.min_budget <= posting.budget
    return posting


def cost(posting):
    return sum(posting.costs.values())


@pytest.mark.parametrize("version", [1, 2])
def test_work_sets_the_cost_and_the_budget_does_not(version):
    conditions, judges = (
        {"contracts_version": version},
        DRAWN if version > 1 else Judges(DRAWN.validator),
    )
    costs = [cost(offer(None, with_steps(n), judges, conditions)) for n in (4, 5, 50, 500)]
    assert costs == sorted(set(costs))
    assert (
        cost(offer(None, None, judges, conditions, budget="1000 ether")) == costs[0] < ETHER // 100
    )


def test_a_budget_that_is_too_small_is_refused_with_one_that_is_enough():
    with pytest.raises(JobError, match=r"budget is 1 wei, and the nodes ask") as refusal:
        offer(budget=1)
    least = units.parse_wei(str(refusal.value).split(" ask ")[1].split(" for ")[0])
    with pytest.warns(JobWarning, match="nothing for running a round again"):
        assert cost(offer(budget=least)) <= least
    with pytest.warns(JobWarning, match="nothing for running a round again"):
        offer(budget=cost(offer()))
    with pytest.raises(JobError, match="the nodes ask"):
        offer(budget=least * 98 // 100)
    offer(budget=str(refusal.value).split(", or ")[1].split(" to leave")[0])


@pytest.mark.parametrize("any_budget", [False, True])
@pytest.mark.parametrize("budget", [1000, "1000", "1000 wei"])
def test_only_a_budget_with_no_unit_is_told_what_a_bare_number_is(budget, any_budget):
    with pytest.raises(JobError, match="1000 wei") as refusal:
        offer(network(listed=priced(any_budget=any_budget)), budget=budget)
    assert ("bare number" in str(refusal.value)) == (budget != "1000 wei")


def test_nodes_that_come_down_share_any_budget_and_keep_their_least_wage():
    posting = offer(network(listed=priced(any_budget=True)), budget=10**9)
    assert 0.99e9 < posting.terms.min_budget + posting.terms.round_cost <= 10**9
    assert cost(offer(network(listed=priced(any_budget=True)))) == cost(offer())
    with pytest.raises(JobError, match="the nodes ask"):
        offer(network(listed=priced(any_budget=True, min_wage=10**9)), budget=10**9)


def test_a_least_wage_is_paid_if_the_budget_has_it():
    posting = offer(network(listed=priced(min_wage=ETHER // 100)))
    assert posting.costs[Position.TRAINERS] == 2 * 2 * ETHER // 100


def test_a_dear_spare_is_within_reach_and_an_absurd_one_raises_no_bond_far():
    usual, dear = offer(), offer([*network(), trainer("dear", listed=priced(5))])
    assert dear.takers[Role.TRAINER] == 4
    assert cost(dear) == pytest.approx(cost(usual), rel=0.01)
    absurd = offer([*network(), trainer("absurd", listed=priced(10**9))])
    assert absurd.takers[Role.TRAINER] == 3 and absurd.terms.bond < 10 * usual.terms.bond


def test_wages_leave_less_room_where_the_nodes_could_not_bond_more():
    usual = offer().terms
    assert offer(network(stake=usual.bond)).terms.bond < 0.6 * usual.bond


def test_a_bond_out_of_all_proportion_is_paid_for_or_refused():
    rich = network(stake=10**6 * ETHER)
    assert offer(rich, bond="100 ether").terms.trainer_wage(BPS) >= ETHER // 100
    with pytest.raises(JobError, match=r"over 10,000 times.*Raise audit_rate"):
        offer(rich, audit_rate=1e-5)


def test_a_token_prices_work_and_gas_in_its_own_units():
    token = units.Currency("TUSD", 6)
    nodes = network(stake=1000 * 10**6, listed={"price": default_price(token)})
    posting = offer(nodes, conditions={"currency": token}, budget="25 TUSD")
    assert cost(posting) == pytest.approx(cost(offer()) * 1000 * 10**6 / ETHER, rel=0.001)
    with pytest.raises(JobError, match=r"budget: '1 ether' is in ether.* pays in TUSD"):
        offer(nodes, conditions={"currency": token})


def test_a_budget_in_tokens_that_is_too_small_is_not_taken_for_wei():
    token = units.Currency("TUSD", 6)
    price = replace(default_price(token), min_wage=1000 * 10**6)
    nodes = network(stake=10**13, listed={"price": price})
    with pytest.raises(JobError, match="budget is 500 TUSD, and the nodes ask") as refusal:
        offer(nodes, conditions={"currency": token}, budget="500 TUSD")
    assert "wei" not in str(refusal.value)


def test_a_version_1_job_states_no_work_and_divides_its_budget():
    judges, old = Judges(DRAWN.validator), {"contracts_version": 1}
    posting = offer(network(stake=9 * ETHER, listed={"price": None}), prepared(1), judges, old)
    assert posting.notice.format_version() == 1
    assert posting.terms.round_cost == pytest.approx(0.95 * ETHER / 3)


def test_deadlines_follow_from_the_work_and_the_floor():
    small, large = (offer(None, with_steps(n), round_timeout=None) for n in (4, 10**6))
    assert 300 <= small.terms.round_timeout < 310
    assert large.terms.round_timeout > 5 * large.times.round > 5000
    assert large.terms.appeal_window > small.terms.appeal_window + 4 * large.times.round
    floored = offer(conditions={"floors": Floors(900)}, hire_timeout=5, appeal_window=5).terms
    waits = [
        getattr(floored, f"{name}_timeout") for name in ("hire", "round", "challenge", "hearing")
    ]
    assert min(*waits, floored.appeal_window) == 900


def test_a_round_timeout_that_is_too_short_is_kept_and_warned_of():
    with pytest.warns(JobWarning, match="round_timeout is 60 s, and a round will take about"):
        assert offer(None, with_steps(10**6)).terms.round_timeout == 60


@pytest.mark.parametrize("panel", [(), (JUDGES[1].address,)], ids=["none", "named"])
def test_a_panel_that_no_node_would_take_is_refused_before_payment(panel):
    judges = Judges(DRAWN.validator, panel=panel)
    with pytest.raises(JobError, match=r"No server would take the job.*drawn.*Leave panel out"):
        offer(judges=judges)
    lenient = network(listed={"any_panel": True})
    offer(lenient, judges=judges)
    with pytest.raises(JobError, match=f"The validator {DRAWN.validator} would not take the job"):
        offer([*lenient, JUDGES[0]], judges=judges)


REAL = Floors(300, ETHER // 10_000, 600)


@pytest.mark.parametrize("floors", [Floors(1, REAL.panel_fee), REAL], ids=["dev", "real"])
@pytest.mark.parametrize(
    "settings",
    [
        {"round_timeout": 1, "hire_timeout": 1, "appeal_window": 10},
        {"round_timeout": None, "budget": "100000 ether"},
        {"bond": 0},
        {"bond": "1000 ether", "budget": "100 ether"},
        {"audit_rate": 1e-3},
    ],
    ids=str,
)
def test_stock_nodes_take_the_stock_terms(floors, settings):
    for made in (prepared(), prepared(mode="gradient"), with_steps(10**5)):
        for gas_price in (10**6, 10**9):
            conditions = {"floors": floors, "gas_price": gas_price}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", JobWarning)
                rich = network(stake=10**6 * ETHER)
                terms = offer(rich, made, DRAWN, conditions, **settings).terms
            assert terms.panel_fee >= floors.panel_fee


def test_a_divided_budget_is_cut_to_what_a_validator_stands_behind():
    nodes = network(stake=9 * ETHER, listed={"any_panel": True})
    posting = offer(nodes, prepared(1), Judges(DRAWN.validator), budget="1000 ether")
    assert cost(offer()) < posting.terms.min_budget < 100 * cost(offer())


def test_trainers_that_no_validator_would_stand_behind_are_refused_before_payment():
    dear = [trainer(("dear", n), listed=priced(min_wage=ETHER), stake=99 * ETHER) for n in range(3)]
    others = [node for node in network(stake=99 * ETHER) if node.role is not Role.TRAINER]
    with pytest.raises(JobError, match=r"stands behind at most.*name a dearer validator"):
        offer([*others, *dear], budget="100 ether")


def choose(nodes, named=None, down=(), jobs=(), version=2, execution_version=2, portable=False):
    def peer(address):
        def call(*_, **__):
            raise (PeerUnreachableError if address in down else RefusedError)("")

        return SimpleNamespace(call=call)

    ledger = SimpleNamespace(nodes=by_address(*nodes), jobs=dict(enumerate(jobs)), unread={})
    session = SimpleNamespace(
        address="client",
        watch=SimpleNamespace(ledger=ledger),
        contracts=SimpleNamespace(version=version, currency=units.ETHER),
        directory=SimpleNamespace(peer=peer),
        identity=SimpleNamespace(sealing_key=b""),
    )
    return next(possible_judges(session, named or Named(), execution_version, portable=portable))


def test_jobs_are_spread_among_the_validators_that_are_up():
    jobs, down = [], [JUDGES[0].address]
    for _ in range(6):
        terms = terms_for(validator=choose(JUDGES, down=down, jobs=jobs).validator)
        jobs.append(job_for(None, [PipelineState(0)], [], terms=terms, status=JobStatus.SETTLED))
    assert [job.validator for job in jobs] == 2 * [node.address for node in JUDGES[1:]]
    cheap = validator("cheap", listed=priced(0.5))
    assert choose([*JUDGES, cheap]).validator == cheap.address


def test_the_panel_is_drawn_wherever_it_can_be_and_else_named_from_those_up():
    first, *others = (node.address for node in JUDGES)
    assert choose(JUDGES) == Judges(first, pool=POOL)
    assert choose(JUDGES[:3]) == Judges(first, panel=tuple(others[:2]))
    assert choose(JUDGES, Named(panel=())) == Judges(first)
    unlisted = [validator(n, pools=()) for n in range(5)]
    assert choose(unlisted, down=others[:1]).panel == (*others[1:], unlisted[4].address)
    old = validator("old", versions=(1,), pools=())
    assert choose([old, *JUDGES[:2]]) == Judges(first, panel=(others[0],))


def test_a_chosen_standby_leaves_a_panel_to_draw_and_needs_version_2():
    spare = validator("spare", pools=())
    found = choose([*JUDGES, spare], Named(standby=True))
    assert found == Judges(JUDGES[0].address, spare.address, pool=POOL)
    with pytest.raises(JobError, match="standby needs version 2 of the contracts"):
        choose(JUDGES, Named(standby=True), version=1)


def with_trainers(*trainers):
    return [*(node for node in network() if node.role is not Role.TRAINER), *trainers]


def with_disk(name, disk_bytes, **changes):
    return trainer(name, listed={"disk_bytes": disk_bytes}, **changes)


def posted(nodes, made):
    conditions = Conditions(nodes=by_address(*nodes))
    return posting_for(request_of(small_job()), made, [DRAWN], conditions)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_job_is_refused_if_too_few_trainers_have_the_disk_for_one_pipeline(stages):
    made = prepared(stages=stages)
    needed = posted(network(), made).work.disks.trainer
    small = [with_disk(("small", n), needed - 1) for n in range(3)]
    large = [with_disk(("large", n), needed) for n in range(stages)]
    with pytest.raises(JobError, match=rf"disk for the job: {stages - 1} of.*--disk.*Nothing was"):
        posted(with_trainers(*small, *large[1:]), made)
    assert posted(with_trainers(*small, *large), made).takers[Role.TRAINER] == stages
    assert posted(with_trainers(*small[: stages - 1]), made).takers[Role.TRAINER] == 0


def test_with_open_stages_the_trainers_that_have_the_disk_must_have_the_memory_too():
    made = prepared(stages="auto")
    least, whole = made.notice.memory_bytes, posted(network(), made).work.whole_memory_bytes
    assert least < whole
    nodes = with_trainers(with_disk("no disk", 1), with_disk("tiny", 2**40, memory_bytes=least))
    with pytest.raises(JobError, match="Too few trainers have the disk"):
        posted(nodes, made)


def test_a_validator_with_a_bucket_needs_no_disk_for_second_copies():
    disks = offer().work.disks

    def with_validator(**listed):
        return [validator(0, listed={"disk_bytes": disks.bucket, **listed}), *network()[1:]]

    assert offer(with_validator(bucket=True)).ready
    with pytest.raises(JobError, match=r"validator .* \(--disk\)"):
        offer(with_validator())
