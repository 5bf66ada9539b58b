"""What a contender is asked to run, and how it tells the harness of its progress.

Flower's server imports this, so it keeps to the standard library.
"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
IMAGES, LABELS = TOOLS / "fashion-images.npy", TOOLS / "fashion-labels.npy"
"""Unpacked beforehand, so that a contender reads only its own rows."""


@dataclass(frozen=True)
class Workload:
    model: Literal["cnn", "medium", "large", "transformer", "tiny"]
    rounds: int
    steps_per_round: int
    """A round is one pass over each pipeline's rows."""
    batch_size: int = 64
    pipelines: int = 4
    stages: int = 1
    micro_batches: int = 1
    lr: float = 0.02
    momentum: float = 0.9
    compression: str | None = None
    channels_last: bool = False
    """For the other contenders. TDML chooses its own layout."""
    link_bits_per_second: int | None = None
    """Each trainer's link to the validator, each way, after the first round."""
    watch_memory: bool = False
    """Sampling the validator's memory takes CPU, so timed runs go without."""

    @property
    def shard_rows(self) -> int:
        return self.steps_per_round * self.batch_size

    @property
    def rows(self) -> int:
        return self.pipelines * self.shard_rows

    def argument(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_command_line() -> "Workload":
        return Workload(**json.loads(sys.argv[1]))


def mark(name: str, **facts: float) -> None:
    """Tell the harness that `name` has just happened. It reads the clocks."""
    print(json.dumps({"mark": name, "facts": facts}), flush=True)


def finish(**facts: float) -> None:
    """Report the last facts, and stay until the harness has read this process's clocks."""
    # Not `getrusage`, whose peak carries over from the process that started this one.
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    mark("end", own_peak_bytes=1024 * int(peak_kib), **facts)
    sys.stdin.read()
