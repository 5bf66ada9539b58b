"""Starts a contender cold, and reads the same clocks for each."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence

import numpy as np
import psutil

from benchmarks.speed.meters import cpu_seconds
from benchmarks.speed.workload import IMAGES, LABELS, ROOT, Workload
from tdml.core import Record, TdmlError

TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
"""What TDML's workers set for themselves."""


class Mark(Record, frozen=True):
    """Times are since the contender's start, and CPU is that of all its processes."""

    name: str
    seconds: float
    cpu_seconds: float
    facts: dict[str, float]


class Timeline(Record, frozen=True):
    contender: str
    workload: Workload
    variables: dict[str, str]
    load: float
    """The machine's one-minute load average, just before."""
    marks: tuple[Mark, ...]

    def at(self, name: str) -> Mark:
        return next(each for each in self.marks if each.name == name)

    @property
    def warm_round(self) -> Mark:
        """The mean of the rounds after the first.

        TDML's lone trainers begin a round before the one before it closes. Its last round has no
        such work in it, and would flatter it.
        """
        first, *warm = [each for each in self.marks if each.name == "round"]
        if self.contender == "local_network" and self.workload.stages == 1:
            warm.pop()
        last, count = warm[-1], len(warm)
        return Mark(
            "warm round",
            (last.seconds - first.seconds) / count,
            (last.cpu_seconds - first.cpu_seconds) / count,
            {name: (value - first.facts[name]) / count for name, value in last.facts.items()},
        )


def run(
    contender: str,
    workload: Workload,
    arguments: Sequence[str] = (),
    python: str = sys.executable,
    variables: Mapping[str, str] = {},
) -> Timeline:
    """Run a module of `contenders` with one thread for each of its processes' arithmetic."""
    if workload.model == "cnn" and not LABELS.exists():
        _unpack_images()
    module = f"benchmarks.speed.contenders.{contender}"
    # A contender's daemons must find this package before a library's of the same name.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    load, started = os.getloadavg()[0], time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [python, "-m", module, workload.argument(), *arguments],
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            marks = _read_marks(process, workload, started)
        except BaseException:
            kill_family(process.pid)
            raise
        if not marks or marks[-1].name != "end":
            log.seek(0)
            raise TdmlError(f"The contender {contender} failed:\n{log.read()[-3000:]}")
    return Timeline(contender, workload, dict(variables), load, tuple(marks))


def _unpack_images() -> None:
    from examples.fashion_mnist import load

    IMAGES.parent.mkdir(exist_ok=True)
    for path, column in zip((IMAGES, LABELS), load("train"), strict=True):
        np.save(path, column.numpy())


def _read_marks(process: subprocess.Popen[str], workload: Workload, started: float) -> list[Mark]:
    root, rounds = psutil.Process(process.pid), 0
    marks: list[Mark] = []
    for line in process.stdout or ():
        seconds, said = time.monotonic() - started, json.loads(line)
        rounds += said["mark"] == "round"
        # Reading a hundred processes' clocks would slow a short round, so most go unread.
        unread = said["mark"] == "round" and 1 < rounds < workload.rounds - 1
        marks.append(Mark(said["mark"], seconds, 0 if unread else cpu_seconds(root), said["facts"]))
        if said["mark"] == "end":
            break
    return marks


def kill_family(pid: int) -> None:
    root = psutil.Process(pid)
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
