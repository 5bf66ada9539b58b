"""A service of two replicas, against the same model behind plain FastAPI with batching."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from benchmarks.speed import harness, peers, served_models
from benchmarks.speed.load_generator import Call, LoadGenerator
from benchmarks.speed.meters import cpu_seconds
from benchmarks.speed.outcomes import Figure, Outcome
from benchmarks.speed.workload import ROOT
from tdml.core import TdmlError

_MODELS = {"cnn": "Reference CNN", "bert": "BERT-mini, 64 tokens"}
_CALLERS, _ROWS = 32, 128
_WARM_SECONDS, _LATENCY_SECONDS, _THROUGHPUT_SECONDS, _KILL_SECONDS = 0.7, 0.7, 2.5, 2.0
_PEER_NEEDS = "httptools==0.9.0", "uvloop==0.23.0"


@dataclass(frozen=True)
class _Server:
    process: subprocess.Popen[str]
    urls: list[str]


@dataclass(frozen=True)
class _Turn:
    median_ms: float
    requests_per_second: float
    cpu_ms_per_request: float


def measure(repeats: int) -> Outcome:
    return Outcome([figure for kind in _MODELS for figure in _measure_model(kind, repeats)])


def _measure_model(kind: str, repeats: int) -> list[Figure]:
    rows = served_models.rows(kind, _ROWS)
    load = LoadGenerator(rows, served_models.forward(served_models.build(kind), rows))
    # The peer is given by hand the allocator's settings that TDML's workers choose themselves.
    peer = peers.install("fastapi", *_PEER_NEEDS), harness.TUNED_MALLOC
    with (
        _running("served_network", kind, sys.executable, {}) as own,
        _running("plain_fastapi", kind, *peer) as others,
    ):
        servers = own | others
        for server in servers.values():
            load.run(server.urls, _CALLERS, _WARM_SECONDS)
        turns = [
            {name: _turn(name, each, load) for name, each in servers.items()}
            for _ in range(repeats)
        ]
        calls = _calls_across_a_kill(servers["TDML"], load)
    latency, speed, cpu = (
        {name: statistics.median(getattr(turn[name], field) for turn in turns) for name in servers}
        for field in ("median_ms", "requests_per_second", "cpu_ms_per_request")
    )
    added = latency["TDML"] - latency["FastAPI"]  # which has one thread for it, as a replica has
    return [
        Figure(f"{_MODELS[kind]}: added latency at the median", added, "ms"),
        *(Figure(f"  one request at a time, {name}", latency[name], "ms") for name in servers),
        Figure(
            f"Throughput at {_CALLERS} callers, TDML / the faster plain FastAPI",
            speed["TDML"] / max(speed["FastAPI"], speed["FastAPI in one process"]),
            "x",
        ),
        *(Figure(f"  requests, {name}", speed[name], "/s") for name in servers),
        *(Figure(f"  CPU for each, {name}", cpu[name], "ms") for name in servers),
        Figure("Lost or wrong when a replica is killed", load.count_faults(calls), ""),
        Figure("  of requests", len(calls), ""),
        Figure("  the slowest", 1000 * max(each.ended - each.began for each in calls), "ms"),
    ]


def _turn(name: str, server: _Server, load: LoadGenerator) -> _Turn:
    root = psutil.Process(server.process.pid)
    lone = load.run(server.urls, 1, _LATENCY_SECONDS)
    cpu_before = cpu_seconds(root)
    calls = load.run(server.urls, _CALLERS, _THROUGHPUT_SECONDS)
    if faults := load.count_faults(lone + calls):
        raise TdmlError(f"{name} lost {faults} requests, or answered them wrongly.")
    _wait_until_idle(root)  # Audits that are still running belong to this turn.
    return _Turn(
        1000 * statistics.median(each.ended - each.began for each in lone),
        len(calls) / (calls[-1].ended - min(each.began for each in calls)),
        1000 * (cpu_seconds(root) - cpu_before) / len(calls),
    )


def _wait_until_idle(root: psutil.Process) -> None:
    for _ in range(25):
        before = cpu_seconds(root)
        time.sleep(0.2)
        if cpu_seconds(root) - before < 0.05:
            return


def _calls_across_a_kill(server: _Server, load: LoadGenerator) -> list[Call]:
    line = server.process.stdin
    threading.Timer(_KILL_SECONDS, lambda: print(file=line, flush=True)).start()
    calls = load.run(server.urls, _CALLERS, 2 * _KILL_SECONDS)
    quarter = len(calls) // 4
    counts = [len(_replicas_in(part)) for part in (calls[:quarter], calls[-quarter // 2 :])]
    if counts != [2, 1] and not load.count_faults(calls):
        raise TdmlError(f"{counts[0]} replicas answered before the kill, and {counts[1]} after it.")
    return calls


def _replicas_in(calls: list[Call]) -> set[bytes]:
    return {
        name for call in calls for name in re.findall(rb'"replica":"([^"]+)"', call.body or b"")
    }


@contextlib.contextmanager
def _running(
    contender: str, kind: str, python: str, variables: dict[str, str]
) -> Iterator[dict[str, _Server]]:
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [python, "-m", f"benchmarks.speed.contenders.{contender}", kind],
            cwd=ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        if not (said := next(process.stdout or iter(()), "")):
            process.wait()
            log.seek(0)
            raise TdmlError(f"The contender {contender} failed:\n{log.read()[-3000:]}")
        yield {name: _Server(process, urls) for name, urls in json.loads(said).items()}
