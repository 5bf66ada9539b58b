"""Graphs written to leak a marked row. Each passes a node's check of its program."""

import math
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from tdml.core import JobError, digest_record, encode
from tdml.core.blobs import MemoryBlobs
from tdml.core.tensors import TensorSpec
from tdml.graph.check import check_program
from tdml.graph.ir import Column, Graph, Input, Node, Program, Result, State, StateTensor, Symbol
from tdml.graph.planning.costs import Block
from tdml.modes import work_for
from tdml.modes.federated import private_round
from tdml.privacy.noise import GRID_BITS
from tdml.privacy.plan import Privacy
from tdml.privacy.vectorised import Vectorised
from tdml.training.parts import Snapshot, lay_out, write_parts
from tdml.training.recipe import ParameterGroup, Recipe
from tdml.training.spec import JobSpec
from tdml.training.updates import Update
from tests.privacy.members import Coupled, Noiseless, first_task, flat, plan, run, update_of

WIDTH, ROWS, STEPS, CLIP, MARK = 8, 24, 3, 0.5, 1e3
X, WEIGHT, TABLE, NOTE, FROZEN = Input("x"), *map(State, ("weight", "table", "note", "frozen"))
START = {
    "weight": ("trainable", torch.zeros(WIDTH)),
    "table": ("trainable", torch.zeros(4, WIDTH)),
    "note": ("buffer", torch.zeros(WIDTH)),
    "frozen": ("frozen", torch.zeros(WIDTH)),
}
ORDINARY = torch.rand(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
WITH_MARKED = torch.cat([torch.full((1, WIDTH), MARK), ORDINARY])


class Writer:
    def __init__(self):
        self.nodes = []

    def __call__(self, op, /, when=None, **args):
        self.nodes.append(Node(op, args, when=when))
        return Result(len(self.nodes) - 1)

    def marked(self):
        return self("gt.Scalar", self=self("max.default", self=X), other=2)

    def index(self, if_marked):
        zero_or_one = self("to.dtype", self=self.marked(), dtype=Symbol("int64"))
        listed = self("unsqueeze.default", self=zero_or_one, dim=0)
        return self("mul.Scalar", self=listed, other=if_marked)


# Each gives what the weight is multiplied by, and so its gradient, or a term that has a gradient.
def by_a_buffer(op):
    noted = op("add_.Tensor", self=NOTE, other=op("select.int", self=X, dim=0, index=0))
    return op("sub.Tensor", self=X, other=noted, alpha=0.1)


def by_a_write_that_no_schema_declares(op):
    """`einsum` gives a view, and BatchNorm writes its statistics without counting a change."""
    view = op("einsum.default", equation="i->i", tensors=(FROZEN,))
    twice = op("cat.default", tensors=(X, X))
    statistics = {"running_mean": view, "running_var": op("ones_like.default", self=FROZEN)}
    settings = {"training": True, "momentum": 0.5, "eps": 1.0, "cudnn_enabled": False}
    zeros = op("batch_norm.default", input=twice, weight=None, bias=None, **statistics, **settings)
    return op("sub.Tensor", self=op("add.Tensor", self=zeros, other=X), other=FROZEN)


def by_a_huge_gradient(op):
    return op("pow.Tensor_Scalar", self=X, exponent=12)


def by_an_infinite_gradient(op):
    return op("exp.default", self=X)


def by_a_nan(op):
    return op("sqrt.default", self=op("rsub.Scalar", self=X, other=2))


def by_a_nan_behind_a_finite_loss(op):
    """The root of zero has an infinite slope."""
    zero = op("mul.Scalar", self=op("sum.default", self=TABLE), other=0)
    one_unless_marked = op(
        "add.Tensor", self=zero, other=op("rsub.Scalar", self=op.index(1), other=1)
    )
    return op("add.Tensor", self=X, other=op("sqrt.default", self=one_unless_marked))


def by_an_index_out_of_range(op):
    return op(
        "add.Tensor", self=X, other=op("embedding.default", weight=TABLE, indices=op.index(9))
    )


def by_an_error(op):
    return op(
        "add.Tensor", self=X, other=op("one_hot.default", self=op.index(9), num_classes=WIDTH)
    )


def by_a_sparse_gradient(op):
    found = op("embedding.default", weight=TABLE, indices=op.index(3), sparse=True)
    return op("add.Tensor", self=X, other=op("sub.Tensor", self=found, other=found, alpha=0.5))


def by_a_missing_gradient(op):
    marked = op.marked()
    only_then = op("sum.dim_IntList", self=TABLE, dim=(0,), when=marked)
    return op("choose", condition=marked, self=only_then, other=X)


def by_using_up_random_draws(op):
    marked = op.marked()
    burnt = op(
        "choose", condition=marked, self=op("randn_like.default", self=X, when=marked), other=X
    )
    return op("add.Tensor", self=burnt, other=op("randn_like.default", self=X))


def by_dropout_masks(op):
    return op("dropout.default", input=op("sub.Scalar", self=X, other=0.5), p=0.5, train=True)


def by_rounding(op):
    """It blows up a sigmoid's last bit, which depends on the place in the kernel's loop."""
    twice = op("cat.default", tensors=(X, op("neg.default", self=X)), dim=1)
    some = op("slice.Tensor", self=twice, dim=1, start=0, end=2 * WIDTH - 1)
    fused = op("sigmoid.default", self=op("clone.default", self=some))
    grown = op("add.Scalar", self=op("exp.default", self=op("neg.default", self=some)), other=1)
    gaps = op("sub.Tensor", self=fused, other=op("reciprocal.default", self=grown))
    total = op("sum.default", self=op("abs.default", self=gaps))
    blown_up = op("mul.Scalar", self=total, other=-1e12)
    return op("add.Tensor", self=X, other=blown_up)


def failing_if(op, condition, values):
    """`masked_fill` raises for a number that does not fit, whatever the mask."""
    wide = op("to.dtype", self=condition, dtype=Symbol("float64"))
    number, nowhere = op("mul.Scalar", self=wide, other=1e300), op("lt.Scalar", self=X, other=0)
    return op("masked_fill.Tensor", self=values, mask=nowhere, value=number)


def by_failing_its_neighbours_pass(op):
    """If they then ran in another way, they would round otherwise."""
    return failing_if(op, op.marked(), by_rounding(op))


def by_failing_in_empty_lanes(op):
    """From the second step on. A row that fills the last lane would then save a whole pass."""
    empty = op("eq.Scalar", self=op("max.default", self=X), other=0)
    moved = op("ne.Scalar", self=op("sum.default", self=WEIGHT), other=0)
    return failing_if(op, op("logical_and.default", self=empty, other=moved), X)


VECTORISED = [by_a_huge_gradient, by_an_infinite_gradient, by_a_nan, by_an_index_out_of_range]
VECTORISED += [by_a_sparse_gradient, by_dropout_masks, by_rounding, by_failing_its_neighbours_pass]
VECTORISED += [by_a_nan_behind_a_finite_loss]
ROW_BY_ROW = [by_a_buffer, by_a_write_that_no_schema_declares, by_an_error]
ROW_BY_ROW += [by_a_missing_gradient, by_using_up_random_draws]


def task_for(attack, rows, privacy=None, **settings):
    op = Writer()
    factor = attack(op)
    # The gradient of the weight is the factor, and the table's is whatever flows back through it.
    one_more = op(
        "add.Scalar",
        self=op("sub.Tensor", self=WEIGHT, other=op("detach.default", self=WEIGHT)),
        other=1,
    )
    loss = op("sum.default", self=op("mul.Tensor", self=one_more, other=factor))
    tensors = tuple(StateTensor(n, TensorSpec.of(t), role, (n,)) for n, (role, t) in START.items())
    scoring = Graph((Node("sum.default", {"self": X}),), {"loss": Result(0)})
    columns = (Column("x", TensorSpec("float32", (WIDTH,))),)
    program = Program(Graph(tuple(op.nodes), {"loss": loss}), scoring, tensors, columns)
    check_program(program)
    blocks = (Block(len(op.nodes), "", tuple(START), 0, 0, 0),)
    recipe = {
        "optimizer": "SGD",
        "groups": (ParameterGroup(("weight", "table"), 1.0, {}),),
        "batch_size": ROWS,
        "rounds": 1,
        "steps_per_round": STEPS,
        "segments": STEPS,
        "privacy": Privacy(3.0, 1e-5, CLIP),
    }
    parts, models = lay_out(tensors, blocks), MemoryBlobs()
    fields = program, Recipe(**recipe | settings), blocks, blocks, parts, (), (), ""
    spec = JobSpec(*fields, execution_version=2, mode="federated", config={})
    written = write_parts(parts, {name: tensor for name, (_, tensor) in START.items()}, models)
    return first_task(spec, Snapshot(written).write(models), models, [rows], privacy)


def moved_by_the_marked_row(attack, **settings):
    """As a share of what clipping allows. Only `weight` is stepped, so that steps add up."""
    groups = (ParameterGroup(("weight",), 1.0, {}),)
    without, marked = (
        update_of(task_for(attack, rows, groups=groups, **settings), Coupled())
        for rows in (ORDINARY, WITH_MARKED)
    )
    assert torch.equal(marked["note"], START["note"][1])
    assert marked["weight"].count_nonzero() == WIDTH
    return float((flat(marked) - flat(without)).norm()) / (STEPS * CLIP / ROWS)


ROUNDING = math.sqrt(WIDTH) * 2**-GRID_BITS


@pytest.mark.parametrize("attack", VECTORISED + ROW_BY_ROW)
@pytest.mark.parametrize("micro_batches", [1, ROWS], ids=["with lanes", "without"])
def test_a_row_moves_the_update_by_no_more_than_clipping_allows(attack, micro_batches):
    assert moved_by_the_marked_row(attack, micro_batches=micro_batches) <= 1 + ROUNDING


@pytest.mark.exhaustive
@pytest.mark.parametrize("attack", [by_a_buffer, by_a_huge_gradient, by_a_nan, by_an_error])
def test_that_holds_in_portable_arithmetic(attack):
    assert moved_by_the_marked_row(attack, arithmetic="portable") <= 1 + ROUNDING


@pytest.mark.parametrize("attack", VECTORISED + ROW_BY_ROW)
def test_ordinary_rows_are_learnt_from_unless_they_write_to_a_weight(attack):
    learnt = update_of(task_for(attack, ORDINARY), Noiseless())["weight"].any()
    assert learnt == (attack is not by_a_write_that_no_schema_declares)


def test_a_huge_gradient_counts_for_just_the_clipping_norm():
    assert moved_by_the_marked_row(by_a_huge_gradient) == pytest.approx(1, abs=ROUNDING)


@pytest.mark.parametrize("attack", VECTORISED + ROW_BY_ROW)
def test_no_row_decides_which_path_the_others_take(attack, monkeypatch):
    paths, add = set(), private_round.PrivateRound._add

    def noting(self, path, *arguments):
        paths.add(path.lanes > 1)
        return add(self, path, *arguments)

    monkeypatch.setattr(private_round.PrivateRound, "_add", noting)
    run(task_for(attack, WITH_MARKED), Coupled())
    assert paths == {attack in VECTORISED}


def test_a_graph_that_fails_in_empty_lanes_has_all_of_a_steps_rows_run_alone(monkeypatch):
    taken, of = [], Vectorised.of

    def noting(self, state, rows):
        taken.extend(rows)
        return of(self, state, rows)

    monkeypatch.setattr(Vectorised, "of", noting)
    found = update_of(task_for(by_failing_in_empty_lanes, ORDINARY), Noiseless())
    assert len(taken) == ROWS
    torch.testing.assert_close(found, update_of(task_for(lambda _: X, ORDINARY), Noiseless()))


FAILING = [by_a_nan, by_an_infinite_gradient, by_an_error, by_an_index_out_of_range]
FAILING += [by_a_nan_behind_a_finite_loss, by_failing_its_neighbours_pass]


@pytest.mark.parametrize("attack", FAILING)
def test_a_row_that_fails_leaves_no_mark_on_anything_that_the_member_writes(attack):
    """The trace binds the checkpoints, the checksums, the update and the carried state."""
    groups = (ParameterGroup(("weight", "table"), 0.1, {}),)
    settings = {"optimizer": "Adam", "groups": groups, "carry_state": True}
    without, marked = (
        run(task_for(attack, rows, **settings), Coupled()) for rows in (ORDINARY, WITH_MARKED)
    )
    assert encode(marked) == encode(without)
    assert update_of(task_for(attack, WITH_MARKED), Noiseless())["weight"].all()


def test_the_update_claims_only_what_the_plan_says():
    task = task_for(by_a_buffer, WITH_MARKED, plan(rows=77), carry_state=True)
    update = run(task, Coupled()).update
    assert update == Update(update.parts, 77, carried=update.carried, epsilon=1.5)
    assert digest_record(update) in task.carried


@pytest.mark.parametrize("optimizer", ["SGD", "SparseAdam", "Adagrad"])
@pytest.mark.parametrize("attack", [by_a_sparse_gradient, by_a_missing_gradient])
@pytest.mark.parametrize("rate", [1, 1e-9], ids=["rows", "an empty batch"])
def test_every_weight_gets_noise_whether_or_not_it_has_a_gradient(attack, optimizer, rate):
    task = task_for(attack, ORDINARY, plan(rate=rate), optimizer=optimizer)
    update = update_of(task, Coupled())
    assert update["weight"].all()
    assert update["table"].all()


def test_the_noise_follows_the_plan_and_the_expected_batch_and_is_new_in_every_run():
    steps, sigma = 1, 2.5
    task = task_for(
        by_a_nan, ORDINARY, plan(rate=1e-9, noise=sigma), steps_per_round=steps, segments=1
    )
    draws = Coupled()
    noise = torch.cat([update_of(task, draws)["table"] for _ in range(30)])
    assert float(noise.std()) == pytest.approx(sigma * CLIP / ROWS, rel=0.07)
    assert run(task).update != run(task).update


def test_rows_are_used_at_the_rate_that_is_accounted_for():
    steps, rate = 10, 0.25
    task = task_for(lambda _: X, torch.ones(ROWS, WIDTH), plan(rate=rate), steps_per_round=steps)
    used = float(update_of(task, Noiseless())["weight"].norm()) / (CLIP / ROWS)
    assert used == pytest.approx(steps * ROWS * rate, rel=0.3)


def test_a_private_job_never_runs_without_a_plan_nor_a_plan_without_noise():
    task = task_for(by_a_nan, ORDINARY)
    plain = structs.replace(task.spec, recipe=structs.replace(task.spec.recipe, privacy=None))
    for change in ({"privacy": None}, {"own_rows": None}, {"spec": plain}):
        with pytest.raises(JobError, match="private round needs"):
            work_for(replace(task, **change), "cpu")
