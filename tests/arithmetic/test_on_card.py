"""Portable arithmetic gives a card the CPU's bits.

The tests of a real card skip without one. Those of the mock show only that no tensor is made or
left on the wrong device.
"""

from operator import attrgetter

import pytest
import torch
from torch.utils._pytree import tree_map

from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.portable.kernel import KERNELS, only_backends, self_test
from tdml.arithmetic.portable.modules import import_all
from tdml.core.torch_internals import schema_of
from tdml.judging.combiner import score_model
from tdml.judging.context import Stores
from tdml.modes import work_for
from tdml.proof.executor import InlineExecutor
from tdml.proof.probe import run_probe
from tdml.proof.replay import replay
from tests.arithmetic.cases import all_cases
from tests.arithmetic.checks import assert_same_bits, frozen, portable, results
from tests.arithmetic.goldens import digests
from tests.arithmetic.mock_card import WrongDeviceError, mock_card
from tests.cards import needs_card
from tests.graph import zoo
from tests.saved import golden
from tests.training.harness import Trial, job_for

import_all("definition")
import_all("backends")
CASES = {}
for each in all_cases().values():
    CASES.setdefault(each.name, []).append(each)


def overload_named(name):
    return attrgetter(name)(torch.ops.aten) if "." in name else torch.ops.aten.alias.default


def computed_on(device, case):
    def moved(value):
        if isinstance(value, torch.device):
            return device
        if not isinstance(value, torch.Tensor):
            return value
        return frozen(value.to(device)) if hasattr(value, "frozen") else value.to(device)

    args, kwargs = tree_map(moved, (case.args, case.kwargs))
    arguments = schema_of(overload_named(case.name)).arguments
    if any(each.name == "device" and each.kwarg_only for each in arguments):
        kwargs["device"] = device  # as a stage does
    with arithmetic_named(case.arithmetic).seeded(0, device):
        found = results(portable(case.name, case.arithmetic), args, kwargs)
    assert {each.device for each in found} == {device}
    return [each.cpu() for each in found]


@pytest.mark.parametrize(
    "cases",
    [pytest.param(cases[:2], id=name) for name, cases in CASES.items()]
    + [
        pytest.param(cases[2:], id=f"{name}-rest", marks=pytest.mark.exhaustive)
        for name, cases in CASES.items()
        if cases[2:]
    ],
)
def test_an_operator_keeps_to_its_device(cases):
    for case in cases:
        with mock_card() as device:
            found = computed_on(device, case)
        with only_backends(()):
            assert_same_bits(found, computed_on(torch.device("cpu"), case))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda each: each.name)
def test_a_kernel_keeps_to_its_device(kernel):
    with mock_card() as device:
        assert kernel.answer_on(device) == kernel.answer
        for backend in kernel.backends:
            assert "cuda" not in backend.devices or kernel._passes(backend, device), backend.name


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        (zoo.cnn, torch.optim.AdamW),
        pytest.param(zoo.gpt2, torch.optim.SGD, marks=pytest.mark.exhaustive),
        pytest.param(zoo.lstm, torch.optim.RMSprop, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.filterwarnings("ignore:.*statistics of the batch")
def test_a_round_keeps_to_its_device(model, optimizer):
    case = model()
    settings = {"optimizer": optimizer(case.model.parameters(), 0.01), "steps_per_round": 2}
    job = job_for(case, arithmetic="portable", clip_norm=0.1, micro_batches=2, **settings)
    (task,) = (trial := Trial(job)).tasks()
    (on_cpu,) = trial.deliveries()
    with mock_card() as device:
        assert replay(task, on_cpu, range(2), str(device)) is None
        assert replay(task, on_cpu, range(1, 2), str(device)) is None
        stores = Stores(trial.blobs, trial.blobs, {}, trial.blobs)
        score = score_model(trial.spec, trial.prepared.model_digest, [0], stores, str(device))
    assert score == score_model(trial.spec, trial.prepared.model_digest, [0], stores, "cpu")


@pytest.mark.parametrize(
    "slip",
    [
        lambda x: x + torch.ones(2),
        lambda x: x * torch.tensor([1.0, 2.0]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.long()[None] @ x.long()[:, None],
    ],
)
def test_the_mock_refuses_what_a_card_would(slip):
    with mock_card() as device, pytest.raises(WrongDeviceError):
        slip(torch.ones(2, device=device) * torch.tensor(1.0))


@needs_card
def test_a_card_gives_every_known_answer():
    assert len(self_test("cuda")) == len({each.name for each in KERNELS})


@needs_card
@pytest.mark.parametrize("name", CASES)
def test_a_card_gives_an_operator_the_cpus_bits(name):
    for case in CASES[name]:
        devices = torch.device("cuda:0"), torch.device("cpu")
        assert_same_bits(*(computed_on(device, case) for device in devices))


@needs_card
@pytest.mark.timeout(1800)
def test_a_card_gives_the_golden_digests(monkeypatch):
    def probe_on_card(spec, probe, _):
        return run_probe(spec, probe, "cuda")

    monkeypatch.setattr(golden, "InlineExecutor", lambda: InlineExecutor("cuda"))
    monkeypatch.setattr(golden, "work_for", lambda task, _: work_for(task, "cuda"))
    monkeypatch.setattr(golden, "run_probe", probe_on_card)
    found = {name: digests.differences(name, run()) for name, run in digests.job_checks().items()}
    assert found and not any(found.values()), found
