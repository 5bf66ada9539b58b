"""Honest nodes whose processes are killed and whose disks flip bits: does any lose money?"""

import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.watch import Watch
from tdml.protocol.state import JobState
from tdml_client import Job, LocalNetwork, Run
from tdml_node.localnet.network import LocalNode

KILL_CHANCE = 0.2
"""In each round."""
_SEARCH_SECONDS = 0.5
_SHORT_LIVED = {"trainer": "work"}
"""Such files exist for a part of each round only, so every other flip waits for one."""
_TRIES = 10
_STUCK_SECONDS = 600


@dataclass
class Tally:
    seat_rounds: int = 0
    kills: Counter[str] = field(default_factory=Counter)
    flips: Counter[str] = field(default_factory=Counter)
    """By role and kind of file."""
    harm: list[str] = field(default_factory=list)
    """Each wage, bond, seat or model that was lost."""


def soak_with_faults(
    network: LocalNetwork, jobs: Sequence[Callable[[], Job]], seat_rounds: int, seed: int
) -> Tally:
    """Run the jobs in turn. Each must give the model that it gives undisturbed."""
    client, draw, tally = network.client(), random.Random(seed), Tally()
    expected = [client.submit(job()).wait().digest for job in jobs]
    connection, turn = Connection(network.rpc_url), 0
    with Watch(connection, Contracts(connection, network.contract)) as watch:
        while tally.seat_rounds < seat_rounds:
            run = client.submit(jobs[turn]())
            _disturb(network, watch, run, draw, tally)
            if (digest := run.wait(_STUCK_SECONDS).digest) != expected[turn]:
                tally.harm.append(f"Job {run.id} gave the model {digest}.")
            watch.catch_up()
            _count(watch.ledger.jobs[run.id], tally)
            turn = (turn + 1) % len(jobs)
    return tally


def _disturb(
    network: LocalNetwork, watch: Watch, run: Run, draw: random.Random, tally: Tally
) -> None:
    """In each round, flip a bit on one node of each role, and perhaps kill a node."""
    nodes, seen = [node for node in network.nodes if node.role != "api"], 0
    watch.wait(lambda: run.id in watch.ledger.jobs)

    def moved_on() -> bool:
        job = watch.ledger.jobs[run.id]
        return len(job.attempts) > seen or not job.running

    while watch.wait(moved_on, _STUCK_SECONDS) and (job := watch.ledger.jobs[run.id]).running:
        seen, seated = len(job.attempts), {job.validator, *(seat.address for seat in job.seats)}
        working = [node for node in nodes if node.role == "chain" or node.address in seated]
        for role in ("server", "trainer", "validator"):
            victim = draw.choice([node for node in working if node.role == role])
            if kind := _flip_a_bit(victim, draw):
                tally.flips[f"{role} {kind}"] += 1
            time.sleep(draw.uniform(0, 0.1))
        if draw.random() < KILL_CHANCE:
            (victim := draw.choice(working)).restart()
            tally.kills[victim.role] += 1


def _flip_a_bit(node: LocalNode, draw: random.Random) -> str | None:
    """It draws a kind of file, and then a file, of which the newer are the likelier."""
    awaited = _SHORT_LIVED.get(node.role) if draw.random() < 0.5 else None
    give_up = time.monotonic() + _SEARCH_SECONDS
    while awaited and awaited not in _files_by_kind(node) and time.monotonic() < give_up:
        time.sleep(0.02)
    for _ in range(_TRIES):
        with suppress(FileNotFoundError):  # it went as it was read
            if not (kinds := _files_by_kind(node)):
                continue
            kind = awaited if awaited and awaited in kinds else draw.choice(sorted(kinds))
            files = sorted(kinds[kind], key=lambda path: -path.stat().st_mtime_ns)
            with files[int(len(files) * draw.random() ** 3)].open("r+b") as file:
                if data := file.read():
                    file.seek(offset := draw.randrange(len(data)))
                    file.write(bytes([data[offset] ^ 1 << draw.randrange(8)]))
                    return kind
    return None


def _files_by_kind(node: LocalNode) -> dict[str, list[Path]]:
    """Those of the node's latest job."""
    kinds = defaultdict(list)
    with suppress(FileNotFoundError):  # a folder went as it was read
        jobs = sorted(node.home.glob("blobs/*/jobs/*"), key=lambda path: path.stat().st_mtime_ns)
        for folder in (*jobs[-1:], node.home / "relay"):
            for path in filter(Path.is_file, folder.rglob("[!.]*")):
                kinds["relay" if folder.name == "relay" else _kind(path, folder)].append(path)
    return kinds


def _kind(path: Path, job_folder: Path) -> str:
    *folders, name = (part for part in path.relative_to(job_folder).parts if part != "copies")
    if not re.match(r"[0-9a-f]{64}", name):
        return "records"
    return "states" if folders[-1].startswith("state") else folders[0].partition("-")[0]


def _count(job: JobState, tally: Tally) -> None:
    harm = [f"{address} was slashed" for address in job.slashed]
    harm += [f"{each.address} was dismissed: {each.reason}" for each in job.dismissals]
    if job.rounds_done < job.terms.rounds or job.fees_forfeited:
        harm.append(f"it ended as {job.end_reason}: {job.end_note}")
    for attempt in job.history:
        verdicts = attempt.outcome.verdicts if attempt.outcome else {}
        tally.seat_rounds += len(attempt.seats)
        harm += [
            f"{seat.address} was {verdicts.get(seat.address)} and unpaid in round {attempt.round}"
            for seat in attempt.seats
            if not attempt.wages.get(seat.address)
        ]
    harm += [f"{a} was not paid all" for a, due in job.earned.items() if job.payouts.get(a) != due]
    tally.harm += [f"Job {job.id}: {each}." for each in harm]
