import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.core import JobError, decode, encode
from tdml.graph.check import check_program
from tdml.graph.export.program import export
from tdml.graph.export.sample import Sample
from tdml.graph.ir import Program
from tdml.graph.weighting import Piece, combined_loss
from tests.graph import zoo
from tests.graph.chain import assert_same_bits, run


def eager(case, batch, train):
    model, inputs = copy.deepcopy(case.model).train(train), dict(batch)
    if case.loss is None:
        output = model(**inputs)
        return model, output.logits, output.loss
    target = inputs.pop(list(inputs)[-1])
    output = model(**inputs).logits if case.keywords else model(*inputs.values())
    return model, output, case.loss(output, target)


def assert_trains_like_eager(case, program, state, tolerance=1e-6):
    batch = case.batch(5)
    result = run(program, program.train, state, batch)
    model, _, loss = eager(case, batch, train=True)
    loss.backward()
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(result.outputs["loss"], loss, **close)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(result.gradients, gradients, **close)
    assert {t.name for t in program.tensors if t.role == "trainable"} == set(gradients)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in state}
    final = {name: result.buffers.get(name, state[name]) for name in buffers}
    torch.testing.assert_close(final, buffers, **close)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_gradients_and_buffers_are_those_of_the_model(name):
    case, program, state = zoo.exported(name)
    if name in ("cnn", "gpt2"):
        case = zoo.ZOO[name](dropout=0.0)
        program, state = case.export()
    # Channels-last kernels sum in another order, and BatchNorm on five rows magnifies that.
    assert_trains_like_eager(case, program, state, 1e-4 if name in ("cnn", "resnet") else 1e-6)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_predictions_are_those_of_the_model_at_any_batch_size(name):
    case, program, state = zoo.exported(name)
    for rows in (1, 7):
        batch = case.batch(rows)
        _, output, loss = eager(case, batch, train=False)
        outputs = run(program, program.eval, state, batch).outputs
        whole = combined_loss([Piece(outputs, rows)])
        found = outputs["loss"], outputs["output"], torch.tensor(whole, dtype=loss.dtype)
        torch.testing.assert_close(found, (loss, output, loss))


@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_program_survives_encoding_and_covers_the_state_dict(name):
    case, program, state = zoo.exported(name)
    received = decode(encode(program), Program)
    check_program(received)
    assert received == program
    saved = {key: state[tensor.name] for tensor in program.tensors for key in tensor.keys}
    torch.testing.assert_close(saved, dict(case.model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["cnn", "gpt2", "lstm"])
def test_one_row_trains(name):
    case, program, state = zoo.exported(name)
    assert run(program, program.train, state, case.batch(1)).outputs["loss"].isfinite()


def test_roles_and_keys():
    def described(model, name):
        return next((t.role, t.keys) for t in zoo.exported(model)[1].tensors if t.name == name)

    tied = ("transformer.wte.weight", "lm_head.weight")
    assert described("gpt2", tied[0]) == ("trainable", tied)
    assert described("regression", "unused.bias") == ("frozen", ("unused.bias",))
    assert described("regions", "mean") == ("buffer", ("mean",))
    assert described("regions", "loss.weight") == ("frozen", ())
    assert described("encoder", "causal") == ("frozen", ())


def test_export_leaves_the_model_and_the_generator_alone():
    case = zoo.cnn()
    case.model.features[1].eval()
    batch, before = case.batch(1), copy.deepcopy(case.model)
    buffers, generator = list(case.model.buffers()), torch.get_rng_state()
    export(case.model, case.loss, Sample.flat(batch, keywords=False))
    assert torch.equal(torch.get_rng_state(), generator)
    assert [m.training for m in case.model.modules()] == [m.training for m in before.modules()]
    assert all(a is b for a, b in zip(buffers, case.model.buffers(), strict=True))
    torch.testing.assert_close(case.model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert "len" not in vars(zoo)
    assert zoo.exported("gpt2")[0].model.config.use_cache


def test_export_leaves_pytorch_as_it_was():
    def settings():
        owners = (torch.Tensor, torch.SymBool, torch.autograd.function.BackwardCFunction)
        return (
            [dict(vars(owner)) for owner in owners],
            dict(torch.ops.aten.lstm.input.py_kernels),
            torch.backends.mha.get_fastpath_enabled(),
            torch.distributions.Distribution._validate_args,
            nn.modules.transformer._detect_is_causal_mask,
        )

    zoo.mlp().export()  # The first export imports modules that register kernels.
    before = settings()
    zoo.mlp().export()
    with pytest.raises(JobError, match="control flow"):
        around(halves_until_small).export()
    assert settings() == before


def test_inference_needs_no_loss():
    model, rows = zoo.mlp().model, {"0": torch.randn(3, 8)}
    program, state = export(model, None, Sample.flat(rows, keywords=False), train=False)
    assert program.train is None
    assert {tensor.role for tensor in program.tensors} == {"frozen"}
    outputs = run(program, program.eval, state, rows, program.eval.cuts).outputs
    torch.testing.assert_close(outputs, {"output": model(rows["0"])})


class Odd(nn.Module):
    def __init__(self, step, inner):
        super().__init__()
        self.step, self.inner, self.calls, self.constant = step, inner, 0, torch.ones(8)
        self.register_buffer("memory", torch.ones(8))

    def forward(self, x):
        return self.step(self, x)


def around(step=lambda self, x: self.inner(x), inner=None, loss=F.cross_entropy):
    model = nn.Sequential(nn.Linear(8, 8), Odd(step, inner), nn.Linear(8, 3))
    return zoo.Case(model, loss, zoo.classes(8))


def assigns_to_a_buffer(self, x):
    scaled = x * self.memory
    self.memory = 0.9 * self.memory + 0.1 * x.detach().mean(0)
    return scaled - self.memory


def writes_through_views(self, x):
    x = x.clone()
    x[:, 1:3] *= 2
    x[x < 0] = 0
    return x * self.constant + torch.tensor([1.0] * 8)


def counts_calls(self, x):
    self.calls += 1
    return x * self.calls


def halves_until_small(self, x):
    while x.abs().max() > 0.1:
        x = x / 2
    return x


def overwrites_a_saved_tensor(self, x):
    return x.exp().add_(1)


class Square(torch.autograd.Function):
    """Its backward pass is the true one only for a `slope` of two."""

    @staticmethod
    def forward(context, x, slope):
        context.save_for_backward(x)
        context.slope = slope
        return x * x

    @staticmethod
    def backward(context, gradient):
        return context.slope * context.saved_tensors[0] * gradient, None


square = Square.apply


def reverses_with_a_hook(self, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


IDIOMS = {
    "custom function with the true gradient": lambda: around(lambda _, x: Square.apply(x, 2)),
    "projected LSTM": lambda: around(
        lambda self, x: self.inner(x.T[..., None])[0][-1], nn.LSTM(1, 9, 2, False, proj_size=8)
    ),
    "GRU": lambda: around(lambda self, x: self.inner(x.T[..., None])[1][0], nn.GRU(1, 8)),
    "reversal by detach": lambda: around(lambda _, x: 2 * x.detach() - x),
    "a branch on a value": lambda: around(lambda _, x: x if x.sum() > 0 else -x),
    "item": lambda: around(lambda _, x: x * x.max().item()),
    "a selection": lambda: around(lambda _, x: x + x[x > 0].mean()),
    "bincount": lambda: around(lambda _, x: x * torch.bincount(x.argmax(1), minlength=8)),
    "buffer assignment": lambda: around(assigns_to_a_buffer),
    "writes through views": lambda: around(writes_through_views),
    "batch size arithmetic": lambda: around(lambda _, x: x.view(len(x), -1) / x.size(0) ** 0.5),
    "spectral norm": lambda: around(inner=nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "distributions": lambda: around(
        inner=nn.Tanh(),
        loss=lambda x, y: -torch.distributions.Categorical(x.exp()).log_prob(y).sum(),
    ),
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_common_idioms_need_no_edit(idiom):
    case = IDIOMS[idiom]()
    program, state = case.export()
    assert_trains_like_eager(case, program, state)
    batch, graph = case.batch(3), program.train
    assert_same_bits(
        run(program, graph, state, batch), run(program, graph, state, batch, graph.cuts)
    )


def test_a_model_that_changes_its_input_changes_a_copy():
    case = zoo.Case(nn.Sequential(nn.ReLU(True), nn.Linear(8, 3)), F.cross_entropy, zoo.classes(8))
    program, state = case.export()
    batch = case.batch(4)
    run(program, program.train, state, batch)
    assert batch["0"].min() < 0


def frozen():
    return zoo.Case(nn.Linear(8, 3).requires_grad_(False), F.cross_entropy, zoo.classes(8))


REFUSALS = {
    "layer '1': it changes gradients": lambda: around(lambda _, x: Square.apply(x, -2)),
    "layer '1': it changes gradients with a hook or": lambda: around(lambda _, x: square(x, -2)),
    "layer '1': it changes gradients with a hook": lambda: around(reverses_with_a_hook),
    "layer '1': its control flow": lambda: around(halves_until_small),
    "layer '1': it needs a Python number": lambda: around(lambda _, x: x * float(x.max())),
    "layer '1'. The size that _unique": lambda: around(lambda _, x: x + x.detach().unique().sum()),
    "layer '1'. The operator 'as_strided": lambda: around(lambda _, x: x + x.as_strided([8], [1])),
    "Layer '1' needs a tensor": lambda: around(overwrites_a_saved_tensor),
    "Layer '1.inner' fails on a sample": lambda: around(inner=nn.Linear(5, 8)),
    r"Layer '\(loss\)' fails.*out of bounds": lambda: around(
        inner=nn.Tanh(), loss=lambda x, y: F.cross_entropy(x, y + 3)
    ),
    "every batch size": lambda: around(lambda _, x: x if x.shape[0] > 3 else -x),
    "for every batch": lambda: around(lambda _, x: x if x.shape[0] % 2 else -x),
    "hold for every": lambda: around(lambda _, x: -x if x.shape[0] == 1 else x),
    "layer '1': it remembers something outside its buffers. 'calls'": lambda: around(counts_calls),
    "random numbers from Python": lambda: around(lambda _, x: x * (9 + 99 * random.random())),
    "changes the parameter '1.inner.bias'": lambda: around(
        lambda self, x: x + self.inner.bias.detach().mul_(0.5), nn.Linear(8, 8)
    ),
    "one number": lambda: around(inner=nn.Tanh(), loss=nn.CrossEntropyLoss(reduction="none")),
    "loss has a trainable parameter": lambda: around(inner=nn.Tanh(), loss=nn.Bilinear(3, 3, 1)),
    "is lazy": lambda: around(inner=nn.LazyLinear(8)),
    "nothing to train": frozen,
    "carries none": lambda: zoo.Case(nn.Linear(8, 3), None, lambda n: {"0": torch.ones(n, 8)}),
    "Call the target 'labels'": lambda: zoo.Case(nn.Tanh(), F.mse_loss, zoo.classes(8), True),
    "same number of rows": lambda: zoo.Case(nn.Tanh(), F.mse_loss, lambda _: zoo.classes(8)(0)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_layer_and_the_way_out(message, capfd):
    with pytest.raises(JobError, match=message):
        REFUSALS[message]().export()
    assert capfd.readouterr() == ("", "")


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class ConfigWithProperty:
    cached = True
    use_cache = property(lambda self: self.cached, lambda self, on: setattr(self, "cached", on))


@pytest.mark.parametrize("make", [lambda: AttributeDict(use_cache=True), ConfigWithProperty])
def test_any_kind_of_config_gets_its_use_cache_back(make):
    case = around(inner=nn.Tanh())
    case.model.config = make()
    case.export()
    assert case.model.config.use_cache is True
