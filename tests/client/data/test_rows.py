"""Data in any of the usual shapes becomes the same shards, and is read as a stream."""

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset as Table
from datasets import DatasetDict
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from tdml.core.blobs import MemoryBlobs
from tdml.training.data import join, read_chunk
from tdml_client import Job, JobError
from tdml_client.data.rows import Rows
from tdml_client.data.sharding import deal
from tests.training.harness import Trial

LABELS = torch.arange(103)
INPUTS = LABELS[:, None] + torch.tensor([0.0, 0.5])


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def rows_of(data, label="train"):
    return Rows(data, label, keep_doubles=False)


def dealt(train, validation=None, seed=0):
    blobs = MemoryBlobs()
    held = validation and rows_of(validation, "validation")
    return [
        [join([read_chunk(chunk, blobs) for chunk in shard.chunks]) for shard in kind]
        for kind in deal(rows_of(train), held, [blobs] * 4, blobs, seed, lambda row: None)
    ]


def labels(shards):
    return [shard["1"].tolist() for shard in shards]


@pytest.mark.parametrize(
    "data",
    [
        (INPUTS, LABELS),
        (INPUTS.double().numpy(), LABELS.numpy()),
        (INPUTS.tolist(), LABELS.tolist()),
        TensorDataset(INPUTS, LABELS),
        list(zip(INPUTS, LABELS.tolist(), strict=True)),
        {"0": INPUTS, "1": LABELS},
        [{"0": x, "1": y} for x, y in zip(INPUTS, LABELS, strict=True)],
        Stream(lambda: zip(INPUTS, LABELS, strict=True)),
    ],
    ids=["tensors", "arrays", "lists", "dataset", "rows", "dict", "dict-rows", "stream"],
)
def test_every_row_lands_whole_in_one_shard_or_fold(data):
    shards, folds = dealt(data)
    everything = join([*shards, *folds])
    assert sorted(everything["1"].tolist()) == LABELS.tolist()
    assert everything["0"].dtype == torch.float32
    assert torch.equal(everything["0"], INPUTS[everything["1"]])
    assert sorted(map(len, labels(shards))) == [23, 23, 23, 24]
    assert list(map(len, labels(folds))) == [5, 5]


def test_the_seed_alone_decides_the_deal():
    first, again, other = (labels(dealt((INPUTS, LABELS), seed=seed)[0]) for seed in (0, 0, 1))
    assert first == again != other


def test_a_given_validation_set_stays_apart_from_the_shards():
    shards, folds = dealt((INPUTS[:80], LABELS[:80]), (INPUTS[80:], LABELS[80:]))
    assert sorted(join(shards)["1"].tolist()) == list(range(80))
    assert sorted(join(folds)["1"].tolist()) == list(range(80, 103))


def test_a_data_set_is_written_as_it_is_read():
    row_bytes, count = 2**16, 640

    class Wide(Dataset):
        read = 0

        def __len__(self):
            return count

        def __getitem__(self, index):
            self.read += 1
            return torch.zeros(row_bytes // 4), index

    class Sink:
        written_bytes = most_held_bytes = 0

        def put(self, pieces):
            held = source.read * row_bytes - self.written_bytes
            self.most_held_bytes = max(self.most_held_bytes, held)
            self.written_bytes += len(b"".join(pieces))
            return "0" * 64

    source, sink = Wide(), Sink()
    deal(rows_of(source), None, [sink] * 2, sink, 0, lambda row: None)
    assert sink.written_bytes >= count * row_bytes > 4 * sink.most_held_bytes


FRAME = pd.DataFrame(
    {
        "size": [1.5, 2.5, 3.5],
        "rooms": pd.array([1, None, 3], dtype="Int64"),
        "colour": ["red", "blue", "red"],
    }
)


@pytest.mark.parametrize("form", [lambda x: x, pd.DataFrame.convert_dtypes, pd.DataFrame.to_numpy])
def test_a_frame_of_mixed_types_becomes_floats(form):
    frame = pd.get_dummies(FRAME.fillna(2)).set_axis([7, 3, 5])
    sample = rows_of((form(frame), frame["rooms"].astype("category"))).sample
    assert sample["0"].tolist() == [[1.5, 1, 0, 1], [2.5, 2, 1, 0], [3.5, 3, 0, 1]]
    assert (sample["0"].dtype, sample["1"].dtype) == (torch.float32, torch.int64)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, query, document, labels=None):
        scores = (self.layer(query["x"]) * self.layer(document["deep"]["x"]))[:, 0]
        return {
            "logits": scores,
            "loss": None if labels is None else (scores - labels).abs().mean(),
        }


@pytest.mark.parametrize("by_row", [False, True])
def test_nested_dicts_reach_the_model_and_label_becomes_labels(by_row):
    def nested(query, document, label):
        return {"label": label, "query": {"x": query}, "document": {"deep": {"x": document}}}

    columns, model = (INPUTS, -INPUTS, LABELS.float()), Towers()
    data = list(map(nested, *columns)) if by_row else nested(*columns)
    due = model({"x": INPUTS}, {"deep": {"x": -INPUTS}}, LABELS)["loss"].item()
    assert Trial(Job(model, train=data, validation=data, loss=None)).score().loss == pytest.approx(
        due
    )


def one_pass():
    rows = zip(INPUTS, LABELS, strict=True)
    return Stream(lambda: rows)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((INPUTS, LABELS[:5]), r"differ in length: \[5, 103\]"),
        (DataLoader(TensorDataset(INPUTS, LABELS)), "its .dataset"),
        (FRAME, r"Pass \(X, y\)"),
        ((FRAME, FRAME["size"]), "column 'colour', in column 0 of train, holds .*get_dummies"),
        ((FRAME[["size", "rooms"]], FRAME["size"]), "Row 1 of train has NaN"),
        (DatasetDict(train=Table.from_dict({"x": [1]})), r"Pick one, such as data\['train'\]"),
        ({"ids": [[1, 2], [3]], "labels": [0, 1]}, "DataLoader whose collate_fn pads"),
        ("train.csv", "train is a str"),
        ([(INPUTS[0], 0)] * 9 + [(torch.zeros(3), 0)], r"Row 9 of train is .*\[3\]"),
        ((INPUTS[:2], np.array(["cat", "dog"])), "Column 1 of train .* not numbers"),
        ((INPUTS.index_fill(0, torch.tensor(7), torch.inf), LABELS), "Row 7 of train has NaN or"),
        (one_pass(), "must be repeatable"),
    ],
)
def test_bad_data_is_refused_with_the_place_of_the_fault(data, message):
    with pytest.raises(JobError, match=message):
        dealt(data)
