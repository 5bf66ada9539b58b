import math
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from tdml.aggregation.rules import RULES, combine, outer_step, select, squared_distances
from tdml.core import JobError, digest_of
from tdml.core.tensors import pack


def never():
    raise AssertionError("distances were not needed")


def test_top_k_keeps_the_lowest_losses_and_breaks_ties_by_number():
    losses = {7: 0.5, 0: math.nan, 2: 0.5, 9: 0.1, 4: -math.inf}
    assert select("top-k", losses, 2, never) == (2, 9)
    assert select("top-k", losses, 8, never) == (0, 2, 4, 7, 9)
    assert select("top-k", {}, 2, never) == ()


@pytest.mark.parametrize("rule", ["mean", "median", "trimmed-mean"])
def test_coordinate_rules_keep_everyone(rule):
    assert select(rule, {3: 9.0, 1: 0.1}, 1, never) == (1, 3)


@pytest.mark.parametrize(
    ("points", "top_k", "kept"),
    [
        ([50, 0, 1, 2], 3, (1, 2, 3)),
        ([50, 50, 0, 1, 2], 2, (2, 3)),
        ([math.nan, 0, 1], 2, (1, 2)),
        ([0, 1], 1, (0,)),
    ],
)
def test_multi_krum_keeps_the_crowd_even_against_identical_colluders(points, top_k, kept):
    distances = squared_distances({p: torch.tensor([float(x)]) for p, x in enumerate(points)})
    losses = dict.fromkeys(range(len(points)), 1.0)
    assert select("multi-krum", losses, top_k, lambda: distances) == kept


def test_squared_distances_cover_every_chunk():
    tensors = {5: torch.zeros(300, 300), 2: torch.full((300, 300), 2.0)}
    assert squared_distances(tensors) == {(2, 5): 360_000.0}


def test_an_unknown_rule_is_refused_with_the_choices():
    with pytest.raises(JobError, match="trimmed-mean"):
        combine("krum", [torch.ones(1)], trim=0)


@pytest.mark.parametrize("count", [1, 2, 5, 6])
def test_rules_match_their_definitions_and_leave_inputs_alone(count):
    rows = torch.randn(count, 200, 200, generator=torch.Generator().manual_seed(0))
    before, tensors = rows.clone(), [row.T for row in rows]
    trim = min(1, (count - 1) // 2)
    expected = {
        "mean": rows.mean(0),
        "median": rows.quantile(0.5, dim=0),
        "trimmed-mean": rows.sort(0).values[trim : count - trim].mean(0),
    }
    for rule, value in expected.items():
        torch.testing.assert_close(combine(rule, tensors, trim=1), value.T)
    assert torch.equal(rows, before)


def test_weights_tilt_the_mean():
    assert combine("mean", [torch.tensor(0.0), torch.tensor(4.0)], trim=0, weights=[1, 3]) == 3


def test_the_mean_holds_one_input_at_a_time():
    loaded = []

    def load():
        assert all(earlier() is None for earlier in loaded)
        tensor = torch.ones(4)
        loaded.append(weakref.ref(tensor))
        return tensor

    assert combine("top-k", (load() for _ in range(3)), trim=0).tolist() == [1] * 4


@pytest.mark.parametrize("rule", RULES)
def test_half_types_accumulate_in_float32(rule):
    result = combine(rule, [torch.tensor([60_000.0], dtype=torch.float16)] * 4, trim=0)
    assert (result.dtype, result.item()) == (torch.float16, 60_000)


@pytest.mark.parametrize(
    ("rule", "values", "expected"),
    [
        ("mean", [1, 2], 1),
        ("mean", [-1, -2], -2),
        ("mean", [2**63 - 1, 2**63 - 1, 2**63 - 4], 2**63 - 2),
        ("median", [1, 2, 8, 9], 2),
        ("trimmed-mean", [1, 2, 9, 99], 5),
        ("mean", [True, True, False], True),
        ("mean", [True, False], False),
        ("median", [True, False, True], True),
    ],
)
def test_counters_and_flags_keep_their_dtype_and_shape(rule, values, expected):
    result = combine(rule, map(torch.tensor, values), trim=1)
    torch.testing.assert_close(result, torch.tensor(expected))


@pytest.mark.parametrize("rule", RULES)
def test_empty_tensors_combine(rule):
    assert combine(rule, [torch.ones(0, 3)] * 3, trim=1).shape == (0, 3)


def test_the_outer_step_is_nesterov_momentum():
    weight = torch.zeros(3)
    optimizer = torch.optim.SGD([weight], lr=1, momentum=0.6, nesterov=True)
    ours, velocity = torch.zeros(3), None
    for delta in torch.randn(4, 3, generator=torch.Generator().manual_seed(0)):
        weight.grad = -delta
        optimizer.step()
        ours, velocity = outer_step(ours, delta, velocity, 0.6)
    torch.testing.assert_close(ours, weight)


def test_the_outer_step_keeps_dtypes_and_no_needless_velocity():
    half = torch.ones(2, dtype=torch.bfloat16)
    assert outer_step(half, half, None, 0.5)[0].dtype == torch.bfloat16
    assert outer_step(half, half, None, 0)[1] is None
    assert outer_step(torch.tensor(2**40), torch.tensor(1), None, 0.5) == (2**40 + 1, None)


def digest_of_every_rule():
    integers = torch.randint(-999, 999, (7, 70_001), generator=torch.Generator().manual_seed(0))
    results = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        rows = (integers / 777).to(dtype)
        rows[:3, :99], rows[3:, :99] = -0.0, 0.0
        for rule in ("mean", "median", "trimmed-mean"):
            results[f"{dtype}.{rule}"] = combine(rule, rows, trim=2)
        results[f"{dtype}.weighted"] = combine("mean", rows, trim=0, weights=range(3, 10))
        results[f"{dtype}.new"], results[f"{dtype}.velocity"] = outer_step(*rows[:3], 0.6)
        distances = list(squared_distances(dict(enumerate(rows))).values())
        results[f"{dtype}.distances"] = torch.tensor(distances, dtype=torch.float64)
    return digest_of(pack(results))


def test_another_instruction_set_and_thread_count_give_the_same_bits():
    script = (
        f"import torch; torch.set_num_threads({torch.get_num_threads() + 2});"
        "from tests.aggregation.test_rules import digest_of_every_rule as digest; print(digest())"
    )
    other = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": "X86_V3"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.strip() == digest_of_every_rule()
