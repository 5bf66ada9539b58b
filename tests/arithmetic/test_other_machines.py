"""Other instruction sets and other releases of PyTorch give the golden digests."""

import json
import platform

import pytest

from tests.arithmetic.goldens import machines
from tests.arithmetic.goldens.machines import AARCH64, AVX2, DEFINITION, SECOND_TORCH, SSE, THIS

pytestmark = pytest.mark.timeout(3600)  # CI gives these only the time that other tests leave idle
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="This machine is not x86-64.")

CNN_AND_TRANSFORMER = "job/family-cnn", "job/family-gpt2"


def run(machine, *arguments):
    if not machine.installed:
        pytest.skip(f"Run `make {machine.make_target}` first.")
    return machines.run(machine, *arguments)


@pytest.mark.other_machine
def test_aarch64_gives_the_known_answers_and_trains_a_cnn_and_a_transformer_alike():
    assert " on aarch64 " in run(AARCH64, "kernel", "operator", *CNN_AND_TRANSFORMER)


@pytest.mark.exhaustive
def test_the_definition_alone_gives_every_digest():
    run(DEFINITION)


@on_x86
@pytest.mark.parametrize(
    ("machine", "name"),
    [
        pytest.param(SSE, "DEFAULT", id="sse", marks=pytest.mark.other_machine),
        pytest.param(AVX2, "AVX2", id="avx2", marks=pytest.mark.exhaustive),
    ],
)
def test_an_older_x86_trains_every_family_alike(machine, name):
    assert f" on x86_64 {name}," in run(machine, "kernel", "job/family", "operator")


@pytest.mark.exhaustive
def test_aarch64_gives_every_digest():
    run(AARCH64)


@pytest.mark.exhaustive
def test_another_release_of_pytorch_gives_every_digest():
    assert run(SECOND_TORCH).startswith("torch 2.14.")


@on_x86
@pytest.mark.exhaustive
def test_native_arithmetic_differs_on_aarch64():
    """So it is the portable arithmetic that makes the digests equal, and not the emulator."""
    here, there = (json.loads(run(m, "--native", "--print", "job/family")) for m in (THIS, AARCH64))
    alike = [n for n in here if here[n]["round 1: next model"] == there[n]["round 1: next model"]]
    assert not alike
