"""This machine, with its backends, gives the digests that the definition gave on another."""

import pytest

from tests.arithmetic.goldens import digests

CHECKS = digests.job_checks() | digests.operator_checks()
ADVICE = "If the bits of an unreleased execution version are meant to change, run `make goldens`."


@pytest.mark.parametrize("name", CHECKS)
def test_portable_arithmetic_gives_its_golden_digests(name):
    assert not digests.differences(name, CHECKS[name]()), ADVICE


def test_every_golden_digest_is_checked():
    assert digests.expected().keys() == (CHECKS | digests.kernel_checks()).keys(), ADVICE


def test_native_arithmetic_changes_the_trace_and_the_model():
    name = "job/family-cnn/portable"
    found = digests.job_checks(native=True)[name]()
    assert {"round 1: traces", "round 1: next model"} <= set(digests.differences(name, found))
