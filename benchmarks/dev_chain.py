"""Times what the dev chain costs a round of four pipelines, with the real contracts.

    python -m benchmarks.dev_chain

It plays the rounds' transactions and nothing else, first alone and then with processes watching.
"""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.dev import dev_wallet
from tdml.chain.sender import Sender
from tdml.chain.watch import Watch
from tdml.protocol.commitment import Commitment, hash_secret
from tdml.protocol.terms import Role, Terms, Verdict
from tests.chain.counter import rich_wallet
from tests.chain.devchain import DevChain

ROUNDS, PIPELINES = 30, 4
MODEL, SECRET = "11" * 32, bytes(range(32))
PRICES = ("bond", "validator_bond", "validator_fee", "pipeline_wage", "panel_fee", "appeal_bond")
TIMEOUTS = [f"{name}_timeout" for name in ("hire", "round", "judge", "challenge", "hearing")]


class StaffedJob:
    def __init__(self, connection, folder):
        def join(role, wallet):
            sender = Sender(connection, wallet, folder / wallet.address)
            contracts = Contracts(connection, owner.address, sender)
            contracts.register(role, b"listing", 10**18)
            return contracts

        sender = Sender(connection, dev_wallet(0))
        owner = Contracts(connection, deploy(sender), sender)
        self.validator = join(Role.VALIDATOR, rich_wallet(connection))
        owner.admit(self.validator.sender.address)
        terms = Terms(
            validator=self.validator.sender.address,
            spec=MODEL,
            model=MODEL,
            rounds=ROUNDS,
            pipelines=PIPELINES,
            max_trainers=1,
            server_share_bps=1000,
            max_attempts=3,
            **dict.fromkeys(PRICES, 10**15),
            **dict.fromkeys([*TIMEOUTS, "appeal_window"], 600),
        )
        self.id, _ = owner.post(terms, 10**18)
        self.validator.accept(self.id)
        self.servers = [join(Role.SERVER, rich_wallet(connection)) for _ in range(PIPELINES)]
        self.trainers = [rich_wallet(connection) for _ in range(PIPELINES)]
        for pipeline, (server, trainer) in enumerate(zip(self.servers, self.trainers, strict=True)):
            server.apply(self.id)
            self.validator.hire_servers(self.id, [(pipeline, server.sender.address)])
            server.request_trainers(self.id, pipeline)
            join(Role.TRAINER, trainer).apply(self.id)
            server.staff(self.id, pipeline, [trainer.address], [10_000])

    def play_round(self, number):
        receipts = [self.validator.open_round(self.id, hash_secret(SECRET), range(PIPELINES))]
        for pipeline, (server, trainer) in enumerate(zip(self.servers, self.trainers, strict=True)):
            commitment = Commitment(self.id, number, 1, pipeline, 0, MODEL, MODEL, MODEL)
            receipts.append(server.commit(self.id, [commitment.sign(server.domain, trainer)]))
        seats = [seat.address for seat in self.trainers + [s.sender for s in self.servers]]
        verdicts = dict.fromkeys(seats, Verdict.ACCEPTED)
        closed = self.validator.close_round(self.id, SECRET, MODEL, MODEL, True, 0.5, verdicts)
        return [*receipts, closed]


def keep_watch(contracts, ready):
    with Watch(contracts.connection, contracts) as watch:
        ready.release()
        watch.wait(lambda: False)


def cpu_ms(processes):
    return 1000 * sum(sum(psutil.Process(p.pid).cpu_times()[:2]) for p in processes)


def measure(folder, watchers):
    fork = multiprocessing.get_context("fork")
    with DevChain(folder) as chain:
        job, ready = StaffedJob(Connection(chain.url), folder), fork.Semaphore(0)
        watching = [
            fork.Process(target=keep_watch, args=(job.validator, ready), daemon=True)
            for _ in range(watchers)
        ]
        for process in watching:
            process.start()
            assert ready.acquire(timeout=30)
        groups = {"chain": [chain.process], "senders": [psutil.Process()], "watchers": watching}
        before = {name: cpu_ms(group) for name, group in groups.items()}
        wall_ms = []
        for number in range(1, ROUNDS + 1):
            began = time.perf_counter()
            receipts = job.play_round(number)
            wall_ms.append(1000 * (time.perf_counter() - began))
        cpu = {name: round((cpu_ms(groups[name]) - before[name]) / ROUNDS) for name in groups}
        for process in watching:
            process.kill()
            process.join()
    median_ms, gas = statistics.median(wall_ms), sum(receipt.gas_used for receipt in receipts)
    print(f"{watchers} watchers: {median_ms:.0f} ms a round, {gas} gas; CPU ms a round: {cpu}")


if __name__ == "__main__":
    for watchers in (0, 14):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), watchers)
