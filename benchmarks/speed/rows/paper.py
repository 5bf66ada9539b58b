"""The TDML paper's comparison. As a row it uses the reference CNN; at full size:

python -m benchmarks.speed.rows.paper --cifar10 cifar-10-batches-bin --device cuda --epochs 50
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import click
from matplotlib import rc_context
from matplotlib.figure import Figure as Plot
from torch import nn

from benchmarks.speed.outcomes import Curve, Figure, Outcome
from benchmarks.speed.resnet50 import load_cifar10, resnet50
from benchmarks.speed.simulation import Arm, Columns, Problem
from benchmarks.speed.workload import ROOT
from examples import fashion_mnist
from tdml.core import TdmlError

_SMALL_ROWS, _SMALL_EPOCHS = 16_640, 5
_VALIDATION_ROWS = 1280
_BATCH_SIZE, _ROUNDS_PER_EPOCH = 32, 4

_ARMS = (
    Arm("One process", 0, _ROUNDS_PER_EPOCH, _BATCH_SIZE),
    Arm("Pipeline only, 2 stages", 1, _ROUNDS_PER_EPOCH, _BATCH_SIZE, stages=2),
    Arm("FedAvg, 4 clients", 4, 1, _BATCH_SIZE, aggregator="mean"),
    *(
        Arm(f"TDML, {count} pipelines", count, _ROUNDS_PER_EPOCH, _BATCH_SIZE, outer_momentum=0.5)
        for count in (2, 4, 8)
    ),
)


def measure(_: int) -> Outcome:
    images, labels = fashion_mnist.load("train")
    rows, test = (images[:_SMALL_ROWS], labels[:_SMALL_ROWS]), fashion_mnist.load("test")
    plot = ROOT / "benchmarks" / "results" / "paper-comparison.svg"
    return _compare(fashion_mnist.reference_cnn, rows, test, _SMALL_EPOCHS, "cpu", plot)


def _compare(
    model: Callable[[], nn.Module],
    rows: Columns,
    test: Columns,
    epochs: int,
    device: str,
    plot: Path,
) -> Outcome:
    """The rows that no arm's rounds divide evenly join the validation set."""
    (images, labels), unit = rows, 8 * _ROUNDS_PER_EPOCH * _BATCH_SIZE
    if (count := (len(labels) - _VALIDATION_ROWS) // unit * unit) < unit:
        raise TdmlError(f"There are {len(labels)} rows, and {unit + _VALIDATION_ROWS} are needed.")
    train, validation = (images[:count], labels[:count]), (images[count:], labels[count:])
    curves = Problem(model, train, validation, test, epochs, device).curves(_ARMS, 1, epochs)
    _draw(curves, plot)
    figures = []
    for curve in curves:
        last = curve.points[-1]
        figures += [Figure(curve.arm, 100 * last.accuracy, "%"), Figure("  loss", last.loss, "")]
    return Outcome(figures, curves=curves)


def _draw(curves: Sequence[Curve], path: Path) -> None:
    plot = Plot(figsize=(9, 3.6), layout="constrained")
    accuracy, loss = plot.subplots(1, 2)
    for curve, marker in zip(curves, "osD^v<", strict=True):
        epochs, style = [each.epochs for each in curve.points], f"-{marker}"
        accuracy.plot(epochs, [100 * each.accuracy for each in curve.points], style, markersize=4)
        loss.plot(epochs, [each.loss for each in curve.points], style, ms=4, label=curve.arm)
    for axes, label in ((accuracy, "Test accuracy (%)"), (loss, "Test loss")):
        axes.set(xlabel="Epochs", ylabel=label)
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    loss.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tdml"}):
        plot.savefig(path, metadata={"Date": None})


@click.command()
@click.option("--cifar10", type=Path, required=True, help="The folder with data_batch_1.bin.")
@click.option("--device", default="cuda", show_default=True)
@click.option("--epochs", type=click.IntRange(1), default=50, show_default=True)
@click.option("--plot", type=Path, default="paper-comparison.svg", show_default=True)
def main(cifar10: Path, device: str, epochs: int, plot: Path) -> None:
    """Run the comparison with ResNet-50 on CIFAR-10."""
    try:
        rows, test = (load_cifar10(cifar10, n) for n in ("data_batch_*.bin", "test_batch.bin"))
        outcome = _compare(resnet50, rows, test, epochs, device, plot)
    except TdmlError as error:
        raise click.ClickException(str(error)) from None
    click.echo("\n".join(map(str, outcome.figures)))


if __name__ == "__main__":
    main()
