import itertools
import random

import pytest

from tdml.core import JobError
from tdml.core.tensors import TensorSpec
from tdml.graph.ir import StateTensor
from tdml.graph.planning.costs import Block
from tdml.graph.planning.memory import needs_by_span
from tdml.graph.planning.plan import Machine, plan_stages

GIB = 2**30
LARGE = Machine(1000 * GIB, 1.0)


def weight(name, size_bytes, role="trainable"):
    return StateTensor(name, TensorSpec("float32", (size_bytes // 4,)), role, (name,))


def model(flops, weight_bytes=GIB // 4, activation_bytes=0, exposing=()):
    blocks = [
        Block(10 * (i + 1), f"l{i}", (f"w{i}",), activation_bytes, f, 0, exposes_rows=i in exposing)
        for i, f in enumerate(flops)
    ]
    return blocks, [weight(f"w{i}", weight_bytes) for i in range(len(flops))]


def plan(parts, machines, stages, **options):
    options = {"micro_batches": 4, "optimizer_slots": 2} | options
    return plan_stages(*parts, machines, stages=stages, **options).stages


def spans(stages):
    return [(stage.machine, stage.start, stage.stop) for stage in stages]


def test_equal_machines_get_equal_stages_in_their_order():
    stages = plan(model([100] * 8), [LARGE] * 6, 4)
    assert spans(stages) == [(0, 0, 20), (1, 20, 40), (2, 40, 60), (3, 60, 80)]
    assert [stage.share_bps for stage in stages] == [2500] * 4
    assert (stages[1].first_layer, stages[1].last_layer) == ("l2", "l3")


def test_a_faster_machine_gets_more_work_and_more_pay():
    stages = plan(model([100] * 8), [LARGE, LARGE, Machine(1000 * GIB, 3.0)], 2)
    assert spans(stages) == [(0, 0, 20), (2, 20, 80)]
    assert [stage.share_bps for stage in stages] == [2500, 7500]


def test_a_small_machine_gets_only_what_it_can_hold():
    small, _ = plan(model([100] * 8), [Machine(4 * GIB, 9.0), LARGE], 2)
    assert (small.stop, small.memory_bytes <= 4 * GIB) == (20, True)


def test_auto_takes_the_fewest_stages_that_fit():
    assert len(plan(model([100] * 8), [LARGE] * 8, None)) == 1
    assert len(plan(model([100] * 8), [Machine(5 * GIB, 1.0)] * 8, None)) == 3


def test_required_machines_are_used_however_slow():
    machines = [LARGE, LARGE, Machine(1000 * GIB, 0.01)]
    assert {s.machine for s in plan(model([100] * 8), machines, 2, required=[2])} == {0, 2}
    assert len(plan(model([100] * 8), machines, None, required=[1, 2])) == 2


def test_stages_besides_the_slowest_are_even_too():
    stages = plan(model([10] * 6 + [100]), [LARGE] * 4, 4)
    assert [stage.flops for stage in stages] == [20, 20, 20, 100]


def test_a_tiny_stage_still_has_a_share():
    assert [s.share_bps for s in plan(model([0, 10**15]), [LARGE] * 2, 2)] == [1, 9999]


def test_earlier_stages_hold_more_micro_batches():
    stages = plan(model([1] * 3, activation_bytes=GIB), [LARGE] * 3, 3, micro_batches=2)
    first, second, third = (stage.memory_bytes for stage in stages)
    assert first == second >= third + GIB


def test_frozen_weights_need_no_gradient_and_tied_ones_count_once():
    blocks = [Block(1, "a", ("w",), 0, 1, 0), Block(2, "b", ("w",), 0, 1, 0)]
    trained, frozen = (
        needs_by_span(blocks, [weight("w", GIB, r)], 2) for r in ("trainable", "frozen")
    )
    assert trained[0, 2] == trained[0, 1] == trained[1, 2]
    assert trained[0, 2].state_bytes >= frozen[0, 2].state_bytes + 3 * GIB


def test_raw_rows_reach_a_middle_stage_only_if_nothing_else_fits():
    parts = model([100] * 6, exposing=(0, 1, 2))
    assert [stage.stop for stage in plan(parts, [LARGE] * 3, 3)] == [40, 50, 60]
    assert [stage.stop for stage in plan(parts, [Machine(4 * GIB, 1.0)] * 3, 3)] == [20, 40, 60]


def test_a_refusal_gives_the_numbers_and_ways_out_that_work():
    machines = [Machine(8 * GIB, 1.0)] * 8
    with pytest.raises(JobError) as refusal:
        plan(model([1] * 8, activation_bytes=GIB // 2), machines, 2)
    assert str(refusal.value) == (
        "Cannot fit the model in 2 stages: its best split needs 9.5 GiB in one stage, and the "
        "largest trainer offers 8.0 GiB. Raise stages to 3, or micro_batches to 8."
    )
    assert plan(model([1] * 8, activation_bytes=GIB // 2), machines, 3)
    assert plan(model([1] * 8, activation_bytes=GIB // 4), machines, 2, micro_batches=8)


@pytest.mark.parametrize(
    ("machines", "stages", "message"),
    [
        ([LARGE] * 9, 9, "between 1 and 8"),
        ([LARGE] * 9, 0, "between 1 and 8"),
        ([LARGE], 2, "2 stages on 1 trainers"),
        ([], None, "on 0 trainers"),
        ([Machine(GIB, 1.0)] * 8, None, "more memory"),
        ([LARGE, Machine(GIB, 1.0)], 2, "offer 1000.0 GiB, 1.0 GiB"),
        ([Machine(GIB, float("nan"))], 1, "finite speed"),
    ],
)
def test_impossible_requests_are_refused(machines, stages, message):
    with pytest.raises(JobError, match=message):
        plan(model([1] * 8), machines, stages)


def best_by_brute_force(blocks, needs, machines, count, required):
    best = None
    for team in itertools.permutations(range(len(machines)), count):
        for cuts in itertools.combinations(range(1, len(blocks)), count - 1):
            parts = list(zip(team, itertools.pairwise([0, *cuts, len(blocks)]), strict=True))
            if set(required) <= set(team) and all(
                needs[span].total_bytes(min(2, count - place)) <= machines[index].memory_bytes
                for place, (index, span) in enumerate(parts)
            ):
                times = [
                    sum(b.flops for b in blocks[i:j]) / machines[m].gflops for m, (i, j) in parts
                ]
                best = min(best or (max(times), sorted(team)), (max(times), sorted(team)))
    return best


def test_plans_are_as_good_as_brute_force():
    draw, feasible = random.Random(0), 0
    for _ in range(150):
        blocks, _ = model([draw.randint(1, 9) for _ in range(6)], activation_bytes=GIB // 4)
        tensors = [weight(f"w{i}", draw.randint(1, 8) * GIB // 16) for i in range(6)]
        machines = [Machine(draw.choice([3, 5, 9]) * GIB, draw.choice([1, 2, 3])) for _ in range(5)]
        count, required = draw.randint(1, 4), draw.sample(range(5), draw.randint(0, 1))
        needs = needs_by_span(blocks, tensors, 2)
        best = best_by_brute_force(blocks, needs, machines, count, required)
        if best is None:
            with pytest.raises(JobError, match="Cannot fit"):
                plan((blocks, tensors), machines, count, micro_batches=2, required=required)
            continue
        feasible += 1
        stages = plan((blocks, tensors), machines, count, micro_batches=2, required=required)
        slowest = max(stage.flops / machines[stage.machine].gflops for stage in stages)
        assert (slowest, sorted(stage.machine for stage in stages)) == best
        assert [s.start for s in stages] == [0] + [s.stop for s in stages[:-1]]
        assert sum(stage.share_bps for stage in stages) == 10_000
    assert 50 < feasible < 150
