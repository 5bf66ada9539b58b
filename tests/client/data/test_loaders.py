"""A job trains on the very batches that its DataLoader yields, whatever their shapes."""

import copy
import tracemalloc
from collections import namedtuple
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset as Table
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
)

from tdml.core import FormatError
from tdml.core.blobs import DiscardedBlobs, MemoryBlobs
from tdml.graph.ir import Program
from tdml.graph.shapes import BatchShape
from tdml.modes import mode_named, mode_of
from tdml.proof import probe as probing
from tdml.protocol.state import Seat
from tdml.scheduling.validation import validate_spec
from tdml.training.batching import open_shard, shapes_at, validation_batches
from tdml.training.data import Padding, join
from tdml_client import Job, JobError, JobWarning
from tdml_client.data import batch_dealing, loader_reading
from tdml_client.data.training_data import TrainingData
from tdml_client.recipe import recipe_for
from tdml_client.steps import TrainingStep
from tdml_client.terms import terms_of
from tests.end_to_end.jobs import blobs, small_model
from tests.training.harness import Trial, largest_gap

WORDS = 20


def texts(count=40, longest=12, seed=0):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, longest + 1, (count,), generator=random)
    rows = [torch.randint(1, WORDS, (int(n),), generator=random) for n in lengths]
    return [(row, row[0] % 3) for row in rows]


def padded(items, side="right"):
    ids = pad_sequence([ids for ids, _ in items], batch_first=True, padding_side=side)
    return ids, ids != 0, torch.stack([label for _, label in items])


class Pooled(nn.Module):
    """Padding changes what it gives, so any other padding than the collator's would show."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(WORDS, 8), nn.Linear(8, 8)
        self.positions, self.head = nn.Parameter(torch.randn(12, 8)), nn.Linear(8, 3)

    def forward(self, ids, mask):
        states = self.mix(self.embed(ids) + self.positions[: ids.shape[1]]).tanh()
        return self.head(states.mean(1) + (states * mask[..., None]).sum(1) / ids.shape[1])


def positional_loss(model, batch):
    *inputs, target = batch
    return F.cross_entropy(model(*inputs), target)


def job_for(model, train, **given):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    defaults = {"loss": F.cross_entropy, "optimizer": optimizer, "epochs": 3}
    return Job(model, train=train, **defaults | given)


def assert_trains_as_its_loop(job, loss_of=positional_loss, stages=1):
    torch.manual_seed(7)
    trial = Trial(job)
    validate_spec(trial.spec, terms_of(job, trial.prepared), trial.prepared.notice)
    trained, before = trial.train(stages), copy.deepcopy(job.model.state_dict())
    torch.manual_seed(7)
    for _ in range(job.epochs):
        for batch in job.train:
            job.optimizer.zero_grad()
            loss_of(job.model, batch).backward()
            job.optimizer.step()
    assert largest_gap(before, trained) > 0.01
    assert largest_gap(job.model.state_dict(), trained) < 1e-5
    return trial


def stored(job, shards=1):
    """Each shard's steps as they are read back, and the shards."""
    store = MemoryBlobs()
    data = TrainingData(job, [store] * shards, store, lambda sample: None)
    program = Program(None, None, (), data.sample.columns)
    recipe = recipe_for(job, mode_named(job.mode), data.listed, shards, shards)
    readers = [open_shard(recipe, program, each, 0, store) for each in data.listed.shards]
    return [list(map(read, range(data.listed.steps))) for read in readers], data.listed.shards


class Noisy(Dataset):
    rows, labels = blobs(32)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.randn(12), self.labels[index]


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(TensorDataset(*blobs(33)), batch_size=8, shuffle=True),
        lambda: DataLoader(Noisy(), batch_size=8, shuffle=True),
        lambda: DataLoader(Noisy(), batch_size=8, num_workers=2, multiprocessing_context="fork"),
        lambda: DataLoader(Noisy(), 8, sampler=WeightedRandomSampler(torch.arange(32.0), 20)),
        lambda: DataLoader(Noisy(), batch_sampler=[[0, 1, 2], [3], [4, 4, 5, 6, 7]]),
    ],
    ids=["shuffled", "augmented", "workers", "weighted", "batch sampler"],
)
def test_a_loader_gives_the_loops_weights(loader):
    assert_trains_as_its_loop(job_for(small_model(), loader()))


@pytest.mark.parametrize(("side", "stages"), [("right", 1), ("left", 1), ("right", 3)])
def test_batches_of_varying_length_keep_the_collators_padding(side, stages):
    loader = DataLoader(texts(), 4, shuffle=True, collate_fn=partial(padded, side=side))
    trial = assert_trains_as_its_loop(job_for(Pooled(), loader, stages=stages), stages=stages)
    (shard,) = trial.spec.shards
    assert len(shard.batches.shapes) > 3
    assert shard.rows == len({(*ids.tolist(), int(label)) for ids, label in texts()})


def test_a_scheduler_can_advance_with_each_epoch():
    job = job_for(model := small_model(), DataLoader(TensorDataset(*blobs(20)), 8))
    scheduler = torch.optim.lr_scheduler.StepLR(job.optimizer, 1, gamma=0.5)
    trained = Trial(replace(job, lr_schedule=scheduler, lr_interval="epoch")).train()
    for _ in range(job.epochs):
        for batch in job.train:
            job.optimizer.zero_grad()
            positional_loss(model, batch).backward()
            job.optimizer.step()
        scheduler.step()
    assert largest_gap(model.state_dict(), trained) < 1e-6


def test_a_trainer_is_probed_on_every_shape_that_it_will_meet():
    loader = DataLoader(texts(41), 6, shuffle=True, collate_fn=padded)
    trial = Trial(job_for(Pooled(), loader, pipelines=2, micro_batches=2))
    spec = trial.spec
    for number, shard in enumerate(spec.shards):
        probe = mode_of(spec).placement.probe(Seat("", number, 0), trial.cuts(1))
        met = {s for n in range(spec.recipe.total_steps) for s in shapes_at(spec.recipe, shard, n)}
        assert set(probe.shapes) == met
        assert len(met) > 3


def test_the_probe_of_a_model_that_divides_by_its_mask_is_not_all_nan(monkeypatch):
    class Mean(Pooled):
        def forward(self, ids, mask):
            pooled = (self.embed(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
            return self.head(pooled)

    def collate(items):
        ids, mask, labels = padded(items)
        return ids, mask.long(), labels

    trial, seen = Trial(job_for(Mean(), DataLoader(texts(), 4, collate_fn=collate))), []
    kind = type(trial.spec.arithmetic)
    monkeypatch.setattr(kind, "pack", lambda _, tensors: seen.extend(tensors.values()) or [b""])
    probe = mode_of(trial.spec).placement.probe(Seat("", 0, 0), trial.cuts(1))
    probing.run_probe(trial.spec, probe, "cpu")
    assert len(seen) > len(probe.shapes)
    assert all(each.isfinite().all() and each.any() for each in seen)


def test_a_model_with_two_columns_of_labels_gets_no_accuracy():
    class Spans(Pooled):
        def forward(self, ids, start, end):
            scores = super().forward(ids, ids != 0)
            loss = F.cross_entropy(scores, start) + F.cross_entropy(-scores, end)
            return {"loss": loss, "logits": scores}

    ids, _, labels = padded(texts())
    rows = {"ids": ids, "start": labels, "end": 2 - labels}
    assert Trial(job_for(Spans(), rows, loss=None)).score().accuracy is None


def test_too_many_shapes_are_refused(monkeypatch):
    monkeypatch.setattr(batch_dealing, "MAX_SHAPES", 3)
    with pytest.raises(JobError, match=r"more than 3 distinct shapes.*pad_to_multiple_of"):
        Trial(job_for(Pooled(), DataLoader(texts(), 2, collate_fn=padded)))


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(-1, 2), min_size=1, max_size=5), min_size=4, max_size=12),
    st.sampled_from([torch.int64, torch.bool, torch.bfloat16]),
    st.sampled_from(["left", "right"]),
    st.integers(1, 3),
)
def test_any_batches_are_read_back_as_they_were_given(rows, dtype, side, shards):
    def collate(items):
        values = [torch.tensor(row).to(dtype) for _, row in items]
        column = pad_sequence(values, batch_first=True, padding_side=side)
        return torch.tensor([index for index, _ in items]), column

    loader = DataLoader(list(enumerate(rows, 100)), 4, shuffle=True, collate_fn=collate)
    job = job_for(nn.Linear(1, 1), loader, epochs=2)
    torch.manual_seed(0)
    read, _ = stored(job, shards)
    torch.manual_seed(0)
    for step, (indices, column) in enumerate(batch for _ in range(2) for batch in loader):
        found = join([piece for shard in read for piece in shard[step]])
        assert torch.equal(found["1"][found["0"].argsort()], column[indices.argsort()])


def test_several_pipelines_share_each_batch_evenly_and_store_few_rows_twice():
    rows, labels = blobs(1024)
    loader = DataLoader(TensorDataset(rows, labels), 64, shuffle=True)
    torch.manual_seed(0)
    read, shards = stored(job_for(small_model(), loader, epochs=5), 4)
    assert {len(step[0]["0"]) for shard in read for step in shard} == {16}
    assert 1024 <= sum(shard.rows for shard in shards) < 1.25 * 1024


def test_a_batch_too_short_for_every_pipeline_is_still_trained_on():
    loader = DataLoader(TensorDataset(*blobs(17)), 8)
    trial = Trial(job_for(small_model(), loader, pipelines=4))
    recipe, shards = trial.spec.recipe, trial.spec.shards
    assert sorted(len(shapes_at(recipe, shard, 2)) for shard in shards) == [0, 0, 0, 1]
    assert sum(shard.batches.rows for shard in shards) == 3 * 17
    assert all(tensor.isfinite().all() for tensor in trial.train().values())


def test_the_clients_memory_does_not_grow_with_the_data():
    def peak_bytes(count):
        data = TensorDataset(torch.arange(count * 64.0).view(count, 64), torch.zeros(count))
        job = job_for(nn.Linear(64, 1), DataLoader(data, 100), validation=data[:8], epochs=1)
        tracemalloc.start()
        TrainingData(job, [DiscardedBlobs()], DiscardedBlobs(), lambda sample: None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    # A table of the rows' hashes would take over 100 bytes for each.
    assert peak_bytes(20_000) - peak_bytes(4_000) < 40 * 16_000


def test_a_sampler_that_asks_for_the_epoch_is_told():
    data = TensorDataset(torch.arange(16.0)[:, None], torch.zeros(16))
    loader = DataLoader(data, 16, sampler=DistributedSampler(data, 1, 0))
    (steps,), _ = stored(job_for(nn.Linear(1, 1), loader, epochs=2))
    assert steps[0][0]["0"].tolist() != steps[1][0]["0"].tolist()


def test_a_shuffled_stream_is_told_the_epoch_too():
    table = Table.from_dict({"x": [[float(n)] for n in range(16)], "labels": [0.0] * 16})
    stream = table.to_iterable_dataset().shuffle(seed=0).with_format("torch")
    (steps,), _ = stored(job_for(nn.Linear(1, 1), DataLoader(stream, 16), epochs=2))
    assert steps[0][0]["x"].tolist() != steps[1][0]["x"].tolist()


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


def test_an_endless_stream_is_read_for_as_many_steps_as_the_job_has(monkeypatch):
    def endless():
        while True:
            yield torch.randn(12), 1

    loader = DataLoader(Stream(endless), 4)
    spec = Trial(job_for(small_model(), loader, epochs=None, rounds=2, steps_per_round=7)).spec
    assert (spec.recipe.total_steps, spec.shards[0].rows) == (14, 56)
    assert spec.shards[0].batches.cut_short
    monkeypatch.setattr(loader_reading, "_MAX_UNSIZED_ROWS", 100)
    with pytest.raises(JobError, match="validation has no length"):
        Trial(job_for(small_model(), blobs(8), validation=loader))


Query = namedtuple("Query", ["ids", "mask"])


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = Pooled()

    def forward(self, query, document, title, spans, both, unused=None):
        return self.tower(query.ids, query.mask) + (self.tower(**document) if both else 0)


def test_a_nested_batch_reaches_the_model_in_its_own_containers():
    def collate(items):
        ids, mask, labels = padded([first for first, _ in items])
        other = dict(zip(["ids", "mask"], padded([second for _, second in items]), strict=False))
        extras = {"title": ["text"] * len(items), "unused": None, "both": True}
        extras["spans"] = [[1] * (len(first[0]) > 1) for first, _ in items]  # ragged in some
        return {"query": Query(ids, mask), "document": other, "labels": labels} | extras

    def loss_of(model, batch):
        labels = batch.pop("labels")
        return F.cross_entropy(model(**batch), labels)

    loader = DataLoader(list(zip(texts(), texts(seed=1), strict=True)), 4, collate_fn=collate)
    trial = assert_trains_as_its_loop(job_for(TwoTowers(), loader), loss_of)
    assert [column.lengths for column in trial.spec.program.columns] == [
        *([{0: 0}] * 2 + [{0: 1}] * 2),
        {},
    ]


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bag = nn.EmbeddingBag(WORDS, 3)

    def forward(self, ids, offsets):
        return self.bag(ids, offsets)


def end_to_end(items):
    lengths = torch.tensor([0] + [len(ids) for ids, _ in items[:-1]])
    labels = torch.stack([label for _, label in items])
    return torch.cat([ids for ids, _ in items]), lengths.cumsum(0), labels


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.gru = nn.Embedding(WORDS, 4), nn.GRU(4, 3)

    def forward(self, ids):
        return self.gru(self.embed(ids))[0][-1]


def time_major(items):
    return pad_sequence([ids for ids, _ in items]), torch.stack([label for _, label in items])


@pytest.mark.parametrize(("model", "collate"), [(Bags, end_to_end), (Recurrent, time_major)])
def test_a_batch_without_its_rows_first_is_kept_whole(model, collate):
    loader = DataLoader(texts(42), 4, shuffle=True, collate_fn=collate)
    held = DataLoader(texts(10, seed=1), 4, collate_fn=collate)
    right = [model()(*batch[:-1]).argmax(1) == batch[-1] for batch in held]
    trial = assert_trains_as_its_loop(job_for(model(), loader, validation=held))
    assert trial.score().accuracy == pytest.approx(torch.cat(right).float().mean().item())
    with pytest.raises(JobError, match="cannot be cut up for several pipelines"):
        Trial(job_for(model(), loader, pipelines=2))


class Matching(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = small_model()

    def forward(self, left, right):
        return self.tower(left) @ self.tower(right).T


def test_labels_that_point_at_the_batchs_own_rows_keep_it_whole():
    def collate(items):
        rows = torch.stack([row for row, _ in items])
        return rows, rows.flip(1), torch.arange(len(rows))

    assert_trains_as_its_loop(
        job_for(Matching(), DataLoader(TensorDataset(*blobs(20)), 8, collate_fn=collate))
    )


def test_likely_mistakes_with_the_data_are_warned_of():
    rows, loss = torch.randn(32, 12), F.mse_loss
    ready = list(DataLoader(TensorDataset(rows, rows[:, :3]), 4))
    with pytest.warns(JobWarning, match="look like batches.*batch_size=None"):
        Trial(job_for(small_model(), ready, loss=loss))
    with pytest.warns(JobWarning, match="rows that it also trains on"):
        trial = Trial(job_for(small_model(), DataLoader(ready, None), loss=loss, patience=1))
    assert trial.spec.recipe.total_steps == 3 * 8


def test_a_list_of_batches_that_its_program_cannot_take_is_declined():
    trial = Trial(job := job_for(Pooled(), DataLoader(texts(), 4, collate_fn=padded)))
    (shard,), terms = trial.spec.shards, terms_of(job, trial.prepared)
    for change in (
        {"shapes": (BatchShape(4, (13,)),) * len(shard.batches.shapes)},
        {"steps": ((len(shard.batches.shapes),),)},
        {"steps": ((),), "order": ()},
        {"order": shard.batches.order * 2},
        {"padding": {"0": Padding(9, 0)}},
    ):
        forged = structs.replace(shard, batches=structs.replace(shard.batches, **change))
        with pytest.raises(FormatError, match="lists batches that do not suit"):
            validate_spec(
                structs.replace(trial.spec, shards=(forged,)), terms, trial.prepared.notice
            )


class Accumulating(TrainingStep):
    accumulation = 3

    def __init__(self, micro_weights):
        self.micro_weights = micro_weights

    def __call__(self, model, batch):
        return positional_loss(model, batch)


@pytest.mark.parametrize("weights", [None, "equal", "fixed"])
def test_a_framework_accumulates_over_batches_of_several_shapes(weights):
    loader, model = DataLoader(texts(18), 4, collate_fn=padded), Pooled()
    job = job_for(model, loader, loss=Accumulating(weights), epochs=1)
    trained, batches = Trial(job).train(), list(loader)
    for step in (batches[:3], batches[3:]):
        job.optimizer.zero_grad()
        for batch in step:
            by_rows = len(batch[0]) / sum(len(each[0]) for each in step)
            share = {None: by_rows, "equal": 1 / len(step), "fixed": 1 / 3}[weights]
            (positional_loss(model, batch) * share).backward()
        job.optimizer.step()
    assert largest_gap(model.state_dict(), trained) < 1e-6


@pytest.mark.parametrize("train_is_loader", [True, False])
@pytest.mark.parametrize("validation_is_loader", [True, False])
def test_rows_and_loaders_go_together(train_is_loader, validation_is_loader):
    def data(items, is_loader):
        return DataLoader(items, 4, collate_fn=padded) if is_loader else padded(items)

    model, held = Pooled(), texts(22, longest=9 if train_is_loader else 12, seed=1)
    validation = data(held, validation_is_loader)
    job = job_for(model, data(texts(), train_is_loader), validation=validation)
    trial, batches = Trial(job), list(validation) if validation_is_loader else [validation]
    validate_spec(trial.spec, terms_of(job, trial.prepared), trial.prepared.notice)
    due = sum(positional_loss(model, batch).item() * len(batch[0]) for batch in batches) / 22
    assert trial.score().loss == pytest.approx(due, rel=1e-5)
    assert all(tensor.isfinite().all() for tensor in trial.train().values())
    if validation_is_loader:
        spec = trial.spec
        found = validation_batches(spec.recipe, spec.program, spec.folds, trial.blobs)
        assert [each["0"].tolist() for each in found] == [each[0].tolist() for each in batches]


class ByLength(Pooled):
    def __init__(self, depends):
        super().__init__()
        self.depends = depends

    def forward(self, ids, mask):
        return super().forward(ids, mask) * self.depends(ids.shape[1])


class PicksAToken(Pooled):
    def forward(self, ids):
        return self.head(self.embed(ids)[ids == 7]).reshape(len(ids), 3)


MARKED = DataLoader(TensorDataset(torch.tensor([[3, 7, 4]] * 8), torch.arange(8) % 3), 4)


class Divides(Pooled):
    def forward(self, ids, mask):
        return super().forward(ids, mask) / (mask.sum(1, keepdim=True) * 0)


class Packs(Recurrent):
    def forward(self, ids, mask):
        packed = pack_padded_sequence(self.embed(ids), mask.sum(1), True, enforce_sorted=False)
        return self.gru(packed)[1][0]


class BySize(Pooled):
    def forward(self, ids, mask):
        return super().forward(ids, mask) * (2 if ids.numel() > 100 else 1)


SHORT_AND_LONG = DataLoader(texts(16, longest=3) + texts(16), 16, collate_fn=padded)


class ReadsText(Pooled):
    def forward(self, ids, mask, names):
        return super().forward(ids, mask) * len(names[0])


def with_names(items):
    ids, mask, labels = padded(items)
    return ids, mask, ["a name"] * len(items), labels


def with_nan(items):
    rows, labels = torch.utils.data.default_collate(items)
    return rows.index_fill(0, torch.tensor(2), torch.nan), labels


def sometimes_flagged(items):
    ids, mask, labels = padded(items)
    return {"ids": ids, "mask": mask, "labels": labels} | ({"flip": True} if labels[0] else {})


def batch_norm():
    return nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 3))


TEXTS, ROWS = DataLoader(texts(), 2, collate_fn=padded), TensorDataset(*blobs(17))
ONCE = iter(ROWS)
REFUSED = {
    "a branch on the length": (ByLength(lambda n: 2 if n > 10 else 1), TEXTS, {}, "both lengths"),
    "a branch on the size": (BySize(), SHORT_AND_LONG, {}, "does not hold for"),
    "a token in each row": (PicksAToken(), MARKED, {}, "fails on rows of made-up integers"),
    "no loss": (Divides(), TEXTS, {}, "before any training"),
    "packing": (Packs(), TEXTS, {}, "packs its sequences"),
    "a class": (Pooled(), TEXTS, {"loss": nn.CrossEntropyLoss}, "Give an instance"),
    "a loop over it": (ByLength(lambda n: len(range(n))), TEXTS, {}, 'padding="max_length"'),
    "too long": (Pooled(), DataLoader(texts(longest=14), 2, collate_fn=padded), {}, "row \\d+ of"),
    "text": (ReadsText(), DataLoader(texts(), 2, collate_fn=with_names), {}, "reads '2'"),
    "NaN": (small_model(), DataLoader(ROWS, 17, collate_fn=with_nan), {}, "Row 2 of train has NaN"),
    "a flag": (Pooled(), DataLoader(texts(), 2, collate_fn=sometimes_flagged), {}, "the flags"),
    "an object": (
        Pooled(),
        DataLoader(texts(), 2, collate_fn=lambda _: object()),
        {},
        "is a object",
    ),
    "one row": (batch_norm(), DataLoader(ROWS, 8), {}, "drop_last=True"),
    "empty": (small_model(), DataLoader(ROWS, 32, drop_last=True), {}, "gives no batch"),
    "one pass": (small_model(), DataLoader(Stream(lambda: ONCE), 4), {}, "no batch in epoch 2"),
    "two sizes": (small_model(), DataLoader(ROWS, 8), {"batch_size": 4}, "Leave batch_size out"),
    "few rows": (small_model(), DataLoader(ROWS, 2), {"pipelines": 4}, "too few for 4 pipeline"),
    "endless": (small_model(), DataLoader(ROWS, 2), {"epochs": 10**9}, "Lower epochs"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_with_the_way_out(name):
    model, loader, given, message = REFUSED[name]
    with pytest.raises(JobError, match=message):
        Trial(job_for(model, loader, **given))
