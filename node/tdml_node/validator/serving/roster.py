"""Which pipelines serve now, which leave the open window, and which the next one takes."""

import time
from collections.abc import Set
from dataclasses import dataclass
from typing import cast

from tdml.core.records import digest_record
from tdml.protocol.metadata import cuts_of
from tdml.protocol.state import JobState, PipelineState, Stamp
from tdml.services.serving import OwnerNews
from tdml.serving.answers import Replica
from tdml_node.runtime.node import Node
from tdml_node.validator.job_store import StoredJob
from tdml_node.validator.seat_reports import SeatReports
from tdml_node.validator.serving.audits import ServiceAudits
from tdml_node.validator.serving.owner_link import OwnerLink
from tdml_node.validator.serving.seat_polls import SeatPolls


@dataclass(frozen=True)
class Review:
    """Pipelines are given by index."""

    job: JobState
    news: OwnerNews
    wanted: frozenset[int]
    """To be kept staffed."""
    ready: frozenset[int]
    """Those of them that are fit, and have committed to the next window."""
    bonded: frozenset[int]
    """In the open window."""
    withdrawn: frozenset[int]
    """Bonded, and no longer in the news."""
    awaited: frozenset[int]
    """Bonded, and not ready: they are about to commit, or have batches in flight or samples that
    await their replay."""


class Roster:
    """It reads no store, so it can be asked under the ledger's lock."""

    def __init__(
        self,
        node: Node,
        job: int,
        held: StoredJob,
        reports: SeatReports,
        audits: ServiceAudits,
        owner: OwnerLink,
        seats: SeatPolls,
    ) -> None:
        self._node, self._id, self._held, self._reports = node, job, held, reports
        self.audits, self.owner, self.seats = audits, owner, seats
        self.waiting = ""
        """Why a pipeline that is wanted is not ready."""
        self._window: Stamp | None = None
        self._closes_alone: Stamp | None = None
        self._withdrawn: dict[int, tuple[int, float]] = {}
        """By pipeline, the first news that lacked it, and when that was. It stays out until the
        window closes, since a close that leaves it behind may be on its way."""
        self._named: dict[int, Replica] = {}
        """By pipeline, the replica as the news first gave it in this window."""

    def review(self) -> Review:
        """Under the ledger's lock, or it could see a turn half done, and withdraw every replica."""
        return cast(Review, self._node.watch.wait(self._review))

    def withdraw_all(self) -> None:
        """For a close with which no window opens."""
        self._closes_alone = self._window
        self._node.watch.notify()

    def _review(self) -> Review:
        window = (job := self._node.job(self._id)).current
        if (opened := window.opened if window else None) != self._window:
            self._window, self._withdrawn, self._named = opened, {}, {}
        bonded = frozenset(each.index for each in (window.pipelines if window else ()))
        fit = [each for each in job.pipelines if self._is_fit(job, each)]
        signed = {each.index for each in fit if self.seats.commitments_of(job, each)}
        alive = {each.index for each in fit if not self._has_silent_seat(each)}
        able = {n for n in bonded & alive if n not in self._withdrawn and self._is_as_named(job, n)}
        wanted = _nearest_to_serving(job, able, signed, self.owner.replicas)
        ending = job.stopping or (window and opened == self._closes_alone)
        going_on = frozenset[int]() if ending else wanted

        replicas = tuple(self._named[n] for n in sorted(going_on & able))
        waiting = self.waiting if len(replicas) < len(going_on) else ""
        news = self.owner.publish(replicas, self.audits.convictions, waiting, self.audits.dropped)
        for index in bonded - (going_on & able):
            self._withdrawn.setdefault(index, (news.version, time.monotonic()))
        ready = going_on & signed
        awaited = frozenset(n for n in bonded - ready if not self._may_leave(job.pipelines[n]))
        return Review(job, news, wanted, ready, bonded, frozenset(self._withdrawn), awaited)

    def _is_fit(self, job: JobState, pipeline: PipelineState) -> bool:
        if not pipeline.staffed or self.owner.complained_at(pipeline) is not None:
            return False
        convicts = [each.seat for each in self.audits.convictions]
        going = (convicts, job.convicted, job.resigned, self._reports.now.refusals)
        if any(seat.address in each for seat in pipeline.seats for each in going):
            return False
        return all(self._held.is_enrolled(job, seat) for seat in pipeline.seats[1:])

    def _is_as_named(self, job: JobState, index: int) -> bool:
        """The owner samples each new replica afresh. So one that could change its numerics within
        a window could use its quota of audits up on right answers, and then lie.
        """
        replica = self._replica(job.pipelines[index])
        return self._named.setdefault(index, replica) == replica

    def _has_silent_seat(self, pipeline: PipelineState) -> bool:
        return any(self.seats.is_silent(seat.address) for seat in pipeline.seats)

    def _may_leave(self, pipeline: PipelineState) -> bool:
        """Outside a window it can no longer be convicted."""
        withdrawn = self._withdrawn.get(pipeline.index)
        if withdrawn is None or not self.owner.has_drained(*withdrawn):
            return False
        return not self.audits.pending([seat.address for seat in pipeline.seats])

    def _replica(self, pipeline: PipelineState) -> Replica:
        server, *trainers = (seat.address for seat in pipeline.seats)
        numerics = (self._held.enrolled[each].enrolment.numerics for each in trainers)
        digests = tuple(map(digest_record, numerics))
        return Replica(pipeline.index, server, tuple(trainers), cuts_of(pipeline), digests)


def _nearest_to_serving(
    job: JobState, serving: Set[int], signed: Set[int], count: int
) -> frozenset[int]:
    """So a replica is replaced in its own pipeline, and keeps those of its seats that are sound."""

    def rank(pipeline: PipelineState) -> tuple[bool, bool, int]:
        index = pipeline.index
        return index not in serving, index not in serving | signed, -len(pipeline.seats)

    return frozenset(pipeline.index for pipeline in sorted(job.pipelines, key=rank)[:count])
