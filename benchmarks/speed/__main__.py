"""python -m benchmarks.speed [ROW ...]"""

import compileall
import importlib
import os
import platform
import subprocess
import sysconfig
from importlib.metadata import version
from pathlib import Path

import click
import msgspec
import psutil

from benchmarks.speed.workload import ROOT
from tdml.core import TdmlError, encode
from tdml.core.files import write_atomically

ROWS = (
    *("reference", "cold_start", "large", "memory", "pipeline", "scaling", "gas"),
    *("compression", "traffic", "utilisation", "validator_cpu", "quorum", "accuracy", "paper"),
    *("sparse_loss", "synchronous", "serving"),
)


def _setting() -> dict[str, str]:
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    git = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True)
    return {
        "processor": names[0].partition(":")[2].strip() if names else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "python": platform.python_version(),
        "torch": version("torch"),
        "commit": git.stdout.decode().strip(),
    }


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(ROWS))
@click.option("--repeats", type=click.IntRange(1), default=3, help="Runs or seeds of each kind.")
@click.option(
    "--out", type=Path, default=Path(__file__).parent / "results", help="For raw results."
)
def main(rows: tuple[str, ...], repeats: int, out: Path) -> None:
    """Run the named rows, or all of them. Leave the machine idle meanwhile."""
    # As pip does on installing, and did for the peers. The dev install skips it.
    for folder in (ROOT / "tdml", ROOT / "node", ROOT / "client", sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2)
    setting = _setting()
    click.echo(", ".join(f"{name}: {value}" for name, value in setting.items()))
    for row in rows or ROWS:
        click.echo(f"\n{row} (load {os.getloadavg()[0]:.1f})")
        try:
            outcome = importlib.import_module(f"benchmarks.speed.rows.{row}").measure(repeats)
        except TdmlError as error:
            raise click.ClickException(str(error)) from None
        for figure in outcome.figures:
            click.echo(f"  {figure}")
        text = msgspec.json.format(encode({"setting": setting, "outcome": outcome}), indent=0)
        write_atomically(out / f"{row}.json", [text, b"\n"], mode=0o644)


if __name__ == "__main__":
    main()
