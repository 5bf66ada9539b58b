"""Run each example script locally and as a job, and compare their validation losses.

    python -m benchmarks.scripts [NAME ...]

It downloads three pretrained models, needs Fashion-MNIST, and fails if a gap is above 2%.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
CSV = "docstrings.csv"
SCRIPTS = {"text_classification": [CSV], "lora": [CSV], "resnet": [], "lightning_module": []}
LARGEST_GAP = 0.02


def run(folder: str, name: str, *arguments: str) -> str:
    command = [sys.executable, str(EXAMPLES / f"{name}.py"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def loss_in(printed: str) -> float:
    return float(re.findall(r"Validation loss: ([\d.]+)", printed)[-1])


def measure(folder: str, name: str, *arguments: str) -> tuple[float, float]:
    """The validation loss, and the seconds."""
    started = time.monotonic()
    return loss_in(run(folder, name, *SCRIPTS[name], *arguments)), time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(SCRIPTS)}; by default all")
    names, gaps = parser.parse_args().names or list(SCRIPTS), []
    if unknown := [name for name in names if name not in SCRIPTS]:
        parser.error(f"There is no example {unknown[0]!r}.")
    print("| Example | Local | Job | Gap | Seconds, local | Seconds, job |\n" + "|---" * 6 + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            run(folder, "docstrings", CSV)
            job, job_seconds = measure(folder, name, "--out", "job")
            local, local_seconds = measure(folder, name, "--out", "local", "--local")
        gaps.append(job / local - 1)
        row = f"{local:.4f} | {job:.4f} | {gaps[-1]:+.2%} | {local_seconds:.0f} | {job_seconds:.0f}"
        print(f"| {name} | {row} |", flush=True)
    if max(map(abs, gaps)) > LARGEST_GAP:
        raise SystemExit(f"A gap is above {LARGEST_GAP:.0%}.")


if __name__ == "__main__":
    main()
