"""The owner's side of a running service: it keeps a link to each replica that is bonded."""

import itertools
import logging
import math
import threading
import time
from contextlib import suppress
from pathlib import Path

from tdml.chain.watch import StoppedError
from tdml.core import JobError, TdmlError
from tdml.core.text import printable
from tdml.protocol.metadata import notice_of
from tdml.protocol.state import JobState
from tdml.rpc import Peer
from tdml.services.job_vaults import WORK, JobVaults
from tdml.services.messages import CALL_SECONDS, POLL_SECONDS, JobId
from tdml.services.serving import (
    BATCH_STREAM,
    POLL_AS_OWNER,
    SUBMIT_SAMPLE,
    OwnerNews,
    OwnerPoll,
    Sample,
)
from tdml.serving.answers import Replica
from tdml.serving.limits import payload_limit_bytes
from tdml.serving.metering import rows_payable
from tdml.serving.signature import Signature
from tdml.training.spec import JobSpec
from tdml.wallet import Address
from tdml_client.following.waiting import Waiter
from tdml_client.serving.backend import Backends
from tdml_client.serving.convictions import Conviction, Convictions
from tdml_client.serving.oversight import is_bonded, why_cheated
from tdml_client.serving.pipeline_account import PipelineAccount
from tdml_client.serving.replica_link import Owner, ReplicaLink, Stream
from tdml_client.serving.sampling import Sampler, SampleUploads
from tdml_client.session import Session

DRAIN_SECONDS = 20.0
"""For a leaving replica's batches. The validator waits longer, for their samples too."""
_DIAL_SECONDS = 3 * POLL_SECONDS
_TICK_SECONDS, _QUICK_TICK_SECONDS = 0.5, 0.02

_log = logging.getLogger("tdml")


class ReplicaSet:
    """It has three threads: one polls the validator, one sends it samples, and one acts on its
    news and on the chain. Only that one changes the links.
    """

    def __init__(
        self,
        session: Session,
        job_id: int,
        vaults: JobVaults,
        spec: JobSpec,
        backends: Backends,
        *,
        replicas: int,
        folder: Path,
        answer_seconds: float = 60.0,
    ) -> None:
        """`folder` takes the record of which requests each replica answered."""
        self._session, self._watch, self._id, self._spec = session, session.watch, job_id, spec
        self._waiter = Waiter(session, job_id)
        job = self._waiter.job
        if (notice := notice_of(job)) is None or notice.service is None:
            raise JobError(f"Job {job_id} is not a service.")
        self._service, self._audit_rate = notice.service, notice.audit_rate
        self._validator = job.validator
        self._owner = Owner(
            job=job_id,
            domain=session.contracts.domain,
            wallet=session.wallet,
            vault=vaults[WORK],
            signature=Signature.of(spec),
            numbers=itertools.count(1),
            answer_seconds=answer_seconds,
            dial=self._dial,
            backends=backends,
        )
        self._accounts = [PipelineAccount() for _ in job.pipelines]
        self._uploads = SampleUploads(
            self._submit, max(CALL_SECONDS, notice.service.window_seconds)
        )
        self._convictions = Convictions(job_id, folder)
        self._links: dict[int, ReplicaLink] = {}
        """By pipeline. It is replaced and never changed, so that any thread may read it."""
        self._leaving: dict[ReplicaLink, float] = {}
        """When each must be closed."""
        self._news, self._drained = OwnerNews(0), 0
        self._wanted, self._heard_wish = replicas, (replicas, 0)
        """What the validator was last told, and in which window it first was."""
        self._online_since, self._poll_problem = math.inf, ""
        self._seen_window: object = None
        self._cheated: str | None = None
        self.ended: str | None = None
        """Why the service is over, once it is."""
        self._done = threading.Event()
        self.scale(replicas)

    @property
    def replicas(self) -> tuple[Replica, ...]:
        """Those that take batches now."""
        return tuple(link.replica for _, link in sorted(self._links.items()) if link.ready)

    @property
    def convictions(self) -> tuple[Conviction, ...]:
        return self._convictions.found

    @property
    def waiting(self) -> str:
        """Why there are fewer replicas than wanted, or else nothing."""
        if self.ended or len(self.replicas) >= self._wanted:
            return self.ended or ""
        down = (each for each in self._links.values() if not each.ready)
        problem = next((f"{link.name}: {link.health.problem}" for link in down), "")
        said = self._poll_problem or printable(self._news.waiting[:500])
        return said or problem or "The validator has not named enough replicas yet."

    def start(self) -> None:
        for work in (self._keep_polling, self._uploads.run, self._supervise):
            threading.Thread(target=work, name="tdml-replicas", daemon=True).start()

    def scale(self, replicas: int) -> None:
        """It returns at once."""
        most = len(self._accounts)
        if isinstance(replicas, bool) or not isinstance(replicas, int) or not 1 <= replicas <= most:
            raise JobError(
                f"This service can have 1 to {most} replicas, and {replicas!r} were asked for. "
                "For more, start it with a higher max_replicas. For none, close it."
            )
        if self.ended or not self._wanted:
            raise JobError(f"The service has ended. {self.ended or ''}".strip())
        self._wanted = replicas

    def wait_ready(self, count: int = 1, timeout: float | None = None) -> bool:
        """Whether so many replicas take batches by then. It raises if the service ends first."""
        give_up = time.monotonic() + (math.inf if timeout is None else timeout)
        while len(self.replicas) < count:
            if self._done.wait(_QUICK_TICK_SECONDS):
                raise JobError(f"The service of job {self._id} has ended. {self.ended}")
            if time.monotonic() >= give_up:
                return False
        return True

    def close(self, timeout: float | None = 120.0) -> None:
        """Drain the replicas, and wait for the validator to end the job. If it does not, cancel."""
        self._wanted = 0
        try:
            if not self._done.wait(timeout):
                self._cancel()
        finally:
            self.ended = self.ended or "Its owner closed it."
            self._watch.notify()
            self._done.wait(_DIAL_SECONDS)

    # The validator

    def _keep_polling(self) -> None:
        while not self._done.is_set():
            began = time.monotonic()
            try:
                self._poll()
            except TdmlError as error:
                self._online_since = math.inf
                self._poll_problem = f"The validator does not answer: {printable(str(error))}"
                self._done.wait(_TICK_SECONDS / 2)
                continue
            if self._online_since == math.inf or time.monotonic() - began > _DIAL_SECONDS:
                self._online_since, self._poll_problem = time.monotonic(), ""
            # The next poll is held, so it had better say that the drain is over.
            self._done.wait(_QUICK_TICK_SECONDS)
            give_up = time.monotonic() + _TICK_SECONDS
            while self._drained != self._news.version and time.monotonic() < give_up:
                self._done.wait(_QUICK_TICK_SECONDS)

    def _poll(self) -> None:
        wanted, drained = self._wanted, self._drained  # first, so that the totals cover the drain
        totals = enumerate(account.accepted_rows for account in self._accounts)
        tallies = tuple(self._owner.ping(pipeline, rows) for pipeline, rows in totals if rows)
        links = (each for each in self._links.values() if each not in self._leaving)
        failing = tuple(e.replica for e in links if e.health.is_failing(self._online_since))
        poll = OwnerPoll(self._id, wanted, self._news.version, drained, tallies, failing)
        news = self._peer(self._validator).call(POLL_AS_OWNER, poll, timeout=_DIAL_SECONDS)
        if wanted != self._heard_wish[0]:
            self._heard_wish = wanted, self._waiter.job.rounds_done + 1
        self._uploads.note_dropped(news.dropped)
        if news != self._news:
            self._news = news
            self._watch.notify()

    def _submit(self, sample: Sample, columns: bytes) -> None:
        self._peer(self._validator).stream(SUBMIT_SAMPLE, sample, [columns], timeout=CALL_SECONDS)

    def _dial(self, server: Address) -> Stream:
        return self._peer(server).open(BATCH_STREAM, JobId(self._id), timeout=_DIAL_SECONDS)

    def _peer(self, address: Address) -> Peer:
        return self._session.directory.peer(address)

    # The links

    def _supervise(self) -> None:
        try:
            seen = None
            while not self.ended:
                seen = job, news = self._next_change(seen)
                self._reconcile(job, news)
                if job and not job.running:
                    self.ended = self._why_ended(job)
                elif job and self._cheated and not self._leaving:
                    self._cancel()
        except StoppedError as error:
            self.ended = self.ended or str(error)
        finally:
            self.ended = self.ended or "Its owner's side failed."
            self._uploads.close()
            for link in self._links.values():
                link.close()
            self._done.set()

    def _next_change(
        self, seen: tuple[JobState | None, OwnerNews] | None
    ) -> tuple[JobState | None, OwnerNews]:
        """Read under the ledger's lock, or a window that turns would show as none."""

        def look() -> tuple[JobState | None, OwnerNews]:
            return self._watch.ledger.jobs.get(self._id), self._news

        def differs() -> bool:
            return seen is None or any(a is not b for a, b in zip(look(), seen, strict=True))

        seconds = _QUICK_TICK_SECONDS if self._leaving else _TICK_SECONDS
        self._watch.wait(lambda: self.ended or differs(), seconds)
        return self._watch.wait(look) or look()

    def _reconcile(self, job: JobState | None, news: OwnerNews) -> None:
        """`job` is None while a reorg has taken it off the chain."""
        if job:
            self._follow_windows(job)
        convicts: dict[Address, int | None] = dict.fromkeys(job.convicted if job else ())
        convicts |= {each.seat: each.request for each in news.convictions}

        def is_trusted(replica: Replica) -> bool:
            bonded = job is not None and is_bonded(job, replica)
            return bonded and convicts.keys().isdisjoint(replica.trainers)

        due = {each.pipeline: each for each in news.replicas if is_trusted(each)}
        if self._cheated:
            due.clear()
        for pipeline, link in self._links.items():
            if link in self._leaving or due.get(pipeline) != link.replica:
                self._let_go(link, trusted=is_trusted(link.replica))
        for pipeline in due.keys() - self._links.keys():
            self._link(due[pipeline])
        self._convictions.note(convicts)
        if not self._leaving:
            self._drained = news.version

    def _follow_windows(self, job: JobState) -> None:
        window = job.current
        if (key := (len(job.history), window and window.key)) == self._seen_window:
            return
        self._seen_window = key
        accepted = [account.accepted_rows for account in self._accounts]
        cheated = why_cheated(job, self._service, accepted, *self._heard_wish)
        if cheated and not self._cheated:
            self._cheated = cheated
            _log.warning("Job %d: the validator has cheated: %s.", self._id, cheated)
        for link in self._links.values():
            link.sampler.end_window()
        if window:
            ends = window.opened.timestamp + self._service.window_seconds
            for line_up in window.pipelines:
                payable = rows_payable(job, line_up.index, self._service.rows_per_window)
                self._accounts[line_up.index].open_window(payable, ends - self._watch.now())

    def _link(self, replica: Replica) -> None:
        link = ReplicaLink(
            self._owner,
            replica,
            payload_limit_bytes(self._spec, len(replica.trainers)),
            self._accounts[replica.pipeline],
            Sampler(self._audit_rate, self._uploads),
            self._convictions.log_of(replica),
        )
        self._links = self._links | {replica.pipeline: link}
        link.start()

    def _let_go(self, link: ReplicaLink, *, trusted: bool) -> None:
        """One step of it. Answers that are still to come count only from a `trusted` replica."""
        link.retire()
        limit = self._leaving.setdefault(link, time.monotonic() + DRAIN_SECONDS)
        if trusted and not link.idle and time.monotonic() < limit:
            return
        link.close()
        if not trusted or not self._uploads.holds_any_of(link.replica):
            self._links = {n: each for n, each in self._links.items() if each is not link}
            del self._leaving[link]

    # The end

    def _cancel(self) -> None:
        with suppress(TdmlError):  # it has just ended, or else it winds up once polls stop
            if (job := self._waiter.job).running and not job.stopping:
                self._waiter.send(self._session.contracts.cancel)

    def _why_ended(self, job: JobState) -> str:
        if self._cheated:
            return f"It was cancelled because the validator cheated: {self._cheated}."
        return printable(job.end_note) or f"It is {job.end_reason}."
