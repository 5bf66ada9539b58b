"""Watches whose ledger can begin from the state of version 2, and so lack the older jobs."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import chain, count
from pathlib import Path

from tdml.chain.block_search import blocks_recorded, header_of
from tdml.chain.connection import BlockHeader, Connection, Log
from tdml.chain.contracts import Contracts
from tdml.chain.errors import MissingLogsError, RpcRefusedError
from tdml.chain.follower import Batch, Follower
from tdml.chain.holes import missing_logs, read_patiently
from tdml.chain.job_logs import lacking_job, read_whole_jobs
from tdml.chain.trail import Cursor
from tdml.chain.v2 import series, state
from tdml.chain.v2.baseline import Baseline, EarlierJobs, as_log
from tdml.chain.v2.series import Outline, read_counters
from tdml.chain.watch import Watch
from tdml.protocol.state import JobStatus
from tdml.scheduling.timing import RECALLED_JOBS, RECALLED_SECONDS
from tdml.wallet import Address

Choice = Callable[[Outline, BlockHeader], bool]
"""Whether to read a job, by its outline as of a block."""
Reader = Callable[[Collection[Outline], BlockHeader], dict[int, list[Log]]]
"""The logs up to a block, of those jobs that it reads whole."""

_OPTIONAL_TRIES = 3
"""For logs that can be done without."""
_RECALLING_CALLS = 100
"""A provider that gives ten blocks a call would take thousands for a week's jobs."""
_APPLIED = 1
"""A party's `standing`."""

_log = logging.getLogger(__name__)


class _PartialWatch(Watch):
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
        events, job_logs = dict(counters.events), _in_order(found.values())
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
            read_patiently(self._connection, lambda: read(jobs), _OPTIONAL_TRIES)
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


class ClientWatch(_PartialWatch):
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
            recalled = (job for job in jobs if _is_recalled(job, at))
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
            if earlier := tuple(log for log in _in_order(absent) if log.block <= base.number):
                address, was_current = self._contracts.address, self.ledger is history.fold
                history.insert([as_log(EarlierJobs(earlier), address, base, next(self._places))])
                self.ledger = history.fold if was_current else self.ledger
                self.notify()
            self._included = self._included.union(found)
        lacking = [job for job in jobs if job.id not in found]
        self._unreadable.update(job.id for job in lacking if _is_recalled(job, head))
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


class DaemonWatch(_PartialWatch):
    """It reads all logs. Behind a node that has pruned some, it starts from the state instead."""

    def __init__(
        self,
        connection: Connection,
        contracts: Contracts,
        confirmations: int | None,
        folder: Path | None,
        account: Address,
    ) -> None:
        super().__init__(connection, contracts, confirmations, folder)
        self._account = account
        self._has_new_baseline = False

    def _follow(self) -> Follower:
        is_new = self._contracts.version > 1 and self._history.cursor.hash is None
        if is_new and self._is_pruned():
            self._start_from_state(_concerns_daemons)
        return super()._follow()

    def _advance(self) -> None:
        try:
            super()._advance()
        except MissingLogsError:
            if self._contracts.version == 1 or self._follower is None or not self._may_skip_logs():
                raise
            self._start_from_state(_concerns_daemons)
            self._drop_follower()

    def _may_skip_logs(self) -> bool:
        """Jobs can be lost by it for good, so it is not for a node that only lags."""
        fold = self._history.fold
        starting = self._thread.ident is None and not self._has_new_baseline
        undone = (fold.baseline_block or 0) < (self.ledger.baseline_block or 0)
        return (starting or undone) and (not fold.nodes or self._is_pruned())

    def _is_pruned(self) -> bool:
        """Whether the first registration is gone. That spares a scan of all that is."""
        connection, contracts = self._connection, self._contracts
        head = connection.head().number
        found = state.members(contracts, head)
        if not (first := next((e["entry"] for e in found if e["account"]["registered"]), None)):
            return False
        blocks = blocks_recorded(
            connection, first["registered_block"], first["registered_at"], head
        )

        def read() -> None:
            with contextlib.suppress(RpcRefusedError):
                if connection.logs([contracts.registry], blocks[0], blocks[-1]):
                    return
            raise missing_logs(connection, "the first registration did not come")

        try:
            read_patiently(connection, read, _OPTIONAL_TRIES)
        except MissingLogsError:
            return True
        return False

    def _check_unread(self, jobs: list[Outline], at: BlockHeader) -> None:
        unsettled = [job for job in jobs if job.status is not JobStatus.SETTLED]
        for job in (each for each in unsettled if each.event_count):
            party = self._contracts.read("party", job.id, self._account, block=at.number)
            if party["bond"] or party["standing"] == _APPLIED:
                evidence = f"this node has a part in job {job.id}, and not all its events came"
                raise missing_logs(self._connection, evidence)
        _log.warning(
            "%s has pruned old logs, so this node starts from the contracts' state at block %d. "
            "What it reports as earned or slashed leaves out the jobs that it could not read.",
            *(self._connection.origin, at.number),
        )
        if unsettled:
            _log.warning(
                "It cannot read the unsettled jobs %s, and takes no part in them. A validator sits "
                "on no panels while one is under way. To read them, delete the folder `chain` in "
                "the node's home, and start once with an RPC node that has all logs.",
                ", ".join(str(job.id) for job in unsettled),
            )

    def _note_baseline(self, at: BlockHeader) -> None:
        self._has_new_baseline = True


def _is_recalled(job: Outline, at: BlockHeader) -> bool:
    """Whether it may have closed an attempt lately. A settled job's deadline is after its last."""
    lately = job.status is not JobStatus.SETTLED or job.deadline >= at.timestamp - RECALLED_SECONDS
    return job.attempts > 0 and lately


def _concerns_daemons(job: Outline, at: BlockHeader) -> bool:
    return job.status is not JobStatus.SETTLED or _is_recalled(job, at)


def _in_order(jobs: Iterable[list[Log]]) -> tuple[Log, ...]:
    return tuple(sorted(chain(*jobs), key=lambda log: (log.block, log.index)))
