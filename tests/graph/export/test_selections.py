"""Sizes that the data decides: mixtures of experts, and losses that select with a mask."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.core import JobError
from tdml.graph.planning.costs import measure
from tdml.graph.shapes import BatchShape
from tdml.proof.probe import Probe, run_probe
from tests.graph import routers, zoo
from tests.graph.chain import run
from tests.graph.jobs import accepted, assert_cuts_change_no_bit, assert_trains_as_its_loop


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exhaustive(routes):
    return [pytest.param(route, marks=pytest.mark.exhaustive) for route in routes]


@pytest.mark.parametrize("route", [*routers.STYLES[::2], *exhaustive(routers.STYLES[1::2])])
def test_a_hand_written_router_trains_as_its_loop(route):
    case = routers.mixture(route)
    trial = accepted(case)
    assert trial.spec.program.least_version == 2
    assert trial.spec.program.coupled == (route is routers.with_a_capacity)
    assert_cuts_change_no_bit(trial, case)
    assert_trains_as_its_loop(trial)


class Products(torch.utils._python_dispatch.TorchDispatchMode):
    """The sizes of the matrix products that have an expert's width throughout."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and not args[0].is_meta:
            sizes = sorted([*args[-2].shape, args[-1].shape[1]])
            if sizes[:2] == [routers.WIDTH] * 2:
                self.sizes.append(sizes[2])
        return func(*args, **(kwargs or {}))


def test_experts_run_only_on_their_tokens_and_at_sizes_that_the_probe_tries():
    case = routers.mixture(routers.by_where)
    case.model[0] = nn.Identity()
    trial = accepted(case, stages=1)
    program, state = trial.spec.program, case.model.state_dict()
    with Products() as training:
        run(program, program.train, state, case.batch(400))
    with Products() as probing:
        run_probe(trial.spec, Probe(trial.cuts(1), 0, ((BatchShape(2),),)), "cpu")
    assert set(training.sizes) == {32, 256} <= set(probing.sizes)
    # Each token goes to two experts, with one product forwards and one for the weight's gradient.
    assert 2 * 2400 <= sum(training.sizes) < 2 * (2400 + 4 * 32)


def test_memory_is_planned_for_a_mask_that_selects_everything():
    def kept_bytes(loss):
        program, _ = zoo.Case(nn.Linear(8, 500), loss, zoo.classes(8)).export()
        return measure(program, program.train, [BatchShape(1000)])[0].activation_bytes

    rare = kept_bytes(lambda scores, y: F.cross_entropy(scores[y > 0], y[y > 0]))
    assert 1 <= rare / kept_bytes(F.cross_entropy) < 1.05


@pytest.mark.parametrize("route", [routers.by_where, *exhaustive(routers.STYLES[1:4])])
def test_experts_are_planned_as_sharing_their_tokens_even_if_one_gets_all(route):
    case = routers.mixture(route, experts=8)
    case.model[1].gate.bias.data[:2] = 50
    program, state = case.export()
    blocks = measure(program, program.train, [BatchShape(2000)])
    kept = {}

    def keep(tensor):
        if not tensor.is_meta:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run(program, program.train, state, batch := case.batch(2000))
    planned = sum(block.activation_bytes for block in blocks)
    used = sum(storage.nbytes() for storage in kept.values())
    used -= sum(each.nbytes for each in (*batch.values(), *state.values()))  # no activations
    assert used <= planned < 1.5 * used


def per_row(scores, y):
    return F.cross_entropy(scores, y, reduction="none")


def unless_empty(scores, y):
    loss, mask = F.cross_entropy(scores, y), y == 2
    if mask.any():
        loss = loss + 0.5 * scores[mask].square().mean()
    return loss


def as_in_deberta(scores, y):
    rows = (y > 0).nonzero()
    if rows.size(0) > 0:
        picked = scores.gather(0, rows.expand(rows.size(0), 3))
        return F.cross_entropy(picked, y.gather(0, rows.view(-1)))
    return torch.tensor(0).to(scores)


WEIGHTED = {
    "mean": lambda scores, y: per_row(scores, y)[y > 0].mean(),
    "classes": lambda scores, y: F.cross_entropy(scores[y > 0], y[y > 0]),
    "squares": lambda scores, y: F.mse_loss(scores[y > 0, 0], y[y > 0].float()),
    "masked_select": lambda scores, y: scores.masked_select(y[:, None] > 0).exp().mean(),
    "sum by count": lambda scores, y: per_row(scores, y)[y > 0].sum() / (y > 0).sum(),
    "two masks": lambda scores, y: scores[y > 0].exp().mean() + scores[y < 2].square().mean(),
    "unless empty": unless_empty,
    "as in DeBERTa": as_in_deberta,
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_a_loss_over_a_selection_is_weighted_by_what_each_piece_selects(name):
    trial = accepted(
        zoo.Case(nn.Linear(8, 3), WEIGHTED[name], zoo.classes(8)), micro_batches=4, stages=1
    )
    assert not trial.spec.program.coupled
    assert_trains_as_its_loop(trial, stages=1)


def whole_batch_if_any(scores, y):
    loss = F.cross_entropy(scores, y)
    return loss + scores.square().mean() if (y >= 0).any() else loss


COUPLED = {
    "a mask from the model": lambda scores, y: scores[scores > -9].mean(),
    "its length": lambda scores, y: (scores[y >= 0] / scores[y >= 0].shape[0]).sum(),
    "joined": lambda scores, y: torch.cat([scores[y >= 0], scores[y > 5]]).mean(),
    "an item": lambda scores, y: scores.sum() / (y >= 0).sum().item(),
    "all rows if any": whole_batch_if_any,
}


@pytest.mark.parametrize("name", COUPLED)
def test_any_other_is_marked_though_the_sample_does_not_show_it(name):
    case = zoo.Case(nn.Linear(8, 3), COUPLED[name], zoo.classes(8))
    (program, state), batch = case.export(), case.batch(5)
    assert program.coupled
    due = case.loss(case.model(batch["0"]), batch["1"])
    torch.testing.assert_close(run(program, program.train, state, batch).outputs["loss"], due)


class Applying(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.inner = step, nn.Linear(8, 8)

    def forward(self, x):
        return self.step(self.inner(x), x[:, 0] > -9)


def test_a_selection_of_a_known_size_can_cross_a_cut():
    first = Applying(lambda x, _: x[x == x.amax(1, keepdim=True)].view(x.shape[0], 1))
    case = zoo.Case(nn.Sequential(first, nn.Linear(1, 3)), F.cross_entropy, zoo.classes(8))
    assert_trains_as_its_loop(accepted(case))


REFUSED = {
    "compute on all rows and select afterwards": lambda x, mask: x + (x[mask] @ x[mask].T).sum(),
    "could not bound its memory": lambda x, mask: x + x[x[mask].shape[0] :].sum(),
    "without num_classes": lambda x, _: x + F.one_hot(x.argmax(1)).sum(),
    "has no bound": lambda x, _: x + x.argmax(1).unique().sum(),
    "loop over a fixed range": lambda x, mask: sum(x[n] for n in mask.nonzero()[:, 0]) + x,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_bound_or_cannot_be_probed_is_refused(message):
    case = zoo.Case(Applying(REFUSED[message]), lambda x, _: x.sum(), zoo.classes(8))
    with pytest.raises(JobError, match=message):
        case.export()


def test_predictions_for_selected_rows_can_be_trained_on_but_not_asked_for():
    case = zoo.Case(Applying(lambda x, mask: x[mask]), lambda x, _: x.mean(), zoo.classes(8))
    assert_trains_as_its_loop(accepted(case, stages=1), stages=1)
    with pytest.raises(JobError, match="Return a prediction for every row"):
        case.export(train=False)


def test_version_1_refuses_a_selection():
    with pytest.raises(JobError, match=r"nonzero_numpy.*needs execution version 2"):
        zoo.Case(nn.Linear(8, 3), WEIGHTED["mean"], zoo.classes(8)).export(execution_version=1)
