import inspect
import math
from contextlib import suppress

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tdml.arithmetic.portable import table
from tdml.arithmetic.portable.errors import NotPortableError
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import only_backends
from tdml.arithmetic.portable.operators.base import Function
from tdml.core import FormatError
from tdml.graph.allowed import ALLOWED
from tdml.graph.operators import LOCAL_PARAMETERS, operator
from tests.arithmetic.cases import all_cases
from tests.arithmetic.checks import assert_same_bits, portable


def portable_overloads():
    for family in sorted(ALLOWED | {f"{each}_" for each in ALLOWED}):
        packet = getattr(torch.ops.aten, family, None)
        for name in (f"{family}.{each}" for each in (packet.overloads() if packet else ())):
            try:
                operator(name)
            except FormatError:
                continue
            if table.is_portable(name):
                yield name


def calls_of(name):
    """The arguments as a node may pass them: in order until it leaves one out, and then by name."""
    parameters = operator(name).parameters
    optional = [
        each.name for each in parameters if not each.required and each.name not in LOCAL_PARAMETERS
    ]
    for given in [], optional, *([each] for each in optional):
        args, kwargs = [], {}
        for place, each in enumerate(parameters):
            if each.required or each.name in (*given, "device"):
                if place == len(args) and not each.keyword_only:
                    args.append(each.name)
                else:
                    kwargs[each.name] = each.name
        yield args, kwargs


def test_every_portable_operator_takes_the_arguments_of_its_schema():
    misfits = {}
    for name in portable_overloads():
        if own := table.implementation(name):
            signature = inspect.signature(own)
            bits = {"bits": 20} if "bits" in signature.parameters else {}
            for args, kwargs in calls_of(name):
                try:
                    signature.bind(*args, **kwargs, **bits)
                except TypeError as error:
                    misfits[name] = str(error)
    assert not misfits


def test_every_portable_family_and_every_function_has_a_case():
    def family(name):
        return name.partition(".")[0].removesuffix("_")

    names, called = list(portable_overloads()), {case.name for case in all_cases().values()}
    assert not sorted(set(map(family, names)) - set(map(family, called)))
    tested = set(map(table.implementation, called))
    assert not [name for name in names if table.implementation(name) not in tested]


@only_backends(())
def test_results_have_the_dtypes_of_pytorchs():
    def dtypes(call, case):
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (case.args, case.kwargs))
        return [each.dtype for each in tree_leaves(call(*args, **kwargs))]

    different = [
        name
        for name, case in all_cases().items()
        if not case.bits_only
        and dtypes(portable(case.name), case) != dtypes(operator(case.name).call, case)
    ]
    assert not different


def test_the_default_dtype_of_the_process_changes_nothing():
    whole = torch.arange(5)
    calls = [("mul.Tensor", whole, 0.1), ("div.Tensor", whole, whole + 3), ("ones.default", [2])]
    calls += [("exp.default", whole), ("arange.default", 2.5), ("where.Scalar", whole > 1, 0.1, 0)]
    expected = [portable(name)(*args) for name, *args in calls]
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_bits([portable(name)(*args) for name, *args in calls], expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("to.dtype", (noise(3), torch.bfloat16)),
        ("lt.Scalar", (noise(3).half(), 0.1)),
        ("add.Tensor", (noise(3), noise(3).half())),
        ("exp.default", (noise(3).double(),)),
    ],
)
def test_other_floats_are_refused_with_the_way_out(name, args):
    with pytest.raises(NotPortableError, match=r"\.float\(\)"):
        portable(name)(*args)


def test_complex_numbers_are_not_told_to_call_float():
    with pytest.raises(NotPortableError, match=r"complex numbers, which have no portable form\.$"):
        portable("exp.default")(noise(3).to(torch.complex64))


def test_an_operator_with_no_portable_form_is_refused():
    with pytest.raises(NotPortableError, match="lgamma has no portable form"):
        portable("lgamma.default")


@pytest.mark.parametrize("name", ["add", "mul", "div"])
def test_an_in_place_operator_reads_before_it_writes(name):
    x = noise(9, 9)
    expected = portable(f"{name}.Tensor")(x[1:, :4], x[:-1, :4])
    assert_same_bits([portable(f"{name}_.Tensor")(x[1:, :4], x[:-1, :4])], [expected])


def test_a_tensor_whose_items_share_memory_is_not_written():
    for x in noise(9).unfold(0, 3, 2), noise(3).expand(2, 3):
        with pytest.raises(ValueError, match="share memory"):
            portable("add_.Tensor")(x, 1.0)
    portable("add_.Tensor")(noise(4, 5, 4).diagonal(0, 0, 2)[::2], 1.0)


def test_in_place_operators_have_the_gradients_of_the_others():
    def gradients(mark):
        x, scale = noise(4, 6).requires_grad_(), noise(6, seed=1).requires_grad_()
        y = portable("div.Tensor")(x, scale)
        y = portable(f"mul{mark}.Tensor")(y, scale)
        y = portable(f"add{mark}.Tensor")(y, scale)
        y = portable(f"relu{mark}.default")(portable(f"silu{mark}.default")(y))
        return torch.autograd.grad(y, (x, scale), noise(4, 6, seed=2))

    assert_same_bits(gradients("_"), gradients(""))


def test_a_result_may_be_changed_though_a_backend_gave_a_view():
    class Transposed(Function):
        forward = staticmethod(lambda ctx, x: (x * 2).T)
        backward = staticmethod(lambda ctx, gradient: gradient.T * 2)

    x = noise(2, 3).requires_grad_()
    Transposed.of(x).mul_(3).sum().backward()
    assert (x.grad == 6).all()


@pytest.mark.parametrize(
    ("name", "settings"), [("expand.default", ([50, 9],)), ("unfold.default", (0, 5, 1))]
)
def test_pytorch_never_sums_the_gradient_of_a_view_whose_base_has_changed(name, settings):
    base = torch.zeros(9)
    view = portable(name)(base, *settings)
    portable("add_.Tensor")(base, noise(9).requires_grad_())
    with suppress(RuntimeError):  # autograd may refuse it, as it then does on every machine
        assert "AsStrided" not in type(view.grad_fn).__name__


def test_casts_to_whole_numbers_saturate():
    x = torch.tensor([math.nan, math.inf, -math.inf, 2.0**63, -1.9, 300.7])
    assert portable("to.dtype")(x, torch.uint8).tolist() == [0, 255, 0, 255, 0, 255]
    most = 2**63 - 1
    assert portable("to.dtype")(x, torch.int64).tolist() == [0, most, -most - 1, most, -1, 300]


def test_division_of_whole_numbers_never_traps():
    least = torch.tensor([-(2**63)])
    assert portable("div.Scalar_mode")(least, -1, rounding_mode="trunc") == least
    assert portable("fmod.Scalar")(least, -1) == 0
    with pytest.raises(ZeroDivisionError):
        portable("remainder.Tensor")(least, torch.tensor([0]))
