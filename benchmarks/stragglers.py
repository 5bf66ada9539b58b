"""What to do about slow trainers: python -m benchmarks.stragglers [errors] [losses]

It prints its figures, and draws its plots in benchmarks/results/.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.straggling.race import race
from examples.fashion_mnist import load
from tdml import coding
from tdml_client import Job

RESULTS = Path(__file__).parent / "results"
DESIGNS = {"bibd": 13, "paley": 13, "coset": 14, "biregular": 14, "repetition": 12}
DRAWS, STEPS, LOSS_TO_REACH = 100, 80, 0.75
CONTENDERS = {
    "wait for all": {"pipelines": 13},
    "3 backup workers": {"pipelines": 13, "backup_workers": 3},
    "staleness at most 16": {"pipelines": 13, "consistency": 16},
    "async": {"pipelines": 13, "consistency": "async"},
    "stacked baseline": {"pipelines": 13, "coding": "bibd:stacked", "backup_workers": 3},
    **{name: {"pipelines": n, "coding": name, "backup_workers": 3} for name, n in DESIGNS.items()},
}


def errors() -> None:
    figure, axes = plt.subplots(
        1, len(DESIGNS), figsize=(15, 3.6), sharey=True, layout="constrained"
    )
    dice = np.random.default_rng(0)
    for axis, (family, workers) in zip(axes, DESIGNS.items(), strict=True):
        assignment, counts = coding.design(family, workers), range(8)
        scheme, whole = "hadamard" if family == "biregular" else "diagonal", 2 * len(assignment)
        for label, name in (("code", scheme), ("stacked baseline", "stacked")):
            codes = [coding.build(assignment, name, seed=seed) for seed in range(DRAWS)]
            means = [
                np.mean([code.error(dice.choice(workers, s, replace=False)) for code in codes])
                / whole
                for s in counts
            ]
            axis.plot(counts, means, marker="o", label=label)
            print(f"{family:11} {label:17}", " ".join(f"{mean:.3f}" for mean in means))
        upper = [coding.biregular_bound(assignment, s) / whole for s in counts]
        lower = [coding.worst_case_lower_bound(assignment, s) / whole for s in counts]
        axis.plot(counts, upper, "k--", label="upper bound, random signs")
        axis.plot(counts, lower, "k:", label="lower bound, worst case")
        axis.plot(counts, [s / workers for s in counts], color="grey", label="no code")
        axis.set(title=f"{family}, {workers} workers", xlabel="stragglers")
    axes[0].set(ylabel="mean error", ylim=(-0.02, 0.85))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(RESULTS / "stragglers-error.png", dpi=80)


def losses() -> None:
    (images, labels), (test_images, test_labels) = load("train"), load("test")
    figure, axis = plt.subplots(figsize=(8, 4.5), layout="tight")
    for name, settings in CONTENDERS.items():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
        job = Job(
            model,
            train=(images[:12_000], labels[:12_000]),
            loss=F.cross_entropy,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.2),
            batch_size=16,
            rounds=1,
            steps_per_round=STEPS,
            audit_rate=0.05,  # for 20 segments, and so 20 points
            mode="gradient",
            servers=1,
            **settings,
        )
        curve = race(job, (test_images[:2000], test_labels[:2000]))
        axis.plot(*zip(*curve, strict=True), "--" if "coding" in settings else "-", label=name)
        reached = next((f"{when:.1f} s" for when, loss in curve if loss <= LOSS_TO_REACH), "never")
        end, loss = curve[-1]
        print(f"{name:21} loss {LOSS_TO_REACH}: {reached:7} end: {end:.1f} s, loss {loss:.3f}")
    axis.set(xlabel="simulated seconds", ylabel="test loss", ylim=(0.5, 2))
    axis.legend(ncols=2)
    figure.savefig(RESULTS / "stragglers-loss.png", dpi=90)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (errors, losses)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"There is no part called {unknown.pop()!r}. Choose from: {', '.join(parts)}.")
    for name in sys.argv[1:] or parts:
        parts[name]()
