"""The next model is the same whoever builds it, and in however many pieces."""

from unittest import mock

import pytest
import torch
from msgspec import structs
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from tdml.core import FormatError, decode, encode
from tdml.core.blobs import DiscardedBlobs, MemoryBlobs
from tdml.judging.context import Stores
from tdml.modes.local_sgd import aggregate as by_chunk
from tdml.modes.local_sgd.aggregate import aggregate, chunks_of
from tdml.training import parts
from tdml.training.aggregate import Aggregation, NextPart, aggregate_parts, parts_read
from tdml.training.parts import Snapshot
from tests.end_to_end.jobs import blobs, small_job
from tests.training.harness import Trial, UnpinnedExecutor

LOSSES, COUNTS, SCALES = {0: 0.3, 1: 0.1, 2: 0.2}, {0: 3.0, 1: 4.0, 2: 7.0}, {1: 0.3}


class ThreeWorkers(UnpinnedExecutor):
    workers = 3


@pytest.fixture(scope="module")
def trained():
    """A job, a model of it that has velocities, and three updates."""
    torch.manual_seed(0)
    features = blobs(1)[0].shape[1]
    layers = spectral_norm(nn.Linear(features, 64)), nn.BatchNorm1d(64), nn.Linear(64, 64)
    network = nn.Sequential(*layers, nn.ReLU(), spectral_norm(nn.Linear(64, 8)))
    network[0].parametrizations.weight.original.requires_grad_(False)
    settings = {"pipelines": 3, "compression": "sparse", "outer_momentum": 0.5, "outer_lr": 0.7}
    with mock.patch.object(parts, "PART_BYTES", 600):
        trial = Trial(small_job(network, **settings))
    updates = {n: trial.deliveries(pipeline=n)[0].update.parts for n in LOSSES}
    return trial, next_model(trial, trial.prepared.model_digest, updates)[1], updates


def next_model(trial, start, updates, executor=None, **rule):
    notice, store = structs.replace(trial.prepared.notice, **rule), trial.blobs
    job = executor or UnpinnedExecutor(), trial.spec, notice, 2, start
    return aggregate(*job, LOSSES, updates, Stores(store, store, {}, store), store, COUNTS, SCALES)


@pytest.mark.parametrize("rule", ["top-k", "median", "multi-krum"])
def test_several_workers_build_the_model_that_one_does(trained, rule, monkeypatch):
    alone = next_model(*trained, aggregator=rule, top_k=2)
    monkeypatch.setattr(by_chunk, "MIN_CHUNK_BYTES", 1)
    assert len(chunks_of(trained[0].spec, 3)) > 1
    assert next_model(*trained, ThreeWorkers(), aggregator=rule, top_k=2) == alone


def test_a_small_model_goes_to_one_worker(trained):
    spec = trained[0].spec
    assert chunks_of(spec, 8) == [[n for n, part in enumerate(spec.parts) if part.mutable]]


def test_a_part_is_built_from_the_record_and_the_blobs_of_the_parts_that_it_reads(trained):
    trial, start, updates = trained
    spec, (how, model) = trial.spec, next_model(*trained)
    how = decode(encode(how), Aggregation)
    old, new = Snapshot.read(start, trial.blobs), Snapshot.read(model, trial.blobs)
    counts = set()
    for number in updates[0]:
        held, read = MemoryBlobs(), parts_read(spec, how, [number])
        codes = [updates[each][n] for each in how.pipelines for n in read if n in updates[0]]
        for digest in (*old.digests_of(read, old.optimizer_state), *codes):
            held.put(trial.blobs.get(digest))
        built = aggregate_parts(spec, how, old, updates, [number], held, held, DiscardedBlobs())
        assert built == {number: NextPart(new.parts[number], new.optimizer_state.get(number))}
        counts.add(len(read))
    assert min(counts) == 1 < max(counts)  # derived buffers need their weight's part


@pytest.mark.parametrize(
    "flaw", [{"rule": "mode"}, {"pipelines": (1, 0)}, {"weights": (1.0,)}, {"best": 2}]
)
def test_a_record_that_contradicts_itself_is_refused(flaw):
    sound = {"rule": "mean", "pipelines": (0, 1), "trim": 0, "best": 1, "momentum": 0.0}
    assert decode(encode(sound), Aggregation).best == 1
    with pytest.raises(FormatError):
        decode(encode(sound | flaw), Aggregation)
