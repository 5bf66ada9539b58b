"""Exported models under DP-SGD, against PyTorch, Opacus and the row-by-row path."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from torch import nn

from tdml.core.blobs import MemoryBlobs
from tdml.modes.federated import sampled_rows
from tdml.modes.federated.private_round import PrivateRound
from tdml.privacy.plan import Privacy
from tdml.privacy.row_gradients import Row, RowByRow
from tdml.privacy.vectorised import Vectorised
from tdml.training.data import ShardWriter
from tdml.training.parts import Snapshot, read_parts
from tests.end_to_end.jobs import small_job
from tests.privacy.members import Noiseless, first_task, flat, run, update_of
from tests.training.harness import Trial

ROWS, LANES = 16, 5
SLOW = pytest.mark.exhaustive


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(11, 8, padding_idx=0), nn.LayerNorm(8)
        self.drop, self.head = nn.Dropout(0.3), nn.Linear(8, 11, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        hidden = self.drop(self.norm(self.words(tokens)))[:, None]
        return self.head(F.scaled_dot_product_attention(hidden, hidden, hidden)[:, 0]).mT


def cnn():
    layers = nn.Conv2d(2, 6, 3), nn.GroupNorm(2, 6), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Conv2d(6, 5, 2), nn.Tanh(), nn.Flatten(), nn.Linear(20, 3))
    return model, (torch.randn(ROWS, 2, 8, 8), torch.randint(3, (ROWS,)))


def tagger():
    labels = torch.randint(11, (ROWS, 6))
    labels[::2, -2:] = -100
    return Tagger(), (torch.randint(11, (ROWS, 6)), labels)


@cache
def trial_of(case):
    torch.manual_seed(0)
    model, rows = case()
    settings = {"train": "own", "validation": rows, "epsilon": 3, "delta": 1e-5, "pipelines": 1}
    settings |= {"batch_size": ROWS, "rounds": 1, "steps_per_round": 1}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    return Trial(small_job(model, optimizer=optimizer, **settings)), rows


def task_of(case, clip, **recipe):
    trial, rows = trial_of(case)
    recipe = structs.replace(trial.spec.recipe, privacy=Privacy(3, 1e-5, clip), **recipe)
    spec = structs.replace(trial.spec, recipe=recipe)
    return first_task(spec, trial.prepared.model_digest, trial.blobs, rows)


def paths_of(case):
    """Both, with their state and the rows. Row n is in lane n, for as many as there are."""
    trial, columns = trial_of(case)
    spec, blobs = trial.spec, trial.blobs
    state = read_parts(spec.parts, Snapshot.read(trial.prepared.model_digest, blobs), blobs)
    trained = [each.name for each in spec.program.tensors if each.role == "trainable"]
    named = dict(zip((each.name for each in spec.program.columns), columns, strict=True))
    rows = [
        Row({name: c[n : n + 1].clone() for name, c in named.items()}, (n << 32) + n)
        for n in range(LANES)
    ]
    reference = RowByRow(spec.program, spec.graph, trained, "cpu", spec.arithmetic)
    return reference, Vectorised.for_graph(spec.program, state, trained, "cpu", LANES), state, rows


@pytest.mark.parametrize(
    "recipe", [{}, {"micro_batches": ROWS}, pytest.param({"arithmetic": "portable"}, marks=SLOW)]
)
def test_with_no_noise_and_no_clipping_a_step_is_the_plain_loops(recipe):
    trial, (images, labels) = trial_of(cnn)
    model = copy.deepcopy(trial.job.model)
    F.cross_entropy(model(images), labels).backward()
    due = {name: -parameter.grad for name, parameter in model.named_parameters()}
    found = update_of(task_of(cnn, 1e9, **recipe), Noiseless())
    torch.testing.assert_close(found, due, atol=1e-5, rtol=0)


@SLOW
@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("micro_batches", [1, ROWS])
def test_the_clipped_sum_is_that_of_opacus(micro_batches):
    opacus = pytest.importorskip("opacus")
    trial, (images, labels) = trial_of(cnn)
    model, clip = copy.deepcopy(trial.job.model), 3.0
    model[2].inplace = False
    plain = torch.optim.SGD(model.parameters(), lr=1)
    settings = {"noise_multiplier": 0, "max_grad_norm": clip, "expected_batch_size": ROWS}
    F.cross_entropy(opacus.GradSampleModule(model)(images), labels).backward()
    norms = torch.cat([each.grad_sample.flatten(1) for each in model.parameters()], 1).norm(dim=1)
    assert norms.min() < clip < norms.max()
    opacus.optimizers.DPOptimizer(plain, **settings).pre_step()
    due = {name: -parameter.grad for name, parameter in model.named_parameters()}
    found = update_of(task_of(cnn, clip, micro_batches=micro_batches), Noiseless())
    torch.testing.assert_close(found, due, atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", [cnn, pytest.param(tagger, marks=SLOW)])
def test_lanes_give_each_row_the_gradient_that_it_has_alone(case):
    reference, vectorised, state, rows = paths_of(case)
    found = vectorised.of(state, rows[1:])
    assert found.usable.tolist() == [False] + [True] * (LANES - 1)
    due = torch.cat([reference.of(state, [row]).values for row in rows[1:]])
    torch.testing.assert_close(found.values[1:], due, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("case", [cnn, pytest.param(tagger, marks=SLOW)])
def test_not_one_bit_of_a_rows_gradient_depends_on_its_neighbours(case):
    _, vectorised, state, rows = paths_of(case)
    alone = vectorised.of(state, rows[2:3]).values[2]
    assert torch.equal(vectorised.of(state, rows).values[2], alone)
    first, last = rows[0].columns
    for place, name in ((0, last), (1, first), (3, first), (4, last)):
        column = rows[place].columns[name]
        column.fill_(torch.nan if column.is_floating_point() else 99 * (place - 2))
    spoilt = vectorised.of(state, rows)
    assert spoilt.usable.tolist() == [False, False, True, False, False]
    assert torch.equal(spoilt.values[2], alone)


def test_a_step_whose_lanes_no_longer_fit_in_memory_is_done_row_by_row(monkeypatch):
    due, of = update_of(task_of(cnn, 1.0), Noiseless()), Vectorised.of
    passes = []

    def short_of_memory(self, state, rows):
        passes.append(rows)
        if len(passes) > 1:
            raise MemoryError
        return of(self, state, rows)

    monkeypatch.setattr(Vectorised, "of", short_of_memory)
    torch.testing.assert_close(flat(update_of(task_of(cnn, 1.0), Noiseless())), flat(due))
    assert passes == [[], []]


def test_a_machine_on_which_no_row_fits_fails_and_does_not_hand_in_noise_alone(monkeypatch):
    def short_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(RowByRow, "of", short_of_memory)
    with pytest.raises(MemoryError):
        run(task_of(cnn, 1.0))


def test_a_round_takes_no_more_steps_than_the_member_has_paid_for():
    work = PrivateRound(task_of(cnn, 1.0))
    work.begin()
    work.run_segment(0, None)
    with pytest.raises(StopIteration):
        work.run_segment(0, None)


def test_rows_are_read_from_every_chunk_in_the_order_asked_for(monkeypatch):
    monkeypatch.setattr("tdml.training.data.CHUNK_BYTES", 1)
    monkeypatch.setattr(sampled_rows, "_MOST_ROWS", 4)
    writer = ShardWriter(blobs := MemoryBlobs())
    for piece in torch.arange(20).split([1, 7, 3, 9]):
        writer.add({"x": piece})
    numbers = [19, 0, 8, 8, 7, 1, 11, 10, 0]
    rows = sampled_rows.rows_at(numbers, writer.finish(), [], blobs)
    assert [row["x"].tolist() for row in rows] == [[number] for number in numbers]
