"""Reading the logs of chosen jobs, by topic, from where each was posted to its last event."""

import contextlib
import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

from tdml.chain.connection import BlockHeader, Connection, Log
from tdml.chain.contracts import Contracts
from tdml.chain.errors import MissingLogsError, RpcRefusedError, WrongUrlError
from tdml.chain.follower import Follower
from tdml.chain.ledger import Ledger
from tdml.chain.reading.block_search import blocks_recorded, first_block_where, header_of
from tdml.chain.reading.holes import missing_logs, read_patiently
from tdml.chain.v1.tally import difference_from_state
from tdml.chain.v2.baseline import apply_job_logs
from tdml.chain.v2.series import Outline, read_counters
from tdml.chain.v2.tally import job_of, number_of
from tdml.core import FormatError
from tdml.protocol.state import JobState

_FIRST_SPAN_BLOCKS, _SPAN_GROWTH = 64, 16
_JOBS_PER_FILTER = 128
_CONFIRMING_PAUSE_SECONDS = 1.0
_POSTED = -1
"""The count of a job's events before even its `JobPosted` has come."""


def read_job(contracts: Contracts, number: int, confirmations: int | None = 0) -> JobState | None:
    """As of the last confirmed block. None if it had no such job."""
    block = confirmed_block(contracts.connection, confirmations)
    return fold_job(contracts, read_logs_of_job(contracts, number), block)


def confirmed_block(connection: Connection, confirmations: int | None, least: int = 0) -> int:
    """The last one, once that is `least` or later."""
    follower = Follower(connection, (), confirmations=confirmations)
    try:
        while (block := follower.confirmed_head().number) < least:
            time.sleep(_CONFIRMING_PAUSE_SECONDS)
    finally:
        follower.schedule.close()
    return block


def read_logs_of_job(contracts: Contracts, number: int) -> list[Log]:
    """All of them, up to the chain's head. Empty if there is no such job."""
    read = _read_unnumbered if contracts.version == 1 else _read_numbered

    def attempt() -> list[Log]:
        connection = contracts.connection
        head = connection.head()
        logs = read(contracts, number, head) if 0 < number < 2**32 else []
        if header_of(connection, head.number).hash != head.hash:
            raise missing_logs(connection, f"the chain reorganised while job {number} was read")
        return logs

    return read_patiently(contracts.connection, attempt)


def fold_job(
    contracts: Contracts, logs: Iterable[Log], block: int | None = None
) -> JobState | None:
    ledger = Ledger(contracts.deployment, contracts.currency)
    apply_job_logs(ledger, (log for log in logs if block is None or log.block <= block))
    return next(iter(ledger.jobs.values()), None)


def read_whole_jobs(
    contracts: Contracts,
    outlines: Iterable[Outline],
    last_block: int,
    known: Mapping[int, int] | None = None,
    known_block: int = 0,
    *,
    most_calls: float = math.inf,
) -> dict[int, list[Log]]:
    """On version 2. A job of which the node does not give every log is left out.

    `outlines` are as of `last_block`. `known` counts the events of jobs that have been read as far
    as `known_block`, and of those only the later logs are given. After `most_calls` for logs, it
    reads only the jobs that as many more are enough for.
    """
    jobs, known = sorted(outlines, key=lambda job: job.id), known or {}
    found: dict[int, list[Log]] = {}
    for first in range(0, len(jobs), _JOBS_PER_FILTER):
        some = jobs[first : first + _JOBS_PER_FILTER]
        found |= _Scan(contracts, some, last_block, known, known_block).run(most_calls)
    return found


class _Scan:
    def __init__(
        self,
        contracts: Contracts,
        jobs: Sequence[Outline],
        last_block: int,
        known: Mapping[int, int],
        known_block: int,
    ) -> None:
        self._contracts, self._last_block, self._known_block = contracts, last_block, known_block
        self._posting_blocks = cache(self._find_posting_blocks)
        new = self._unpruned([job for job in jobs if job.id not in known])
        self._jobs = [*(job for job in jobs if job.id in known), *new]
        self._counts = {job.id: known.get(job.id, _POSTED) for job in self._jobs}
        self._logs: dict[int, list[Log]] = {job.id: [] for job in self._jobs}

    def run(self, most_calls: float) -> dict[int, list[Log]]:
        block, spans, calls = 0, _spans(self._contracts), 0
        while pending := [job for job in self._jobs if self._awaits_more(job)]:
            if (start := self._start(pending[0])) > block:
                block, spans = start, _spans(self._contracts)
            if block > self._last_block:
                break
            if calls >= most_calls and self._calls_from(block) > most_calls:
                del self._logs[pending[0].id]
                continue
            end, calls = min(self._last_block, block + next(spans) - 1), calls + 1
            logs = _logs_of(self._contracts, [job.id for job in pending], block, end)
            if logs is None:  # The next job may begin where the node's logs do.
                del self._logs[pending[0].id]
                continue
            for log in logs:
                self._take(log)
            block = end + 1
        return {job.id: self._logs[job.id] for job in self._jobs if self._is_whole(job)}

    def _calls_from(self, block: int) -> float:
        return (self._last_block - block) / self._contracts.connection.endpoint.log_range.blocks

    def _take(self, log: Log) -> None:
        if (job := job_of(log)) in self._logs:
            posted = self._contracts.deployment.event_name(log) == "JobPosted"
            self._counts[job] += 1
            if self._counts[job] == (0 if posted else number_of(log)):
                self._logs[job].append(log)
            else:
                del self._logs[job]

    def _awaits_more(self, job: Outline) -> bool:
        return job.id in self._logs and self._counts[job.id] < job.event_count

    def _is_whole(self, job: Outline) -> bool:
        return job.id in self._logs and self._counts[job.id] == job.event_count

    def _start(self, job: Outline) -> int:
        if self._counts[job.id] == _POSTED:
            return self._posting_blocks(job).start
        return 0 if self._logs[job.id] else self._known_block + 1

    def _find_posting_blocks(self, job: Outline) -> range:
        connection = self._contracts.connection
        return blocks_recorded(connection, job.posted_block, job.posted_at, self._last_block)

    def _unpruned(self, jobs: Sequence[Outline]) -> Sequence[Outline]:
        """A node prunes the oldest blocks, so a few calls spare a scan of all that it lacks."""

        def is_served(job: Outline) -> bool:
            blocks = self._posting_blocks(job)
            return bool(_logs_of(self._contracts, [job.id], blocks[0], blocks[-1]))

        if not jobs or is_served(jobs[0]):
            return jobs
        return jobs[bisect_left(jobs, True, 1, key=is_served) :]


def _read_numbered(contracts: Contracts, number: int, head: BlockHeader) -> list[Log]:
    outlines = read_counters(contracts, [number], head.number).outlines
    found = read_whole_jobs(contracts, outlines.values(), head.number)
    if outlines and not found:
        raise lacking_job(contracts, outlines[number])
    return found.get(number, [])


def lacking_job(contracts: Contracts, job: Outline) -> MissingLogsError:
    evidence = f"job {job.id} has {job.event_count + 1} events, and not all of them came"
    return missing_logs(contracts.connection, evidence)


def _read_unnumbered(contracts: Contracts, number: int, head: BlockHeader) -> list[Log]:
    if number > contracts.read("jobCount", block=head.number):
        return []
    missing, logs = partial(missing_logs, contracts.connection), list[Log]()
    block, spans = _posting_block(contracts, number, head.number), _spans(contracts)
    names: set[str | None] = set()
    while block <= head.number and "JobSettled" not in names:
        end = min(head.number, block + next(spans) - 1)
        if (more := _logs_of(contracts, [number], block, end)) is None:
            raise missing(f"it refuses those of job {number} from block {block} on")
        names.update(map(contracts.deployment.event_name, more))
        if "JobPosted" not in names:
            break
        logs, block = logs + more, end + 1
    try:
        job = fold_job(contracts, logs)
    except (FormatError, LookupError):
        raise missing(f"the events of job {number} do not follow from each other") from None
    if job is None:
        raise missing(f"job {number} exists, and its posting did not come")
    if difference := difference_from_state(contracts, job, head.number):
        raise missing(difference)
    return logs


def _posting_block(contracts: Contracts, number: int, last: int) -> int:
    """Version 1 does not record it. It is sought in the old state, or else back from the head."""
    first = contracts.first_block

    def is_posted(block: int) -> bool:
        return bool(contracts.read("jobCount", block=block) >= number)

    with contextlib.suppress(RpcRefusedError):
        return first_block_where(is_posted, first, last)
    for span in _spans(contracts):
        start = max(first, last - span + 1)
        logs = _logs_of(contracts, [number], start, last)
        if logs and contracts.deployment.event_name(logs[0]) == "JobPosted":
            return logs[0].block
        if logs is None or start == first:
            break
        last = start - 1
    return first


def _spans(contracts: Contracts) -> Iterator[int]:
    """Short at first, as a job may be, and then as long as the provider allows."""
    span = _FIRST_SPAN_BLOCKS
    while True:
        yield (span := min(span, contracts.connection.endpoint.log_range.blocks))
        span *= _SPAN_GROWTH


def _logs_of(contracts: Contracts, jobs: Iterable[int], first: int, last: int) -> list[Log] | None:
    """None if the node refuses, as some do for blocks that they have pruned."""
    topics = [None, [job.to_bytes(32) for job in jobs]]
    try:
        return contracts.connection.logs([contracts.address], first, last, topics=topics)
    except WrongUrlError:
        raise
    except RpcRefusedError:
        return None
