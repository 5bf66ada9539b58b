"""python -m benchmarks.portable_quality [WORKLOAD ...]

Train in each arithmetic through the product's rounds, from the same weights and on the same
batches in the same order, and compare the held-out losses. Plain PyTorch computes those.

Two native runs differ too, and the control shows by how much: it is native, with other dropout
masks and with every starting weight moved to the next float32.
"""

import json
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import click
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.convergence.runs import score
from benchmarks.convergence.workloads import Workload, cnn, fine_tuning
from benchmarks.rounds import simulate
from tdml.proof.profile import pin_numerics
from tdml_client import Job
from tdml_node.workers.allocator import keep_freed_memory

ARMS = ("native", "control", "portable", "portable-fast")
LARGEST_GAP = 0.01
"""Between the mean losses of native and portable runs."""

Run = dict[str, float]


class ResNet(nn.Module):
    """Twenty layers, as in the original network for CIFAR-10, behind the ImageNet stem."""

    def __init__(self) -> None:
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64], "depths": [3, 3, 3]}
        config = ResNetConfig(num_channels=1, num_labels=10, layer_type="basic", **sizes)
        self.network = ResNetForImageClassification(config)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).logits


def resnet() -> Workload:
    """With no warm-up and a rate of 0.05, two native runs end up to 3% apart."""

    def schedule(optimizer: Optimizer, steps: int) -> OneCycleLR:
        return OneCycleLR(optimizer, 0.02, total_steps=steps, cycle_momentum=False)

    return replace(cnn(), model=ResNet, epochs=1, schedule=schedule)


WORKLOADS = {
    "resnet": resnet,
    "gpt2": partial(fine_tuning, "openai-community/gpt2", rows=384),
    "distilgpt2": partial(fine_tuning, "distilbert/distilgpt2", rows=384),
}
SEEDS = {"resnet": 3, "gpt2": 1, "distilgpt2": 1}
"""Training from scratch is chaotic, and fine-tuning is not."""


def train(name: str, arm: str, seed: int, most_steps: int | None) -> Run:
    pin_numerics(1)
    keep_freed_memory(2**28)
    workload = WORKLOADS[name]()
    torch.manual_seed(seed)
    model, order = workload.model(), torch.randperm(len(workload.train[1]))
    order = order[: most_steps and most_steps * workload.batch_size]
    # The loader fixes the order, so the job's seed decides only the dropout masks.
    loader = DataLoader(TensorDataset(*(c[order] for c in workload.train)), workload.batch_size)
    before = score(model, workload)["loss"] if arm == "native" else None
    if arm == "control":
        for weight in model.parameters():
            weight.data = weight.data.nextafter(2 * weight.data)
    optimizer, steps = workload.optimizer(model.parameters()), workload.epochs * len(loader)
    job = Job(
        model.train(),
        train=loader,
        validation=tuple(column[: workload.batch_size] for column in workload.validation),
        loss=workload.loss,
        optimizer=optimizer,
        lr_schedule=workload.schedule(optimizer, steps),
        epochs=workload.epochs,
        rounds=1,
        pipelines=1,
        seed=2 * seed + (arm == "control"),
        arithmetic="native" if arm == "control" else arm,
    )
    started = time.process_time()
    (closed,) = simulate(job)
    facts = {"steps": closed.steps, "cpu_seconds": round(time.process_time() - started)}
    model.load_state_dict(closed.state_dict)
    return facts | score(model, workload) | ({"loss_before": before} if before else {})


def report(name: str, runs: dict[str, dict[str, Run]]) -> bool:
    """Print each arm beside the native runs of its seeds. False if 20 bits is too far off."""
    native, close = runs.get("native", {}), True
    if native:
        before = statistics.mean(run["loss_before"] for run in native.values())
        click.echo(f"{name}: a held-out loss of {before:.4f} before training")
    for arm in ARMS:
        own = {seed: run for seed, run in runs.get(arm, {}).items() if seed in native}
        if not own:
            continue
        loss = statistics.mean(run["loss"] for run in own.values())
        gap = loss / statistics.mean(native[seed]["loss"] for seed in own) - 1
        gaps = ", ".join(f"{run['loss'] / native[s]['loss'] - 1:+.2%}" for s, run in own.items())
        text = f"  {arm}: {loss:.4f}, {gap:+.2%} (by seed: {gaps})"
        if accuracies := [run["accuracy"] for run in own.values() if "accuracy" in run]:
            text += f", accuracy {statistics.mean(accuracies):.2%}"
        click.echo(text)
        close &= arm != "portable" or abs(gap) <= LARGEST_GAP
    return close


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--arm", "arms", type=click.Choice(ARMS), multiple=True, default=ARMS)
@click.option("--seeds", type=click.IntRange(1), help="By default 3 for the ResNet, and else 1.")
@click.option("--steps", type=click.IntRange(1), help="For a shorter run, with its own results.")
@click.option(
    "--out",
    type=Path,
    default=Path(__file__).parent / "portable_quality.json",
    help="For raw results. Those of runs that are not made again stay in it.",
)
def main(
    names: tuple[str, ...], arms: tuple[str, ...], seeds: int | None, steps: int | None, out: Path
) -> None:
    """Train the named workloads, or resnet and gpt2. It fails if 20 bits is over 1% from native."""
    results, far = json.loads(out.read_text()) if out.exists() else {}, []
    for name in names or ("resnet", "gpt2"):
        label = f"{name}, {steps} steps" if steps else name
        runs = results.setdefault(label, {})
        for seed in range(seeds or SEEDS[name]):
            for arm in arms:
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    run = pool.submit(train, name, arm, seed, steps).result()
                runs.setdefault(arm, {})[str(seed)] = run
                out.write_text(json.dumps(results, indent=1) + "\n")
        far += [label] * (not report(label, runs))
    if far:
        raise click.ClickException(f"Too far from native: {', '.join(far)}.")


if __name__ == "__main__":
    main()
