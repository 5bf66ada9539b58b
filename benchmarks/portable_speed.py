"""What a training step costs in portable arithmetic, beside well-tuned float32 in the same run.

    python -m benchmarks.portable_speed [MODEL ...] [--only CONTENDER ...] [--profile]

A portable step is a trainer's own: it reads the batch, runs the stage, takes the gradients'
checksums and runs the optimizer. The baseline is the faster of two plain loops, both with fused
optimizers, channels-last images and flash attention. In the second, oneDNN multiplies wherever it
is faster than MKL. All take turns in one process, with the allocator's settings of a worker.
"""

import argparse
import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.onednn_linear import tune_linear_layers
from benchmarks.speed import models
from benchmarks.speed.resnet import resnet20
from tdml.arithmetic.portable.kernel import Kernel, only_backends
from tdml.core.blobs import MemoryBlobs
from tdml.graph.runtime.interpreter import Call
from tdml.training.checksums import GradientChecksums
from tdml.training.optimizers import StageOptimizer
from tdml.training.spec import Assignment, Task
from tdml.training.stage_round import StageRound
from tdml_client import Job
from tdml_client.preparation import Target, prepare
from tdml_node.workers.allocator import keep_freed_memory

Step = Callable[[], None]

BASELINES = ("eager", "onednn")
CONTENDERS = {
    "native": ("native", None),
    "portable-fast": ("portable-fast", None),
    "portable": ("portable", None),
    "portable-fast:int8": ("portable-fast", ["int8"]),
    "portable:int8": ("portable", ["int8"]),
    "definition": ("portable", []),
}
"""Each one's arithmetic, and the backends that it is held to. `int8` needs no numba."""
BATCHES, TURN_SECONDS = 4, 0.1
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-4)


class Workload(NamedTuple):
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[..., torch.optim.Optimizer]


def transformer() -> Workload:
    tokens = torch.randint(models.TOKENS, (2, BATCHES * 8, models.CONTEXT))
    return Workload(models.transformer(), *tokens, models.loss, ADAMW)


def block() -> Workload:
    rows = torch.randn(2, BATCHES * 8, models.CONTEXT, 768)
    return Workload(models.Block(768), *rows, F.mse_loss, ADAMW)


def mlp() -> Workload:
    hidden = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
    return _classifier(nn.Sequential(*hidden, nn.Linear(1024, 10)), 784)


def cnn() -> Workload:
    return _classifier(models.reference_cnn(), 1, 28, 28)


def resnet() -> Workload:
    return _classifier(resnet20(), 3, 32, 32)


def _classifier(model: nn.Module, *shape: int) -> Workload:
    rows = BATCHES * 64
    return Workload(model, torch.randn(rows, *shape), torch.randint(10, (rows,)), models.loss, SGD)


WORKLOADS = {each.__name__: each for each in (transformer, block, mlp, cnn, resnet)}
USUAL = [name for name in WORKLOADS if name != "resnet"]


def plain_step(workload: Workload, onednn: bool) -> Step:
    model, steps = copy.deepcopy(workload.model).to(memory_format=torch.channels_last), count()
    if onednn:
        tune_linear_layers(model)
    optimizer = workload.optimizer(model.parameters(), fused=True)
    batches = list(
        zip(workload.inputs.chunk(BATCHES), workload.targets.chunk(BATCHES), strict=True)
    )

    def step() -> None:
        inputs, targets = batches[next(steps) % BATCHES]
        workload.loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def trainer_step(workload: Workload, arithmetic: str, backends: list[str] | None) -> Step:
    model, blobs, steps = copy.deepcopy(workload.model), MemoryBlobs(), count()
    job = Job(
        model,
        train=(workload.inputs, workload.targets),
        validation=(workload.inputs[:2], workload.targets[:2]),
        loss=workload.loss,
        optimizer=workload.optimizer(model.parameters()),
        batch_size=len(workload.inputs) // BATCHES,
        rounds=1,
        steps_per_round=BATCHES,
        pipelines=1,
        arithmetic=arithmetic,
    )
    prepared = prepare(job, Target(1), lambda _: blobs)
    place = Assignment(1, 0, 0, (len(prepared.spec.graph.nodes),), prepared.model_digest)
    work = StageRound(Task(prepared.spec, place, blobs, blobs, blobs, carried=blobs))
    work.begin()

    def step() -> None:
        with nullcontext() if backends is None else only_backends(backends):
            work.run_step(next(steps) % BATCHES, None)

    return step


def clock() -> float:
    """With one thread it is CPU time, which other programs disturb less."""
    return time.thread_time() if torch.get_num_threads() == 1 else time.perf_counter()


def measure(steps: dict[str, Step], turns: int) -> dict[str, float]:
    """Each one's median seconds, after a step that compiles, tests and allocates."""
    found: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    for name, step in [*steps.items()] * turns:
        began = clock()
        while (start := clock()) < began + TURN_SECONDS:
            step()
            found[name].append(clock() - start)
    return {name: median(seconds) for name, seconds in found.items()}


@contextmanager
def profiled() -> Iterator[Counter[str]]:
    """Seconds by kernel and by operator. Each leaves out the time of those that it calls."""
    seconds: Counter[str] = Counter()
    inner = [0.0]

    def timed(owner: type, method: str, name: Callable[..., str]):
        original = getattr(owner, method)

        def run(first, *args, **kwargs):
            inner.append(0.0)
            start = clock()
            result = original(first, *args, **kwargs)
            spent = clock() - start
            seconds[name(first)] += spent - inner.pop()
            inner[-1] += spent
            return result

        return patch.object(owner, method, run)

    with ExitStack() as stack:
        for each in (
            (Kernel, "__call__", lambda kernel: f"kernel {kernel.name}"),
            (Call, "run", lambda call: f"forward {call.node.op}"),
            (torch.autograd.function.BackwardCFunction, "apply", lambda node: node.name()),
            (StageRound, "_backward", lambda _: "PyTorch's own part of the backward pass"),
            (StageRound, "micro_batches", lambda _: "reading the batch"),
            (StageRound, "run_step", lambda _: "the rest"),
            (StageOptimizer, "step", lambda _: "optimizer"),
            (GradientChecksums, "add", lambda _: "checksums"),
        ):
            stack.enter_context(timed(*each))
        yield seconds


def print_profile(step: Step, repeats: int) -> None:
    with profiled() as seconds:
        for _ in range(repeats):
            step()
    for name, spent in seconds.most_common():
        if (share := spent / seconds.total()) >= 0.005:
            print(f"    {name:48}{spent / repeats * 1e3:9.2f} ms{share:7.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "models", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all but the last"
    )
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--profile", action="store_true", help="time each operator and kernel")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in WORKLOADS]:
        parser.error(f"There is no model {unknown[0]!r}.")
    torch.set_num_threads(options.threads)
    keep_freed_memory(256 * 2**20)
    for model in options.models or USUAL:
        torch.manual_seed(0)
        workload = WORKLOADS[model]()
        steps = {name: plain_step(workload, name == "onednn") for name in BASELINES}
        steps |= {name: trainer_step(workload, *CONTENDERS[name]) for name in options.only}
        seconds = measure(steps, options.turns)
        baseline = min(seconds[name] for name in BASELINES)
        print(model)
        for name, spent in seconds.items():
            print(f"  {name:20}{spent * 1e3:9.2f} ms{spent / baseline:7.2f} x", flush=True)
            if options.profile and name in CONTENDERS:
                print_profile(steps[name], max(2, round(3 * TURN_SECONDS / spent)))


if __name__ == "__main__":
    main()
