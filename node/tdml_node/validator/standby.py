"""One job, as its standby holds it: mirror each attempt, watch the validator, and take over."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from tdml.chain.watch import StoppedError
from tdml.core import Digest, FormatError, MissingBlobError, StorageError, TdmlError
from tdml.protocol.state import AttemptState, JobState, JobStatus
from tdml.rpc.errors import PASSING_ERRORS, RefusedError
from tdml.services import messages
from tdml_node.runtime.node import Duty
from tdml_node.validator.acceptance import consider
from tdml_node.validator.job_store import JobNotHeldError
from tdml_node.validator.local_faults import LostBlobError
from tdml_node.validator.mirror import Mirror
from tdml_node.validator.repair import JobRepair
from tdml_node.validator.service import ValidatorService

_POLL_TIMEOUT_SECONDS = 5 * messages.POLL_SECONDS
_MAX_SILENCE_SECONDS = 60.0
_RETRY_SECONDS, _SLOW_RETRY_SECONDS = 1.0, 30.0
_GRACES = 1.5
"""After an outage of the chain: more than the validator takes, less than those who wind up."""

_log = logging.getLogger(__name__)


class Standby:
    def __init__(self, service: ValidatorService, job: int) -> None:
        self._service, self._node, self._id = service, service.node, job
        self._watch = service.node.watch
        self._news = messages.StandbyNews()
        self._held: messages.Closing | None = None
        """The attempt that was copied last."""
        self._copied: set[tuple[int, int, Digest]] = set()
        self._copied_history: tuple[AttemptState, ...] = ()
        self._copied_late: tuple[AttemptState, ...] = ()
        self._repaired_history: tuple[AttemptState, ...] | None = None
        self._silent_since: float | None = None

    @property
    def job(self) -> JobState:
        return self._node.job(self._id)

    def duties(self, job: JobState) -> Iterator[Duty]:
        node = self._node
        if job.status is JobStatus.POSTED and node.address not in job.bonded:
            yield "consider the job", self.consider
        if job.accepted and node.keeps(job) and self._is_behind(job):
            yield "mirror the job", self.mirror
        if not self._stands_by(job):
            return
        yield "watch the validator", self._watch_validator
        if self._may_take_over(job):
            yield "take over", self.take_over
        elif self._should_query(job):
            yield "query the validator", self._query

    def consider(self) -> None:
        consider(self._service, self._id)

    def mirror(self) -> None:
        """Copy what is lacking, latest first, since the job can go on from the latest alone."""
        failed: dict[tuple[int, int, Digest], TdmlError] = {}
        job = self.job
        try:
            mirror = Mirror(self._node, job, self._service.job_store.job(job))
            while lacking := next((e for e in self._lacking(job) if _key(*e) not in failed), None):
                try:
                    self._copy(mirror, *lacking)
                except (*PASSING_ERRORS, StorageError, StoppedError):
                    raise
                except TdmlError as error:  # the validator may have lost this one alone
                    failed[_key(*lacking)] = error
                job = self.job
            for failure in failed.values():
                raise failure
        except TdmlError as error:
            if not (isinstance(error, PASSING_ERRORS) and self._stands_by(job)):
                seen = self._news, job.history
                self._watch.wait(
                    lambda: (self._news, self.job.history) != seen, _SLOW_RETRY_SECONDS
                )
            raise
        self._copied_history, self._copied_late = job.history, job.late_history

    def take_over(self) -> None:
        """Only with all that the next round needs: whoever runs a job answers for its model."""
        node, job = self._node, self.job
        try:
            self._check_latest(job)
        except (MissingBlobError, FormatError, LostBlobError, JobNotHeldError) as error:
            self._watch.wait(lambda: self.job is not job, _RETRY_SECONDS)
            raise TdmlError(f"This node lacks its latest model or report. {error}") from None
        if self.job.history is job.history and self._may_take_over(self.job):
            _log.warning("Job %d: taking it over from %s.", self._id, job.validator)
            node.send(node.contracts.take_over, self._id)

    def _check_latest(self, job: JobState) -> None:
        """What was copied and has since been damaged is rebuilt. That is tried only once."""
        node, service = self._node, self._service
        check = partial(Mirror(node, job, service.job_store.job(job)).check_latest, job)
        if self._is_behind(job) or self._repaired_history is job.history:
            check()
        else:
            self._repaired_history = job.history
            JobRepair(node, service.job_store, service.executor, job.id).run(check)

    def _copy(self, mirror: Mirror, attempt: AttemptState, report: Digest) -> None:
        if not mirror.holds(attempt, report):
            mirror.copy_attempt(self.job, attempt, report)
        if not attempt.outcome:
            self._service.enroller.adopt(self.job, self._news.enrolments)
        self._copied.add(_key(attempt, report))
        if attempt.late:  # the validator waits for no copy of that
            return
        self._held = messages.Closing(messages.AttemptId.of(self._id, attempt), report)
        if not attempt.outcome:
            with suppress(*PASSING_ERRORS, RefusedError):  # the next poll says it too
                self._poll(waits=False)

    def _lacking(self, job: JobState) -> Iterator[tuple[AttemptState, Digest]]:
        closing, current = self._news.closing, job.current
        is_open = closing and current and closing.attempt == messages.AttemptId.of(job.id, current)
        if is_open and closing and current and _key(current, closing.report) not in self._copied:
            yield current, closing.report
        attempts = reversed(job.history) if job.history is not self._copied_history else ()
        late = reversed(job.late_history) if job.late_history is not self._copied_late else ()
        for attempt in chain(attempts, late):
            outcome = None if attempt.by_standby else attempt.outcome
            if outcome and _key(attempt, outcome.report) not in self._copied:
                yield attempt, outcome.report

    def _is_behind(self, job: JobState) -> bool:
        copied = job.history is self._copied_history and job.late_history is self._copied_late
        return not copied or any(self._lacking(job))

    def _stands_by(self, job: JobState) -> bool:
        return job.running and job.accepted is not None and job.standby is not None

    def _watch_validator(self) -> None:
        while self._stands_by(self.job):
            try:
                self._news = self._poll(waits=True)
                self._silent_since = None
                self._watch.notify()
            except TdmlError as error:
                if self._silent_since is None and self._stands_by(self.job):
                    _log.warning("Job %d: its validator does not answer. %s", self._id, error)
                    self._silent_since = self._watch.now()
                self._watch.wait(lambda: False, _RETRY_SECONDS)

    def _poll(self, *, waits: bool) -> messages.StandbyNews:
        poll = messages.StandbyPoll(self._id, self._news.closing, self._held, waits)
        peer = self._node.directory.peer(self.job.terms.validator)
        news = peer.call(messages.POLL_VALIDATOR, poll, timeout=_POLL_TIMEOUT_SECONDS)
        return self._news if news.closing == poll.seen else news

    def _should_query(self, job: JobState) -> bool:
        """The contracts allow one query an attempt, so a brief silence must not use it up."""
        if self._silent_since is None or job.query_deadline or len(job.attempts) < job.next_query:
            return False
        silence_seconds = min(job.terms.challenge_timeout / 2, _MAX_SILENCE_SECONDS)
        return self._watch.passed(self._silent_since + silence_seconds)

    def _query(self) -> None:
        _log.warning("Job %d: querying its validator on the chain.", self._id)
        self._node.send(self._node.contracts.query_validator, self._id)

    def _may_take_over(self, job: JobState) -> bool:
        """A validator that is back can still answer a query, and is left the time to."""
        if job.audits_pending:  # whoever runs the job pays for them, or vouches for them unseen
            return False
        passed = partial(self._watch.passed, grace_seconds=_GRACES * self._watch.grace_seconds)
        unanswered = job.query_deadline and self._silent_since and passed(job.query_deadline + 1)
        return self._stands_by(job) and bool(unanswered or passed(job.deadline + 1))


def _key(attempt: AttemptState, report: Digest) -> tuple[int, int, Digest]:
    return attempt.round, attempt.attempt, report
