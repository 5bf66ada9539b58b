"""Sizes are in models, on the wire. Every model that is obtained is checked against its digests."""

import dataclasses
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from torch import nn

from tdml.judging.combiner import Combination
from tdml.modes.federated.mode import Federated
from tdml.proof.executor import WorkerDiedError
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import MODELS, work_name
from tdml.storage.folder import FolderStore
from tdml.training.increments import MAX_INCREMENTS
from tdml_node.compute import held_model
from tests.judging.conftest import _unpin_numerics  # noqa: F401
from tests.node.compute.downloads import Site, two_matrices, wide_job

SPARSE = 0.15
"""Two updates of this model, with its small parts whole."""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr("tdml.training.parts.PART_BYTES", 270_000)  # one for each large matrix
    with ExitStack() as sites:
        yield lambda *model, **settings: sites.enter_context(
            Site(tmp_path, wide_job(*model, **settings))
        )


def following(site, rounds=1, **place):
    seat = site.seat(**place)
    seat.obtain()
    for _ in range(rounds):
        site.advance(seat)
        seat.obtain()
    return seat


def test_a_seat_fetches_one_model_and_then_only_updates_even_after_a_restart(start):
    site = start()
    seat = site.seat()
    assert seat.obtain() > 1
    for round in range(3):
        site.advance(seat)
        if round == 1:
            seat.restart()
        assert seat.obtain() < SPARSE
    assert site.snapshot().optimizer_state


def test_a_seat_writes_each_velocity_every_second_round_and_keeps_nothing_old(start, monkeypatch):
    seat, written, write = following(site := start(), rounds=2), [], FolderStore.write

    def counted(store, name, pieces):
        write(store, name, pieces)
        if store.path.is_relative_to(seat.remote.vaults.store.path):
            written.append(store.size(name() if callable(name) else name))

    monkeypatch.setattr(FolderStore, "write", counted)
    for _ in range(4):
        site.advance(seat)
        assert seat.obtain() < SPARSE
        assert seat.remote.vaults.store.used_bytes() < 2.3 * site.model_bytes
    assert 1.5 < sum(written) / 4 / site.model_bytes < 1.5 + SPARSE


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({"compression": "int8", "aggregator": "median"}, 0.5, 0.65),
        ({"compression": None, "pipelines": 1}, 0, 0.05),
        ({"compression": None}, 1, 1.05),
        pytest.param(
            {"aggregator": "multi-krum", "top_k": 2}, 0, SPARSE, marks=pytest.mark.exhaustive
        ),
        pytest.param(
            {"aggregator": "trimmed-mean", "top_k": 2}, 0, SPARSE, marks=pytest.mark.exhaustive
        ),
        pytest.param(
            {"arithmetic": "portable", "outer_lr": 0.7}, 0, SPARSE, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_the_smaller_of_the_updates_and_the_model_travels(start, settings, least, most):
    seat = following(site := start(**settings))
    site.advance(seat)
    assert least <= seat.obtain() < most


def test_frozen_weights_travel_once(start):
    model = two_matrices()
    model[2].requires_grad_(False)
    site = start(model, compression=None)
    seat = site.seat()
    assert seat.obtain() > 1
    site.advance(seat)
    assert 0.5 < seat.obtain() < 0.55


def test_buffers_that_are_derived_from_the_weights_are_built_too(start):
    model = two_matrices()
    for layer in (model[2], model[4]):
        nn.utils.parametrizations.spectral_norm(layer)
    seat = following(site := start(model))
    assert any(tensor.merge == "iterate" for tensor in site.arena.spec.program.tensors)
    site.advance(seat)
    assert seat.obtain() < SPARSE


def test_a_seat_that_skipped_rounds_catches_up_by_their_updates(start):
    seat = following(site := start())
    for _ in range(3):
        site.advance()
    assert seat.obtain() < 2 * SPARSE
    for _ in range(MAX_INCREMENTS + 1):
        site.advance()
    assert seat.obtain() > 1


def test_a_new_seat_fetches_the_velocities_too_and_no_update_from_before_its_time(start):
    site = start()
    earlier = site.advance()
    site.attempt.hires[0, 0] += 1
    hired = site.attempt._staff(0), *site.job.pipelines[1:]
    site.attempt.amend(pipelines=hired, previous_updates={})
    site._open(site.job.model, site.job.history)
    seat = site.seat()
    assert 2 < seat.obtain() < 2.1
    for delivery in earlier.values():
        for digest in delivery.update.parts.values():
            with pytest.raises(RefusedError, match="only the increments"):
                seat.remote.fetch("work/1-1", [digest])
    site.advance(seat)
    assert seat.obtain() < SPARSE


def readable_parts(site, seat, deliveries):
    """The parts of which the seat can fetch another pipeline's update."""
    found, attempt = set(), site.job.history[-1]
    for address, delivery in deliveries.items():
        if attempt.seat(address).pipeline != seat.seat.pipeline:
            for number, digest in delivery.update.parts.items():
                try:
                    seat.remote.fetch(work_name(attempt), [digest])
                except RefusedError:
                    continue
                found.add(number)
    return found


def test_a_stage_follows_and_can_read_only_its_own_parts(start):
    seat = following(site := start(stages=2, pipelines=2), stage=1)
    deliveries = site.advance(seat)
    assert seat.obtain() < SPARSE / 2
    own = set(site.arena.spec.held_parts(site.arena.cuts, 1))
    assert set() < readable_parts(site, seat, deliveries) <= own
    others = [v for n, v in site.snapshot().optimizer_state.items() if n not in own]
    with pytest.raises(RefusedError, match="only its own stage"):
        seat.remote.fetch(MODELS, others[:1])


def test_updates_that_would_save_nothing_stay_secret(start):
    site = start(compression=None)
    assert not readable_parts(site, site.seat(), site.advance())


def test_a_federated_member_never_gets_the_update_of_another(start):
    seat = following(site := start())
    site.service.job_store.job(site.job).mode = Federated(site.arena.spec)
    deliveries = site.advance(seat)
    assert not readable_parts(site, seat, deliveries)
    assert 1 < seat.obtain() < 1.05


def test_a_late_seat_reads_the_model_of_its_own_round_and_no_later_one(start):
    seat = following(site := start())
    late = replace(site.job.current, late_event=1, pipelines=site.job.pipelines[:1])
    deliveries = site.advance()
    site.amend(
        current=replace(site.job.current, pipelines=site.job.pipelines[1:]), open_late=(late,)
    )
    assert not readable_parts(site, seat, deliveries)
    with pytest.raises(RefusedError, match="only its own stage"):
        seat.remote.fetch_model(site.job.model)
    seat.remote.vaults.delete(MODELS)
    seat.remote.fetch_model(late.start_model, lambda snapshot: snapshot.parts)


def test_a_provisional_model_is_built_while_its_round_is_open(start):
    seat = following(site := start())
    before, attempt = site.job, site.attempt
    deliveries = site.advance()
    after, closed = site.job, site.job.history[-1]
    report = site.attempt.trainers.past.last_report
    made = attempt.context.mode.combiner_type(attempt.context, None).recall(deliveries, report)
    assert isinstance(made, Combination)
    site.jobs[1] = replace(before, current=(sealed := replace(closed, outcome=None)))
    site.service.provisional.offer(1, sealed, deliveries, made)
    context, sent = seat.remote.context(after.current), seat.wire.down.size_bytes
    assert after.model in seat.model.obtain(context, context.task(seat.seat), lambda: True)
    assert seat.wire.down.size_bytes - sent < SPARSE * site.model_bytes


def largest_part(site):
    parts = site.arena.spec.parts
    return max(range(len(parts)), key=lambda number: parts[number].size_bytes)


def damage(vault, digest):
    path = vault.store.path / vault.stored_name(digest)
    path.write_bytes(path.read_bytes()[:-1] + b"?!")


def test_damage_to_one_part_costs_that_part_and_its_velocity(start):
    seat = following(site := start())
    damage(seat.remote.vaults[MODELS], site.snapshot().parts[largest_part(site)])
    site.advance(seat)
    assert 0.9 < seat.obtain() < 1 + SPARSE
    site.advance(seat)
    assert seat.obtain() < SPARSE


def test_an_update_that_the_validator_has_lost_is_done_without(start):
    seat = following(site := start())
    other = site.advance(seat)[site.attempt.seat(1).address]
    damage(site.vaults["work/2-1"], other.update.parts[largest_part(site)])
    assert seat.obtain() > 1


def wrong_momentum(arguments):
    spec, plan, *rest = arguments
    (increment,) = plan.increments
    increment = replace(increment, aggregation=replace(increment.aggregation, momentum=0.4))
    return spec, dataclasses.replace(plan, increments=(increment,)), *rest


def crash(_):
    raise WorkerDiedError("The worker process died.")


@pytest.mark.parametrize("fault", [wrong_momentum, crash])
def test_a_seat_that_cannot_build_the_model_fetches_it_and_soon_stops_trying(start, fault):
    seat = following(site := start())
    seat.tamper, sizes = fault, []
    for _ in range(3):
        site.advance(seat)
        sizes.append(seat.obtain())
    assert min(sizes) > 1 and sizes[-1] < 1.02
    assert seat.remote.vaults.store.used_bytes() < 1.2 * site.model_bytes


def test_a_validator_that_knows_no_increments_gives_whole_parts(start, monkeypatch):
    unknown = dataclasses.replace(held_model.GET_INCREMENTS, name="job.unknown")
    monkeypatch.setattr(held_model, "GET_INCREMENTS", unknown)
    seat = following(site := start())
    site.advance(seat)
    assert 1 < seat.obtain() < 1.05
