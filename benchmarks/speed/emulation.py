"""Compute as on an accelerator: a few real steps, and then a wait that leaves the CPU free.

A few cores cannot give every trainer and every replay a long round at once. Each process notes in
one file when it passes the points of a round, and the time between two rounds' compute is read
from that.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

COMPUTE, COMPUTED, REPLAY = "loading the weights and the state", "computed", "replay"
"""A note is named for the wait that it ends."""


@dataclass(frozen=True)
class Notes:
    path: Path

    def add(self, who: str, name: str, **facts: float) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps([who, name, time.monotonic(), facts]) + "\n")

    @contextmanager
    def computing(self, who: str, round: int, seconds: float) -> Iterator[None]:
        """The first round is not measured, so a trainer does not wait in it."""
        self.add(who, COMPUTE, round=round)
        with lasting(seconds if round > 1 else 0):
            yield
        self.add(who, COMPUTED, round=round)

    def read(self) -> list[tuple[str, str, float, dict[str, float]]]:
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def begun(self, round: int) -> int:
        """How many trainers have begun to compute a round."""
        wanted = COMPUTE, {"round": round}
        return len({who for who, name, _, facts in self.read() if (name, facts) == wanted})

    def waits(self, rounds: int, seconds: float) -> dict[str, float]:
        """By name, the mean over trainers and rounds, from the second's compute to the last's.

        Together with `seconds`, they make up the whole of that time.
        """
        notes, waits = self.read(), defaultdict[str, float](float)
        trainers = {who for who, name, _, _ in notes if name == COMPUTE}
        for trainer, round in product(trainers, range(2, rounds)):
            own = [note[1:] for note in notes if note[0] == trainer]
            began, ended, next_began = (
                max(at for name, at, facts in own if (name, facts) == (point, {"round": number}))
                for point, number in ((COMPUTE, round), (COMPUTED, round), (COMPUTE, round + 1))
            )
            waits["steps that outlast the emulated time"] += ended - began - seconds
            seen, last = set[str](), ended
            for name, at, _ in own:
                if ended < at <= next_began and (name not in seen or at == next_began):
                    waits[name] += at - last
                    seen, last = seen | {name}, at
        return {name: total / len(trainers) / (rounds - 2) for name, total in waits.items()}


@contextmanager
def lasting(seconds: float) -> Iterator[None]:
    until = time.monotonic() + seconds
    yield
    time.sleep(max(0.0, until - time.monotonic()))
