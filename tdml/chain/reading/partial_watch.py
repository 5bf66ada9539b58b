"""A watch whose ledger can begin from the state of version 2, and so lack the older jobs."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain

from tdml.chain.connection import BlockHeader, Log
from tdml.chain.errors import MissingLogsError, RpcRefusedError
from tdml.chain.follower import Batch
from tdml.chain.reading.block_search import header_of
from tdml.chain.reading.holes import missing_logs, read_patiently
from tdml.chain.reading.job_logs import lacking_job, read_whole_jobs
from tdml.chain.reading.trail import Cursor
from tdml.chain.v2 import series, state
from tdml.chain.v2.baseline import Baseline, as_log
from tdml.chain.v2.series import Outline, read_counters
from tdml.chain.watch import Watch
from tdml.protocol.state import JobStatus
from tdml.scheduling.timing import RECALLED_JOBS, RECALLED_SECONDS

Choice = Callable[[Outline, BlockHeader], bool]
"""Whether to read a job, by its outline as of a block."""

OPTIONAL_TRIES = 3
"""For logs that can be done without."""


class PartialWatch(Watch):
    _NEEDS_ALL_LOGS = False

    def _start_from_state(self, wanted: Choice, also: Collection[int] = ()) -> None:
        """Go to the last confirmed block, with the jobs that are `wanted` and can be read.

        They are chosen from the unsettled, the latest, and `also`.
        """
        contracts, ledger, at = self._contracts, self._history.fold, self._block_with_state()
        after = self._history.cursor.block
        if at.number <= after:
            raise missing_logs(
                self._connection, f"it is at block {at.number}, and {after} was read"
            )
        standings = state.read_standings(contracts, at.number)
        numbers = {*list(standings)[-RECALLED_JOBS:], *ledger.unsettled, *also} & standings.keys()
        numbers.update(number for number, settled in standings.items() if not settled)
        counters = read_counters(contracts, numbers, at.number)
        jobs = [job for n, job in counters.outlines.items() if n in ledger.jobs or wanted(job, at)]
        known = {n: ledger.event_counts.get(series.of_job(n), 0) for n in numbers & {*ledger.jobs}}
        found = self._read_jobs(jobs, at, known, after)
        unread = {number: standings[number] for number in sorted(numbers - found.keys())}
        registry = state.read_registry(contracts, at.number)
        posted = frozenset(n for n in unread if counters.outlines[n].status is JobStatus.POSTED)
        events, job_logs = dict(counters.events), in_order(found.values())
        baseline = Baseline(registry, events, unread, posted, job_logs)
        self._check_unread([job for job in jobs if job.id in unread], at)
        self._check_canonical(at)
        with self._changed:
            self._raise_if_stopped()
            logs = (as_log(baseline, contracts.address, at),)
            self._history.extend(logs, Cursor(at.number, at.hash))
            self._note_baseline(at)

    def _needs(self, job: Outline) -> bool:
        """Whether to try for longer to read it."""
        return False

    def _check_unread(self, jobs: list[Outline], at: BlockHeader) -> None:
        """Before the baseline is taken in, with the jobs that were wanted and are not in it."""

    def _note_baseline(self, at: BlockHeader) -> None:
        """With `_changed` held."""

    def _read_jobs(
        self,
        jobs: Collection[Outline],
        at: BlockHeader,
        known: Mapping[int, int] | None = None,
        known_block: int = 0,
    ) -> dict[int, list[Log]]:
        found: dict[int, list[Log]] = {}

        def read(some: Collection[Outline]) -> None:
            lacking = [job for job in some if job.id not in found]
            found.update(read_whole_jobs(self._contracts, lacking, at.number, known, known_block))
            if left := [job for job in lacking if job.id not in found]:
                raise lacking_job(self._contracts, left[0])

        with contextlib.suppress(MissingLogsError):
            read_patiently(self._connection, lambda: read(jobs), OPTIONAL_TRIES)
        with contextlib.suppress(MissingLogsError):
            read_patiently(self._connection, lambda: read(list(filter(self._needs, jobs))))
        return found

    def _block_with_state(self) -> BlockHeader:
        """The last confirmed one, unless the contracts are younger, or the node lacks its state."""
        head = self._connection.head()
        if self.confirmations and (confirmed := head.number - self.confirmations) >= 0:
            with contextlib.suppress(RpcRefusedError):
                self._contracts.read("jobCount", block=confirmed)
                return header_of(self._connection, confirmed)
        return head

    def _check_canonical(self, at: BlockHeader) -> None:
        if header_of(self._connection, at.number).hash != at.hash:
            raise missing_logs(self._connection, "the chain reorganised while they were read")

    def _take(self, batch: Batch) -> None:
        super()._take(batch)
        if batch.rewound and self._history.cursor.hash is None:
            self._drop_follower()  # The next begins with a new baseline, if one is due.


def is_recalled(job: Outline, at: BlockHeader) -> bool:
    """Whether it may have closed an attempt lately. A settled job's deadline is after its last."""
    lately = job.status is not JobStatus.SETTLED or job.deadline >= at.timestamp - RECALLED_SECONDS
    return job.attempts > 0 and lately


def in_order(jobs: Iterable[list[Log]]) -> tuple[Log, ...]:
    return tuple(sorted(chain(*jobs), key=lambda log: (log.block, log.index)))
