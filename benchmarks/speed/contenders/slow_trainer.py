"""TDML on a local network whose first trainer is slow, if the job has a quorum.

Its slowness is emulated: after a round's work it waits nine times as long as that took.
"""

import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from benchmarks.speed.contenders.local_network import job_for
from benchmarks.speed.workload import Workload, finish, mark
from tdml.proof.trace import Delivery
from tdml.protocol.terms import Role
from tdml_client import LocalNetwork
from tdml_node.compute import round_runner, seat_session
from tdml_node.localnet import entrypoints
from tdml_node.settings import NodeSettings

SLOWDOWN = 10
_MODULE = "benchmarks.speed.contenders.slow_trainer"


def train_slowly(*arguments: Any) -> Delivery:
    started = time.monotonic()
    delivery = round_runner.train(*arguments)
    time.sleep((SLOWDOWN - 1) * (time.monotonic() - started))
    return delivery


def daemon(line: Connection, settings: NodeSettings, adversary: None) -> None:
    vars(seat_session)["train"] = train_slowly
    entrypoints.daemon(line, settings, adversary)


class _SlowNetwork(LocalNetwork):
    def _forks_for(self, role: Role, number: int) -> Any:
        forks = super()._forks_for(role, number)
        if (role, number) != (Role.TRAINER, 0):
            return forks
        return SimpleNamespace(start=lambda _, *rest: forks.start(f"{_MODULE}:daemon", *rest))


def main(workload: Workload, quorum: int | None) -> None:
    kind = _SlowNetwork if quorum else LocalNetwork
    with kind(servers=workload.pipelines, trainers=workload.pipelines) as network:
        run = network.client().submit(replace(job_for(workload), quorum=quorum))
        for closed in run.follow(retries=True):
            if not closed.advanced:
                raise SystemExit(f"Round {closed.number} failed.")
            mark("round")
        result = run.wait()
        mark("model")
        trainers = [seat for each in result.rounds for seat in each.seats if seat.stage is not None]
        if any(seat.verdict not in ("accepted", "outranked", "late") for seat in trainers):
            raise SystemExit("A trainer went unpaid.")
        late = [seat for seat in trainers if seat.verdict == "late"]
        finish(late=len(late), in_time=len(trainers) - len(late))


if __name__ == "__main__":
    main(Workload.from_command_line(), int(sys.argv[2]) if sys.argv[2:] else None)
