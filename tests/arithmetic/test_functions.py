import math

import pytest
import torch

from tdml.arithmetic.portable.definition import activations, functions, wide_functions
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import only_backends
from tests.arithmetic.checks import assert_same_bits, portable

WORST_ULPS = {
    "sqrt": 0.5,
    "rsqrt": 1.5,
    "exp": 1.3,
    "expm1": 2.5,
    "log": 3.0,
    "log1p": 3.5,
    "sigmoid": 2.6,
    "tanh": 3.0,
    "erf": 7.0,
    **dict.fromkeys(("exp2", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan"), 0.6),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh"), 0.6),
}
FLUSHED_BELOW = {"exp": -87, "sigmoid": -87}
SPECIAL = torch.cat([edge_values(), torch.tensor([2.0, -2.0, 3.0, -3.0])])
STRIDES = [pytest.param(100_003), pytest.param(1009, marks=pytest.mark.exhaustive)]


def floats(stride):
    """Every so many of all float32 values, and as many ordinary ones."""
    spread = torch.arange(-(2**31), 2**31, stride).int().view(torch.float32)
    return torch.cat([spread, noise(len(spread) // 2), noise(len(spread) // 2, seed=1, scale=12)])


def ulps(found, exact):
    """Where the exact value is no finite float32, the result must be what it rounds to."""
    rounded = exact.float()
    finite = rounded.isfinite()
    assert_same_bits([found[~finite]], [rounded[~finite]])
    exponent = torch.frexp(exact[finite].abs().clamp(min=2.0**-126)).exponent
    return float(torch.ldexp((found[finite] - exact[finite]).abs(), 24 - exponent).max())


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("name", WORST_ULPS)
def test_a_function_is_within_its_error(name, stride):
    x = torch.cat([floats(stride), SPECIAL])
    x = x[~(x < FLUSHED_BELOW.get(name, -math.inf))]
    found, exact = portable(f"{name}.default")(x), getattr(torch, name)(x.double())
    worst = ulps(found, exact)
    print(f"{name}: {worst:.2f} ulp on {len(x)} values")
    assert worst <= WORST_ULPS[name]
    assert_same_bits([found[exact == 0]], [exact[exact == 0].float()])


@pytest.mark.parametrize(
    "name", ["pow.Tensor_Tensor", "atan2.default", "hypot.default", "fmod.Tensor"]
)
def test_a_function_of_two_values_rounds_once_and_has_the_special_cases_of_c(name):
    ours, theirs = portable(name), getattr(torch, name.partition(".")[0])
    x = floats(100_003)
    for a, b in (x, x.flip(0)), (x.abs(), noise(len(x), scale=9)), (SPECIAL[:, None], SPECIAL):
        found, exact = ours(a, b), theirs(a.double(), b.double())
        assert ulps(found, exact) <= (0 if name == "fmod.Tensor" else 0.51)
        assert_same_bits([found[exact == 0]], [exact[exact == 0].float()])


def test_exp_overflows_where_the_true_value_does():
    last = torch.tensor(88.72283172607422)
    x = torch.stack([last, last.nextafter(last * 2), torch.tensor(-87.01)])
    assert functions.exp(x).tolist() == [pytest.approx(3.4027985e38), math.inf, 0]


def test_whole_results_are_whole():
    n = torch.arange(-149.0, 128)
    assert torch.equal(wide_functions.log2(wide_functions.exp2(n)), n)
    assert wide_functions.log10(torch.tensor([1, 10, 1e3, 1e10])).tolist() == [0, 1, 3, 10]
    assert portable("pow.Scalar")(3, torch.arange(15.0)).tolist() == [3**k for k in range(15)]


@pytest.mark.parametrize("exact", [8, 16])
def test_t5_puts_each_distance_in_the_bucket_that_it_was_pretrained_with(exact):
    log, div = portable("log.default"), portable("div.Tensor")
    distances, reach = torch.arange(float(exact), 128), math.log(128 / exact)
    ours = div(log(div(distances, exact)), reach) * exact
    assert torch.equal(ours.long(), (torch.log(distances / exact) / reach * exact).long())


@pytest.mark.parametrize("stride", STRIDES)
def test_compiled_functions_give_the_bits_of_the_definition_on_any_value(stride):
    pytest.importorskip("numba")
    x = floats(stride)
    kernels = [*vars(functions).values(), *vars(activations).values()]
    fused = {k for k in kernels if hasattr(k, "backends_on") and k.backends_on(x.device)}
    assert {functions.exp, functions.tanh, activations.gelu, activations.gelu_backward} <= fused
    for kernel in fused:
        args = (x.flip(0), x) if kernel.name.endswith("_backward") else (x,)
        with only_backends(()):
            expected = kernel(*args)
        assert_same_bits([kernel(*args)], [expected])


def test_neither_threads_nor_layouts_change_a_compiled_result(monkeypatch):
    x, g = noise(7, 11, 61, 65, scale=5), noise(7, 1, 61, 65).expand(7, 11, 61, 65)
    with only_backends(()):
        expected = activations.silu_backward(g, x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    found = activations.silu_backward(g, x.contiguous(memory_format=torch.channels_last))
    assert_same_bits([found], [expected])
