"""python -m benchmarks.convergence [WORKLOAD ...]

Each job is given the loop's own epochs, batch size, optimizer and schedule, and nothing else.
"""

import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import click

from benchmarks.convergence.runs import LOOP, train, weight_error
from benchmarks.convergence.workloads import WORKLOADS

MOST_LOSS = {"language": 1.05, "wide_language": 1.05, "distilgpt2": 1.05, "ratings": 1.1}
"""With four pipelines, over the loop's."""
MOST_POINTS_LOST, MOST_WEIGHT_ERROR = 0.5, 1e-4


def report(name: str, runs: list[dict[str, float]]) -> bool:
    """Print the means, and say whether four pipelines are close enough to the loop."""
    measure, close = "loss" if name in MOST_LOSS else "accuracy", True
    loop = statistics.mean(run[measure] for run in runs if run["pipelines"] == LOOP)
    click.echo(f"{name}: the loop's {measure} is {loop:.4f}")
    for pipelines in sorted({run["pipelines"] for run in runs} - {LOOP}):
        own = [run for run in runs if run["pipelines"] == pipelines]
        mean, updates = statistics.mean(run[measure] for run in own), own[0]["rounds"] * pipelines
        if name in MOST_LOSS:
            text, within = f"{mean / loop:.3f} x", mean / loop <= MOST_LOSS[name]
        else:
            text, within = (
                f"{100 * (mean - loop):+.2f} points",
                100 * (loop - mean) <= MOST_POINTS_LOST,
            )
        close &= within or pipelines != 4
        click.echo(
            f"  {pipelines} pipelines: {mean:.4f}, {text}; {own[0]['rounds']} rounds of at least "
            f"{own[0]['least_steps']} steps; {sum(run['left_out'] for run in own)} of "
            f"{updates * len(own)} updates left out"
        )
    return close


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--seeds", type=click.IntRange(1), default=3)
@click.option("--pipelines", type=click.IntRange(1), multiple=True, default=(4, 8))
@click.option(
    "--processes", type=click.IntRange(1), default=1, help="distilgpt2 takes 12 GB in each."
)
@click.option(
    "--out", type=Path, default=Path(__file__).parent / "results", help="For raw results."
)
def main(
    names: tuple[str, ...], seeds: int, pipelines: tuple[int, ...], processes: int, out: Path
) -> None:
    """Train the named workloads, or all of them. It fails if a job falls short of its loop."""
    error = statistics.mean(map(weight_error, range(seeds)))
    click.echo(f"One pipeline over 20 rounds: its weights are {error:.1e} from the loop's")
    short = ["one pipeline"] * (not error <= MOST_WEIGHT_ERROR)
    out.mkdir(exist_ok=True)
    for name in names or WORKLOADS:
        arms = [(count, seed) for count in (LOOP, *pipelines) for seed in range(seeds)]
        with ProcessPoolExecutor(processes, get_context("spawn"), max_tasks_per_child=1) as pool:
            runs = list(pool.map(partial(train, name), *zip(*arms, strict=True)))
        (out / f"{name}.json").write_text(json.dumps(runs, indent=1) + "\n")
        short += [name] * (not report(name, runs))
    if short:
        raise click.ClickException(f"Too far from the loop: {', '.join(short)}.")


if __name__ == "__main__":
    main()
