"""Version 2 numbers its events, so a gap shows at once, and a missing end in its counters."""

from collections import ChainMap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tdml.chain.connection import Log
from tdml.chain.reading.tally import Tally
from tdml.chain.v2 import series

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts
    from tdml.chain.ledger import Ledger


class NumberTally(Tally):
    """It reads an event's number, which is its first word, and decodes nothing."""

    exact = True

    def __init__(self, contracts: "Contracts", ledger: "Ledger", after: int) -> None:
        super().__init__(contracts, ledger, after)
        self._ledger = ledger
        self._counts = ChainMap[str, int]({}, ledger.event_counts)
        self._posted: set[int] = set()
        self._settled: set[int] = set()
        self._read: tuple[int, set[int], series.Counters] | None = None

    def add(self, logs: Sequence[Log]) -> None:
        contracts = self._contracts
        for log in logs:
            if not (event := contracts.deployment.event_name(log)):
                continue
            job = None if log.address == contracts.registry else job_of(log)
            name = series.of_event(event, job)
            number, due = number_of(log), self._counts.get(name, 0) + 1
            if number != due:
                raise self._missing(
                    f"block {log.block} has event {number} of {name}, where {due} was due"
                )
            self._counts[name] = number
            if event == "JobPosted":
                self._posted.add(job_of(log))
            elif event == "JobSettled":
                self._settled.add(job_of(log))
            elif name not in (series.REGISTRY, series.JOBS_CONTRACT) and not self._knows(log):
                raise self._missing(f"block {log.block} has an event of {name}, never posted")

    def compare(self, block: int) -> None:
        jobs = (self._ledger.unsettled | self._posted) - self._settled
        if self._read is None or self._read[0] != block or not jobs <= self._read[1]:
            self._read = block, jobs, series.read_counters(self._contracts, jobs, block)
        for name, count in self._read[2].events.items():
            if count != (given := self._counts.get(name, 0)):
                raise self._missing(f"by block {block} {name} had {count} events, and {given} came")

    def _knows(self, log: Log) -> bool:
        job, ledger = job_of(log), self._ledger
        return job in self._posted or job in ledger.jobs or job in ledger.unread


def job_of(log: Log) -> int:
    return int.from_bytes(log.topics[1])


def number_of(log: Log) -> int:
    return int.from_bytes(log.data[:32])
