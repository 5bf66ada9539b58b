"""How long a round that has its quorum waits, and who is asked to the next."""

import math
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tdml_node.validator.membership import Readiness, _fitted_to_quorum, _misses
from tdml_node.validator.quorum import Quorum
from tests.contracts.world import ADDRESS, LATE, OPENED, WITH_QUORUM, addresses, shared_world

LONG = WITH_QUORUM | {"rounds": 8, "validator_bond": 200_000}


def grace_seconds(world, took_seconds, usable=(1,)):
    """Once pipeline 1 has delivered, so long after the opening."""
    job = world.job
    now = job.current.opened.timestamp + took_seconds
    clock, contracts = SimpleNamespace(now=lambda: now), SimpleNamespace(min_timeout=1)
    node = SimpleNamespace(job=lambda _: job, watch=clock, contracts=contracts)
    quorum = Quorum(node, 1, SimpleNamespace(unsuspected=lambda _: set(usable)), str)
    return quorum.waits_until(job.current, dict.fromkeys(addresses("t0", "t2"))) - now


def after_late_work(missed):
    world = shared_world(2).go_to(*LATE, "close", *["play_round"] * (missed - 1), **LONG)
    world.commit_late()
    world.close_late()
    return world


@pytest.mark.parametrize(("took_seconds", "grace"), [(2, 1), (100, 15)])
def test_the_others_get_a_grace_that_grows_with_the_round(took_seconds, grace):
    world = shared_world(2).go_to(*OPENED, "commit_in_time", **LONG)
    assert grace_seconds(world, took_seconds) == grace


def test_a_suspect_update_and_half_a_pipeline_make_no_quorum():
    world = shared_world(2).go_to(*OPENED, "commit", **LONG)
    assert grace_seconds(world, 100, usable=[0]) == math.inf


def test_a_pipeline_that_rejoins_is_given_the_head_start_of_the_others():
    world = after_late_work(missed=1)
    world.open()
    world.commit_in_time()
    (last,) = world.job.history
    head_start = last.outcome.at.timestamp - last.sealed.timestamp
    assert grace_seconds(world, 100) == 15 + head_start > 15


def test_a_pipeline_that_was_far_behind_costs_no_grace_and_does_not_put_off_the_end():
    world, both = after_late_work(missed=4), Readiness([0, 1])
    assert _fitted_to_quorum(world.job, both).ready == [0, 1]
    near_the_end = replace(world.job, rounds_done=6)
    assert _fitted_to_quorum(near_the_end, both).ready == [1]
    assert _fitted_to_quorum(near_the_end, Readiness([0])).ready == [0]
    world.open()
    world.commit_in_time()
    assert grace_seconds(world, 100) == 0


def test_a_round_waits_for_a_late_pipeline_only_if_it_lacks_a_quorum_without():
    job = shared_world(2).go_to(*LATE, "close", **LONG).job
    assert not _fitted_to_quorum(job, Readiness([1])).may_become_ready
    assert _fitted_to_quorum(job, Readiness([])).may_become_ready


def test_lateness_is_no_absence_and_absences_count_across_the_rounds_that_are_sat_out():
    world = after_late_work(missed=2)
    assert _misses(world.job, ADDRESS["t0"]) == 0
    for _ in range(2):
        world.open()
        world.commit()
        world.leave_behind(0)
        world.close()
        world.play_round()
        world.close_late(t0="absent")
    assert _misses(world.job, ADDRESS["t0"]) == 2
