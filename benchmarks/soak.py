"""Many jobs under random kills, and then one long job: do memory, descriptors or CPU time creep?

    python benchmarks/soak.py                      # 20 jobs, 3 at a time, and then 300 rounds
    python benchmarks/soak.py --seat-rounds 2000   # instead: kills and flipped bits cost nobody

A restart would hide a leak, so half of each role is spared, and those are the nodes measured.
Exits with status 1 if a figure grows past its bound, or a node loses anything.
benchmarks/results/reliability.md gives the figures.
"""

import argparse
import contextlib
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.disk_faults import Tally, soak_with_faults
from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.watch import Watch
from tdml_client import Client, Job, LocalNetwork
from tdml_node.localnet.network import LocalNode

AT_ONCE = 3
SPARED = ("validator-0", "server-0", "trainer-0", "trainer-1")
MAX_GROWTH_MIB = 16
MAX_MORE_DESCRIPTORS = 6
MAX_SLOWDOWN = 1.25


@dataclass(frozen=True)
class Sample:
    """Of one daemon with its workers."""

    memory_mib: float
    descriptors: int
    threads: int
    cpu_seconds: float

    @staticmethod
    def of(node: LocalNode) -> "Sample":
        daemon = psutil.Process(node.pid)
        memory_bytes, descriptors, threads, cpu_seconds = 0, 0, 0, 0.0
        for process in (daemon, *daemon.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                memory_bytes += process.memory_full_info().uss
                descriptors += process.num_fds()
                threads += process.num_threads()
                cpu_seconds += sum(process.cpu_times()[:4])  # with children that have ended
        return Sample(memory_bytes / 2**20, descriptors, threads, cpu_seconds)


@dataclass(frozen=True)
class Reading:
    rounds: int
    """Closed so far."""
    wall_seconds: float
    samples: dict[str, Sample]


def read(nodes: Sequence[LocalNode], rounds: int) -> Reading:
    return Reading(rounds, time.monotonic(), {node.home.name: Sample.of(node) for node in nodes})


def tiny_job(
    validator: LocalNode, rounds: int, pipelines: int, allow: list[str] | None, stages: int = 2
) -> Job:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 2))
    rows = torch.randn(320, 8)
    return Job(
        model,
        train=(rows, (rows.sum(1) > 0).long()),
        loss=F.cross_entropy,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5),
        batch_size=16,
        rounds=rounds,
        steps_per_round=2,
        pipelines=pipelines,
        stages=stages,
        validator=validator.address,
        panel=(),
        allow=allow,
    )


def many_jobs(network: LocalNetwork, client: Client, jobs: int, seed: int) -> list[Reading]:
    """Each wave has one job at least for each validator. Readings are taken at rest."""
    draw, kills = random.Random(seed), Counter[str]()
    spared = [node for node in network.nodes if node.home.name in SPARED]
    prey = [node for node in network.nodes if node not in spared and node.role != "api"]
    validators = [node for node in network.nodes if node.role == "validator"]
    readings, results = [], []
    with ThreadPoolExecutor(AT_ONCE) as pool:
        while len(results) < jobs:
            count = min(AT_ONCE, jobs - len(results))
            runs = [client.submit(tiny_job(validators[n % 2], 3, 2, None)) for n in range(count)]
            waiting = [pool.submit(run.wait) for run in runs]
            for _ in runs:
                if wait(waiting, draw.expovariate(1.0)).not_done:
                    victim = draw.choice(prey)
                    victim.restart()
                    kills[victim.role] += 1
            results += [each.result() for each in waiting]
            time.sleep(2)  # for the seats to be cleared away
            readings.append(read(spared, 3 * len(results)))
    sound = [
        result
        for result in results
        if (result.status, result.digest, result.slashed) == ("completed", results[0].digest, {})
        and sum(result.payouts.values()) + result.refund == result.budget
    ]
    print(f"{len(sound)} of {jobs} jobs gave one digest with sound books. Kills: {dict(kills)}.")
    if len(sound) < jobs:
        raise SystemExit(1)
    return readings


def long_job(network: LocalNetwork, client: Client, rounds: int) -> list[Reading]:
    spared = [node for node in network.nodes if node.home.name in SPARED]
    run = client.submit(tiny_job(spared[0], rounds, 1, [str(node.address) for node in spared]))
    connection, readings = Connection(network.rpc_url), []
    with Watch(connection, Contracts(connection, network.contract)) as watch:

        def reach(mark: int) -> int:
            def job_there() -> bool:
                job = watch.ledger.jobs[run.id]
                return job.rounds_done >= mark or not job.running

            watch.wait(job_there)
            return watch.ledger.jobs[run.id].rounds_done

        for sixth in range(7):  # the last reading comes while the seats are still held
            done = reach(min(max(1, rounds * sixth // 6), rounds - 3))
            readings.append(read([network.nodes[0], *spared], done))
    if (status := run.wait().status) != "completed":
        raise SystemExit(f"The long job ended as {status}.")
    return readings


def faulty_jobs(network: LocalNetwork, seat_rounds: int, seed: int, rounds: int = 20) -> Tally:
    """Two pipelines, of two stages and of one in turn."""
    validator = next(node for node in network.nodes if node.role == "validator")
    jobs = [partial(tiny_job, validator, rounds, 2, None, stages) for stages in (2, 1)]
    return soak_with_faults(network, jobs, seat_rounds, seed)


def report_faults(tally: Tally) -> None:
    print(f"{tally.seat_rounds} seat-rounds.")
    for name, counts in (("kills", tally.kills), ("flipped bits", tally.flips)):
        print(f"{counts.total()} {name}: {dict(sorted(counts.items()))}")
    print("\n".join(tally.harm) or "Nobody was slashed, unpaid or dismissed, and no model changed.")


def report(readings: Sequence[Reading]) -> list[str]:
    """Print a table, and return what grew. The first stretch is the warm-up."""
    names, cpu_ms = list(readings[0].samples), []
    print("| Rounds | CPU ms a round | Wall ms a round |", " | ".join(names), "|")
    print("|---" * (3 + len(names)) + "|")
    for before, after in pairwise(readings):
        rounds = after.rounds - before.rounds
        spent = sum(after.samples[n].cpu_seconds - before.samples[n].cpu_seconds for n in names)
        cpu_ms.append(1000 * spent / rounds)
        wall_ms = 1000 * (after.wall_seconds - before.wall_seconds) / rounds
        cells = (
            f"{s.memory_mib:.0f} / {s.descriptors} / {s.threads}" for s in after.samples.values()
        )
        print(f"| {after.rounds} | {cpu_ms[-1]:.0f} | {wall_ms:.0f} |", " | ".join(cells), "|")
    print("Each node: private MiB / descriptors / threads.\n")
    grown = []
    for name in names:
        first, last = readings[1].samples[name], readings[-1].samples[name]
        if last.memory_mib - first.memory_mib > MAX_GROWTH_MIB:
            grown.append(f"{name}: memory from {first.memory_mib:.0f} to {last.memory_mib:.0f} MiB")
        if last.descriptors - first.descriptors > MAX_MORE_DESCRIPTORS:
            grown.append(f"{name}: descriptors from {first.descriptors} to {last.descriptors}")
    early, late = sum(cpu_ms[:2]) / 2, sum(cpu_ms[-2:]) / 2
    if late > MAX_SLOWDOWN * early:
        grown.append(f"CPU time from {early:.0f} to {late:.0f} ms a round")
    return grown


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=300, help="of the long job")
    parser.add_argument("--seed", type=int, default=0, help="of the kills and flips")
    parser.add_argument("--seat-rounds", type=int, help="run so many with kills and flipped bits")
    options = parser.parse_args()
    if options.seat_rounds:
        with LocalNetwork(servers=2, trainers=4) as network:
            report_faults(tally := faulty_jobs(network, options.seat_rounds, options.seed))
        return bool(tally.harm)
    if options.jobs < 3 * AT_ONCE or options.rounds < 60:
        parser.error(f"A trend needs {3 * AT_ONCE} jobs and 60 rounds at least.")
    with LocalNetwork(servers=2, trainers=4, validators=2) as network:
        client = network.client()
        grown = report(many_jobs(network, client, options.jobs, options.seed))
        grown += report(long_job(network, client, options.rounds))
    print("\n".join(f"Grew: {each}" for each in grown) or "All is flat.")
    return bool(grown)


if __name__ == "__main__":
    sys.exit(main())
