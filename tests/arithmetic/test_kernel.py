import pytest
import torch

from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.arithmetic.portable.errors import SelfTestError
from tdml.arithmetic.portable.examples import noise
from tdml.arithmetic.portable.kernel import (
    KERNELS,
    Kernel,
    allow_compiled,
    backends_named,
    only_backends,
)
from tdml.arithmetic.portable.modules import import_all
from tests.arithmetic.other_machine import NotExactError, OtherMachine

import_all("definition")
CPU = torch.device("cpu")
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda each: each.name)


def copy_of(kernel):
    return Kernel(kernel.definition, kernel.examples, kernel.answer)


@every_kernel
def test_a_kernel_gives_its_known_answer_on_any_machine(kernel):
    assert kernel.answer_on(CPU) == kernel.answer
    with OtherMachine():
        assert kernel.answer_on(CPU) == kernel.answer


@every_kernel
def test_no_backend_is_wrong_or_fails(kernel, caplog):
    kernel.backends_on(CPU)
    again = copy_of(kernel)
    again.backends = kernel.backends
    again.backends_on(CPU)
    assert not caplog.records


def test_only_the_backends_that_pass_are_used():
    kernel = copy_of(tree_sum)
    kernel.backend("right")(tree_sum.definition)
    kernel.backend("wrong")(lambda x, dim: x.sum(dim, keepdim=True))
    kernel.backend("broken")(lambda x, dim: 1 / 0)
    kernel.backend("untested")(lambda x, dim: NotImplemented)
    assert [each.name for each in kernel.backends_on(CPU)] == ["right"]
    with only_backends(["wrong"]):
        assert kernel.backends_on(CPU) == []


def test_a_machine_that_flushes_denormals_computes_nothing():
    assert torch.set_flush_denormal(True)
    try:
        with pytest.raises(SelfTestError, match="denormal"):
            copy_of(tree_sum).backends_on(CPU)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    "compute",
    [
        torch.sum,
        torch.exp,
        torch.sqrt,
        torch.rand_like,
        lambda x: x / 10,
        lambda x: x @ x,
        lambda x: x.double() @ x.double(),
        lambda x: torch.add(x, x, alpha=0.3),
    ],
)
def test_the_other_machine_refuses_what_machines_round_differently(compute):
    x = noise(40, 40)
    with pytest.raises(NotExactError), OtherMachine():
        compute(x)


def test_a_thread_that_begins_to_flush_denormals_is_stopped():
    tree_sum(noise(3), 0)
    assert torch.set_flush_denormal(True)
    try:
        with pytest.raises(SelfTestError, match="set_flush_denormal"):
            tree_sum(noise(3), 0)
    finally:
        torch.set_flush_denormal(False)


def test_a_misspelt_backend_is_named_in_a_warning(caplog):
    assert backends_named(None) is None
    assert backends_named("none") == backends_named("") == frozenset()
    assert not caplog.text
    assert backends_named("fuzed, int8") == {"int8"}
    assert "'fuzed'" in caplog.text and "fused, int8 or none" in caplog.text


def test_compiled_backends_come_first_and_can_be_held_back():
    kernel, calls = copy_of(tree_sum), []
    kernel.backend("fused")(lambda *args: calls.append(args) or tree_sum.definition(*args))
    kernel.backend("plain")(tree_sum.definition)
    allow_compiled(False)
    try:
        assert [each.name for each in kernel.backends_on(CPU)] == ["plain"]
        assert not calls
    finally:
        allow_compiled(True)
    assert [each.name for each in kernel.backends_on(CPU)] == ["fused", "plain"]
