"""What a service's owner wants and has been told. It polls, so each knows that the other is up."""

import threading
import time

from msgspec.structs import replace

from tdml.chain.watch import Watch
from tdml.protocol.state import JobState, PipelineState, Seat
from tdml.services.serving import Conviction, OwnerNews, OwnerPoll
from tdml.serving.answers import Replica

LEAST_ABSENCE_SECONDS = 20.0
"""An owner is gone once it has not polled for a window, but never sooner than this."""
DRAIN_SECONDS = 35.0
"""For the batches in flight to be answered or given up, and their samples to arrive."""
_MAX_VERSION = 2**52
"""Of those that an owner can make this node go on from. It leaves room to count."""


class OwnerLink:
    def __init__(self, watch: Watch, replicas: int, window_seconds: int) -> None:
        self._watch = watch
        self.replicas = replicas
        """How many the owner wants. Once it is 0 it stays so."""
        self._absence_seconds = max(window_seconds, LEAST_ABSENCE_SECONDS)
        self._heard = time.monotonic()  # after a restart the owner needs a moment to call again
        self._drained = 0
        self._complaints: dict[tuple[Seat, ...], float] = {}
        self._news = OwnerNews(time.time_ns() // 10**6)
        """Its version starts from the clock, so that it is above any from before a restart."""
        self._lock = threading.Lock()

    @property
    def is_gone(self) -> bool:
        return self._steady_seconds_since(self._heard) > self._absence_seconds

    def hear(self, job: JobState, poll: OwnerPoll) -> None:
        with self._lock:
            self._heard, before = time.monotonic(), self._wishes()
            if self.replicas:
                self.replicas = min(poll.replicas, job.terms.pipelines)
            if poll.seen > self._news.version:  # this machine's clock was set back
                self._news = replace(self._news, version=min(poll.seen, _MAX_VERSION) + 1)
            if poll.drained <= self._news.version:
                self._drained = max(self._drained, poll.drained)
            failing = {(each.pipeline, each.server, each.trainers) for each in poll.failing}
            for pipeline in job.pipelines:
                if (pipeline.index, pipeline.server, pipeline.trainers) in failing:
                    self._complaints.setdefault(pipeline.seats, self._heard)
            changed = self._wishes() != before
        if changed:
            self._watch.notify()

    def complained_at(self, pipeline: PipelineState) -> float | None:
        """When the owner first asked to have this line-up replaced, by the monotonic clock."""
        return self._complaints.get(pipeline.seats)

    def publish(
        self,
        replicas: tuple[Replica, ...],
        convictions: tuple[Conviction, ...],
        waiting: str,
        dropped: int,
    ) -> OwnerNews:
        with self._lock:
            news = OwnerNews(self._news.version, replicas, convictions, waiting, dropped)
            if news == self._news:
                return news
            news = self._news = replace(news, version=news.version + 1)
        self._watch.notify()
        return news

    def has_drained(self, version: int, since: float) -> bool:
        """Whether it is done with the replicas that this news lacks, or has had its time."""
        overdue = self._steady_seconds_since(since) > DRAIN_SECONDS
        return self._drained >= version or overdue or self.is_gone

    def _wishes(self) -> object:
        return self.replicas, self._drained, len(self._complaints)

    def _steady_seconds_since(self, moment: float) -> float:
        return min(time.monotonic() - moment, self._watch.steady_seconds)
