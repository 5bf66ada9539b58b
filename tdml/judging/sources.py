"""Where an auditor gets what the seats did not hand in with their updates."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from tdml.core import Digest
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Report
from tdml.protocol.accounts import author_of
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.wallet import Address


@dataclass(frozen=True)
class ClosedRound:
    context: RoundContext
    deliveries: Deliveries
    report: Report

    def worker(self, address: Address) -> Seat | None:
        """The seat that it had, if it computed and delivered."""
        return self.context.attempt.seat(address) if address in self.deliveries else None


OpenRound = Callable[[int], ClosedRound | None]
"""Gives an earlier round of the job by its number, as it stood when it advanced."""


@dataclass(frozen=True)
class History:
    """What the judge needs to know of a job's earlier attempts. The default is a job with none."""

    standing: tuple[AttemptState, ...] = ()
    """The attempts that made the present model, oldest first."""
    last_report: Report | None = None
    """That of the latest closed attempt, whether or not it advanced, if this judge made it."""
    convicted: frozenset[Address] = frozenset()
    can_roll_back: bool = False
    """Whether the job's contracts can."""
    median_norm: float | None = None
    """From the report of the last round that stands, which is where a panel reads it."""

    @staticmethod
    def of(
        job: JobState, read_report: Callable[[Digest], Report], *, can_roll_back: bool
    ) -> "History":
        closed = [each for each in job.history if each.outcome]
        advanced = {each.round: each for each in closed if each.outcome and each.outcome.advanced}
        standing = tuple(advanced[number] for number in range(1, job.rounds_done + 1))
        # A standby would answer for whatever it copied from the other validator's report.
        own = closed and author_of(job, closed[-1]) == job.validator
        last, before = closed[-1].outcome if own else None, standing and standing[-1].outcome
        report = read_report(last.report) if last else None
        median = read_report(before.report).median_norm if before else None
        return History(standing, report, job.convicted, can_roll_back, median)

    @staticmethod
    def of_late(
        job: JobState, work: AttemptState, read_report: Callable[[Digest], Report]
    ) -> "History":
        """Late work undoes nothing, and follows on its pipeline's last late work alone."""
        index, validator = work.pipelines[0].index, job.validator
        own = (e for e in reversed(job.late_history) if author_of(job, e) == validator)
        last = next((each.outcome for each in own if each.outcome and each.pipeline(index)), None)
        return History(last_report=read_report(last.report) if last else None)


class EvidenceSource(Protocol):
    """The auditor's way to the trainers, and to the job's past.

    Each call blocks, and calls come from many threads at once, also for one seat.
    """

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        """Ask for blobs, and say whether they are now among the artifacts, from anyone."""

    def refused(self, seat: Seat) -> bool:
        """After a request has failed: whether the seat heard it, and is still online."""

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        """Ask again on the chain, and say whether the seat answered there in time."""

    def retain(self, digests: Collection[Digest]) -> None:
        """Delete none of these before the attempt closes, whether they are here or yet to come."""

    def earlier_round(self, number: int) -> ClosedRound | None: ...

    def history(self) -> History: ...

    def has_time(self) -> bool:
        """Whether one more earlier round can be replayed before the attempt must close."""


@dataclass(frozen=True)
class StoredEvidence:
    """For an audit after the fact, which has only what was stored."""

    open_round: OpenRound | None = None

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        return not digests

    def refused(self, seat: Seat) -> bool:
        return False

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        return True

    def retain(self, digests: Collection[Digest]) -> None:
        pass

    def earlier_round(self, number: int) -> ClosedRound | None:
        return self.open_round(number) if self.open_round else None

    def history(self) -> History:
        return History()

    def has_time(self) -> bool:
        return True
