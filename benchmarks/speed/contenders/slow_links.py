"""TDML with emulated compute, and every call of every node over a slow link, the chain's included.

It takes the workload, the seconds of compute in a round, and those of a round trip.
"""

import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from benchmarks.speed.emulation import REPLAY, Notes, lasting
from benchmarks.speed.throttle import Links, Throttle
from benchmarks.speed.workload import Workload, finish
from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.watch import Watch
from tdml.protocol.terms import Role
from tdml_client import LocalNetwork
from tdml_node.localnet import entrypoints
from tdml_node.settings import NodeSettings
from tdml_node.workers.forkserver import ForkServer

if TYPE_CHECKING:
    from tdml_client import Job

_MODULE = "benchmarks.speed.contenders.slow_links"


def _emulate(settings: NodeSettings, notes: Notes, seconds: float) -> None:
    """Make a round's steps last `seconds`, in training and in replay, and note each wait."""
    from tdml.training.stage_round import StageRound
    from tdml_node.compute.finished_work import FinishedWork
    from tdml_node.compute.held_model import HeldModel
    from tdml_node.compute.seat_session import SeatSession

    who, run_segment, steps = settings.home.name, StageRound.run_segment, contextlib.ExitStack()

    def run_slowly(work: StageRound, segment: int, channel: Any) -> None:
        round = work.task.assignment.round
        if segment == 0 and settings.role is Role.TRAINER:
            steps.enter_context(notes.computing(who, round, seconds))
        elif segment == 0:
            notes.add(who, REPLAY, round=round)
            steps.enter_context(lasting(seconds))
        run_segment(work, segment, channel)
        if segment == work.recipe.segments - 1:
            steps.close()

    def note_around(owner: type, method: str, before: str, after: str) -> None:
        call: Callable[..., object] = getattr(owner, method)

        @functools.wraps(call)
        def noted(*arguments: object) -> object:
            if before:
                notes.add(who, before)
            result = call(*arguments)
            notes.add(who, after)
            return result

        setattr(owner, method, noted)

    StageRound.run_segment = run_slowly  # type: ignore[method-assign, assignment]
    note_around(StageRound, "write_update", "", "encoding the update and the state")
    note_around(SeatSession, "commit", "audits of the round before", "committing on the chain")
    note_around(FinishedWork, "upload", "", "uploading")
    note_around(HeldModel, "obtain", "other trainers, scoring, aggregation", "the next model")


def daemon(line: Any, settings: NodeSettings, notes: Notes, seconds: float) -> None:
    _emulate(settings, notes, seconds)
    entrypoints.daemon(line, settings, None)


class _Network(LocalNetwork):
    def __init__(self, workload: Workload, notes: Notes, seconds: float) -> None:
        super().__init__(servers=workload.pipelines, trainers=workload.pipelines)
        self.links, self._emulation = Links(), (notes, seconds)

    def _throttle(self, port: int = 0) -> Throttle:
        return self._cleanup.enter_context(contextlib.closing(Throttle(self.links, port)))

    def _settings(self, role: Role, number: int) -> NodeSettings:
        settings = super()._settings(role, number)
        chain = self._throttle(urlsplit(settings.rpc_url).port or 0)
        settings = replace(settings, rpc_url=f"http://{chain.endpoint}")
        if role is Role.TRAINER:
            return settings
        own = self._throttle()
        return replace(settings, bind=own.target, advertise=own.endpoint)

    def _forks_for(self, role: Role, number: int) -> ForkServer:
        forks = super()._forks_for(role, number)

        def start(_: str, settings: NodeSettings, adversary: None) -> object:
            return forks.start(f"{_MODULE}:daemon", settings, *self._emulation)

        return cast(ForkServer, SimpleNamespace(start=start))


def _job(workload: Workload) -> "Job":
    from benchmarks.speed import models
    from benchmarks.speed.contenders.jobs import job_on

    rows = workload.rows * workload.rounds
    train = models.load_rows(workload, 0, rows)
    validation = models.load_rows(workload, rows, 2 * workload.batch_size)
    return job_on(workload, train, validation, adamw=True, audit="rounds", round_timeout=600)


def _watch(network: LocalNetwork) -> Watch:
    connection = Connection(network.rpc_url)
    return Watch(connection, Contracts(connection, network.contract))


def main(workload: Workload, seconds: float, round_trip_seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        notes = Notes(Path(folder, "notes"))
        network, job = _Network(workload, notes, seconds), _job(workload)
        with network, _watch(network) as watch:
            number = network.client().submit(job).id
            watch.catch_up()

            def await_start(round: int) -> None:
                while notes.begun(round) < workload.pipelines:
                    if watch.wait(lambda: not watch.ledger.jobs[number].running, 0.2):
                        raise SystemExit(f"The job has ended before round {round}.")

            await_start(1)
            network.links.bits_per_second = workload.link_bits_per_second
            network.links.round_trip_seconds = round_trip_seconds
            await_start(workload.rounds)
            replayed = (facts["round"] for _, name, _, facts in notes.read() if name == REPLAY)
            replays = sum(round < workload.rounds - 1 for round in replayed)
            finish(replays=replays, **notes.waits(workload.rounds, seconds))


if __name__ == "__main__":
    main(Workload.from_command_line(), float(sys.argv[2]), float(sys.argv[3]))
