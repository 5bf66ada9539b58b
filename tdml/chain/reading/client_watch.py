"""A client's watch, which starts from the state and reads only the jobs that it asks for."""

import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import count

from tdml.chain.connection import BlockHeader, Connection, Log
from tdml.chain.contracts import Contracts
from tdml.chain.follower import Follower
from tdml.chain.reading.holes import missing_logs, read_patiently
from tdml.chain.reading.job_logs import lacking_job, read_whole_jobs
from tdml.chain.reading.partial_watch import PartialWatch, in_order, is_recalled
from tdml.chain.v2.baseline import EarlierJobs, as_log
from tdml.chain.v2.series import Outline, read_counters
from tdml.scheduling.timing import RECALLED_JOBS

Reader = Callable[[Collection[Outline], BlockHeader], dict[int, list[Log]]]
"""The logs up to a block, of those jobs that it reads whole."""

_RECALLING_CALLS = 100
"""A provider that gives ten blocks a call would take thousands for a week's jobs."""


class ClientWatch(PartialWatch):
    """Its ledger has every node, the jobs that are posted from now on, and those it `include`s."""

    def __init__(
        self, connection: Connection, contracts: Contracts, confirmations: int | None = None
    ) -> None:
        super().__init__(connection, contracts, confirmations)
        self._baseline: BlockHeader
        self._included: frozenset[int] = frozenset()
        self._needed: frozenset[int] = frozenset()
        self._unreadable: set[int] = set()
        self._places = count(1)
        self._including = threading.Lock()

    def include(self, number: int) -> None:
        """Put a job into the ledger, if it exists. Raises `MissingLogsError` if it is pruned."""
        self._needed |= {number}
        self._unreadable.discard(number)
        if lacking := self._include([number], self._read_jobs):
            raise lacking_job(self._contracts, lacking[0])

    def include_recent(self) -> None:
        """Put in the jobs that show how fast trainers are, as far as their logs are easily had."""

        def read(jobs: Collection[Outline], at: BlockHeader) -> dict[int, list[Log]]:
            recalled = (job for job in jobs if is_recalled(job, at))
            return read_whole_jobs(
                self._contracts, recalled, at.number, most_calls=_RECALLING_CALLS
            )

        self._include(self.ledger.latest_numbers(RECALLED_JOBS), read)

    def _include(self, numbers: Iterable[int], read: Reader) -> list[Outline]:
        """Returns those that were not read."""
        with self._including:
            if not (absent := set(numbers) - self.ledger.jobs.keys() - self._unreadable):
                return []
            return read_patiently(self._connection, lambda: self._insert(absent, read))

    def _insert(self, numbers: set[int], read: Reader) -> list[Outline]:
        base, head = self._baseline, self._connection.head()
        jobs = read_counters(self._contracts, numbers, head.number).outlines.values()
        found = read(jobs, head)
        self._check_canonical(head)
        self._check_canonical(base)
        with self._changed:
            self._raise_if_stopped()
            history = self._history
            if self._baseline != base or history.cursor.block < base.number:
                raise missing_logs(self._connection, "the chain reorganised while they were read")
            # What came later has been kept, and is folded again.
            absent = (logs for number, logs in found.items() if number not in history.fold.jobs)
            if earlier := tuple(log for log in in_order(absent) if log.block <= base.number):
                address, was_current = self._contracts.address, self.ledger is history.fold
                history.insert([as_log(EarlierJobs(earlier), address, base, next(self._places))])
                self.ledger = history.fold if was_current else self.ledger
                self.notify()
            self._included = self._included.union(found)
        lacking = [job for job in jobs if job.id not in found]
        self._unreadable.update(job.id for job in lacking if is_recalled(job, head))
        return lacking

    def _follow(self) -> Follower:
        if self._history.cursor.hash is None:
            # After a reorg of the baseline, the new one may lie beyond jobs that were seen posted.
            kept = self._included = self._included.union(self.ledger.jobs)
            begin = partial(self._start_from_state, lambda job, _: job.id in kept, kept)
            read_patiently(self._connection, begin)
        return super()._follow()

    def _needs(self, job: Outline) -> bool:
        return job.id in self._needed

    def _note_baseline(self, at: BlockHeader) -> None:
        self._baseline = at
