import math
import subprocess
import sys

import pytest

from tdml.core import JobError, TdmlError
from tdml.privacy import accounting
from tdml.privacy.accounting import (
    MAX_NOISE,
    MAX_STEPS,
    MIN_NOISE,
    ROW_COUNT,
    Mechanism,
    calibrate_noise,
    epsilon_left,
    epsilon_of,
    job_epsilon,
)


def exact_delta(epsilon, deviation):
    """Of one Gaussian release (Balle and Wang, 2018), with no accountant."""

    def below(x):
        return math.erfc(-x / math.sqrt(2)) / 2

    half, shift = 1 / (2 * deviation), epsilon * deviation
    return below(half - shift) - math.exp(epsilon) * below(-half - shift)


@pytest.mark.parametrize(("noise", "steps"), [(32.0, 1), (1.0, 1), (10.0, 400)])
def test_epsilon_is_never_below_the_truth_and_not_far_above(noise, steps):
    epsilon, deviation = epsilon_of([Mechanism(1.0, noise, steps)], 1e-5), noise / steps**0.5
    assert exact_delta(epsilon, deviation) <= 1e-5 < exact_delta(0.85 * epsilon, deviation)


@pytest.mark.parametrize(("noise", "steps"), [(1.1, 14_000), (4.5, 3_000_000)])
def test_with_sampling_it_agrees_with_the_accountant_that_opacus_gives_its_users(noise, steps):
    ours = epsilon_of([Mechanism(256 / 60_000, noise, steps)], 1e-5)
    from opacus.accountants import RDPAccountant

    theirs = RDPAccountant()
    theirs.history = [(noise, 256 / 60_000, steps)]
    assert 0.999 < ours / theirs.get_epsilon(1e-5) < 1.03


def test_the_noise_is_the_least_that_keeps_a_job_and_its_row_count_within_epsilon():
    noise = calibrate_noise(1.0, 1e-5, 0.05, 200)
    assert epsilon_of([ROW_COUNT, Mechanism(0.05, noise, 200)], 1e-5) <= 1.0
    assert job_epsilon(0.05, noise * 0.998, 200, 1e-5) > 1.0


def test_what_is_left_admits_a_job_of_that_epsilon_and_no_larger():
    def job(epsilon):
        return Mechanism(1.0, calibrate_noise(epsilon, 1e-5, 1.0, 10), 10)

    left = epsilon_left([job(2.0)], 3.0, 1e-5)
    assert epsilon_of([ROW_COUNT, job(2.0), job(left)], 1e-5) <= 3.0
    assert epsilon_of([ROW_COUNT, job(2.0), job(1.01 * left)], 1e-5) > 3.0
    assert (epsilon_left([], 3.0, 1e-5), epsilon_left([job(3.1)], 3.0, 1e-5)) == (3.0, 0.0)


@pytest.mark.parametrize(
    "asked",
    [
        *[(epsilon, 1e-5, 1.0, 10) for epsilon in (0, -1, math.nan, math.inf, 0.01)],
        *[(1, delta, 1.0, 10) for delta in (0, 1, math.nan)],
        *[(1, 1e-5, rate, 10) for rate in (0, 1.5, math.nan)],
        *[(1, 1e-5, 1.0, steps) for steps in (-1, MAX_STEPS + 1, 2**62)],
    ],
)
def test_values_that_cannot_be_accounted_for_are_refused(asked):
    with pytest.raises(JobError, match=r"cannot be accounted|No amount of noise"):
        calibrate_noise(*asked)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rate", [5e-324, 1e-9, 0.5, 1 - 1e-12])
@pytest.mark.parametrize("noise", [MIN_NOISE, 4.0, MAX_NOISE])
def test_extreme_values_give_an_answer_that_grows_with_the_steps(rate, noise):
    few, many = (epsilon_of([Mechanism(rate, noise, n)], 1e-300) for n in (1, MAX_STEPS))
    assert 0 < few <= many < math.inf


def test_without_opacus_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(accounting, "find_spec", lambda _: None)
    with pytest.raises(TdmlError, match=r"pip install 'tdml\[privacy\]'"):
        accounting.require_accountant()


@pytest.mark.exhaustive
def test_opacus_is_imported_only_when_used_and_leaves_logging_alone():
    script = """
import logging, sys, tdml_node.daemons
from tdml.privacy.accounting import ROW_COUNT, epsilon_of
tdml_node.daemons.preload()
assert "opacus" not in sys.modules
epsilon_of([ROW_COUNT], 1e-5)
assert "opacus" in sys.modules and not logging.getLogger().handlers
"""
    subprocess.run([sys.executable, "-c", script], check=True)
