"""The jobs that a node must still look at, so that finished ones add nothing to each event."""

import heapq
from collections import deque
from collections.abc import Callable
from itertools import islice

from tdml.chain.ledger import Ledger
from tdml.protocol.state import JobState


class ActiveJobs:
    """A job is live until it is retired, then rests while the node `keeps` it, and is then spent.

    Jobs stop being kept in the order in which they were settled.
    """

    def __init__(self, ledger: Ledger, keeps: Callable[[JobState], bool]) -> None:
        self.ledger, self._keeps = ledger, keeps
        self.spent: deque[int] = deque()
        self._live: list[int] = []
        self._resting: list[tuple[int, int]] = []
        self._seen = 0

    def live(self) -> list[JobState]:
        jobs = self.ledger.jobs
        # The numbers have gaps on a deployment that follows another.
        self._live += sorted(islice(reversed(jobs), len(jobs) - self._seen))
        self._seen = len(jobs)
        while self._resting and not self._keeps(jobs[self._resting[0][1]]):
            self.spent.append(heapq.heappop(self._resting)[1])
        return [jobs[number] for number in self._live]

    def retire(self, job: JobState) -> None:
        """For a settled job that has no duty left."""
        self._live.remove(job.id)
        if job.settled and self._keeps(job):
            heapq.heappush(self._resting, (job.settled.timestamp, job.id))
        else:
            self.spent.append(job.id)
