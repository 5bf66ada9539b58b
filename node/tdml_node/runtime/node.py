"""What every daemon does: follow the chain, and carry out the duties that it implies.

A node keeps no plan of its own. Its duties are a function of the chain and of its folder, and each
can be run again, so starting after a crash is no different from carrying on.
"""

import contextlib
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVarTuple

from tdml.chain.connection import Connection, TransactionReceipt
from tdml.chain.contracts import Contracts
from tdml.chain.dev import refuse_dev_key
from tdml.chain.refusals import ContractError
from tdml.chain.sender import Sender
from tdml.chain.watch import GRACE_SECONDS, StoppedError, Watch
from tdml.core import TdmlError
from tdml.core.retry import retry
from tdml.crypto.keys import Identity
from tdml.protocol.state import JobState, JobStatus
from tdml.rpc import Listener, Peer
from tdml.services.directory import Directory
from tdml.storage.locations import open_store
from tdml.wallet import Address
from tdml_node.runtime.active_jobs import ActiveJobs
from tdml_node.runtime.folder import NodeFolder
from tdml_node.runtime.registration import register
from tdml_node.settings import DEV_PASSWORD, NodeSettings
from tdml_node.workers.forkserver import ForkServer

Arguments = TypeVarTuple("Arguments")

Duty = tuple[str, Callable[[], object]]
"""What is to be done, in words that name it within its job, and how."""

_TICK_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 2.0
_BYSTANDER_SECONDS = 5
"""How long a node leaves an overdue job to its validator, so that few pay gas for the same call."""

_log = logging.getLogger(__name__)


class Node(ABC):
    def __init__(self, settings: NodeSettings, forks: ForkServer) -> None:
        self.settings, self.forks = settings, forks
        self.folder = NodeFolder(settings.home)
        self.folder.claim(settings.role)
        connection = Connection(settings.rpc_url)
        self.wallet = self.folder.wallet(settings.password, light=settings.password == DEV_PASSWORD)
        refuse_dev_key(self.wallet, connection)
        self.address, self.identity = self.wallet.address, Identity(self.wallet)
        self._sender = Sender(connection, self.wallet, self.folder.journal)
        self.contracts = Contracts(connection, settings.contract, self._sender)
        self.watch = Watch(connection, self.contracts, settings.confirmations)
        self.directory = Directory(self.wallet, lambda: self.watch.ledger.nodes)
        # Job numbers repeat from one deployment to the next.
        self.deployment = f"{connection.chain_id}-{self.contracts.address}"
        self.store = open_store(settings.store or settings.home / "blobs").under(self.deployment)
        self.listener: Listener | None = None
        self._running: set[tuple[int, str]] = set()
        self._active_jobs = ActiveJobs(self.watch.ledger, self.keeps)
        self._busy: frozenset[tuple[int, str]] = frozenset()
        self._unreadable: set[int] = set()

    @abstractmethod
    def duties(self, job: JobState) -> Iterator[Duty]:
        """What this node should be doing about a job now. It must be quick, and change nothing."""

    @abstractmethod
    def forget(self, job: int) -> None:
        """Let go of all that the node holds of a settled job."""

    def keeps(self, job: JobState) -> bool:
        return job.status is not JobStatus.SETTLED

    def run(self, ready: Callable[[], object] = lambda: None) -> None:
        """Work until `stop` is called or this thread is interrupted."""
        try:
            self._sender.recover()
            self.watch.start()
            port = self.listener.start() if self.listener else None
            register(self.settings, self.identity, self.contracts, self.watch, port)
            ready()
            while True:
                self.watch.wait(self._start_duties, _TICK_SECONDS)
        except StoppedError as error:
            if error.__cause__:
                raise
        finally:
            self.stop()
            if self.listener:
                self.listener.stop()
            self.directory.close()

    def stop(self) -> None:
        self.watch.stop()

    def relay_of(self, server: Address) -> Peer | Listener:
        # A host often cannot dial the address that it advertises.
        own = self.listener if server == self.address else None
        return own or self.directory.peer(server)

    def job(self, number: int) -> JobState:
        if (job := self.watch.ledger.jobs.get(number)) is None:
            raise TdmlError(f"There is no job {number} on this chain.")
        return job

    def live_jobs(self) -> list[JobState]:
        """Among them is every job that is not settled. For `duties` only."""
        return self._active_jobs.live()

    def idle(self, job: int) -> bool:
        """Whether no duty of a job is under way. For `duties` only."""
        return all(number != job for number, _ in self._busy)

    def send(
        self, call: Callable[[*Arguments], TransactionReceipt], *arguments: *Arguments
    ) -> None:
        """Make a contract call, and return once the ledger shows how it ended."""
        self.watch.wait(lambda: True)  # a node that is stopping acts on no half-done work
        try:
            self.watch.catch_up(call(*arguments).block)
        except ContractError:
            self.watch.catch_up()
            raise

    def _start_duties(self, own: tuple[int, str] | None = None) -> Callable[[], object] | None:
        """Start what is due, but for the caller's `own` duty, which it is given. A predicate."""
        for key, act in (due := self._due(own)).items():
            if key != own:
                self._running.add(key)
                threading.Thread(target=self._perform, args=(key, act), daemon=True).start()
        return own and due.get(own)

    def _due(self, own: tuple[int, str] | None) -> dict[tuple[int, str], Callable[[], object]]:
        # Taken first: a duty that ends while its job is being read must not look undone and free.
        self._busy = frozenset(self._running.copy() - {own})
        if self._active_jobs.ledger is not self.watch.ledger:
            self._active_jobs = ActiveJobs(self.watch.ledger, self.keeps)
        due = {(job.id, name): act for job in self.live_jobs() for name, act in self._duties(job)}
        spent = self._active_jobs.spent
        if spent and all(name != "clean up" for _, name in self._busy):
            due[spent[0], "clean up"] = partial(self._clean_up, spent[0], spent)
        return {key: act for key, act in due.items() if key not in self._busy}

    def _duties(self, job: JobState) -> list[Duty]:
        try:
            duties = [*self.duties(job), *self._overdue(job)]
        except Exception:  # anyone can post a job, and one job must not stop the rest
            if job.id not in self._unreadable:
                self._unreadable.add(job.id)
                _log.exception("Job %d: cannot tell what to do about it.", job.id)
            duties = []
        if job.status is JobStatus.SETTLED and not duties and self.idle(job.id):
            self._active_jobs.retire(job)
        return duties

    def _overdue(self, job: JobState) -> Iterator[Duty]:
        """Anyone may move a job on after a deadline. Those with money in it do."""
        own = job.terms.validator == self.address
        past = self.watch.now() - (1 if own else _BYSTANDER_SECONDS)
        for appeal in job.open_appeals:
            if past > appeal.deadline and (own or appeal.appellant == self.address):
                resolve = partial(self.send, self.contracts.resolve, job.id, appeal.id)
                yield f"resolve appeal {appeal.id}", resolve
        if past > job.deadline and (own or job.seat(self.address) or self.address in job.earned):
            # After an outage the validator grants one grace, and must then have time to act.
            if job.running and self.watch.passed(
                job.deadline + _BYSTANDER_SECONDS, 2 * GRACE_SECONDS
            ):
                yield "wind up", partial(self.send, self.contracts.wind_up, job.id)
            elif job.status is JobStatus.ENDED and not job.open_appeals:
                yield "settle", partial(self.send, self.contracts.settle, job.id)

    def _clean_up(self, job: int, spent: deque[int]) -> None:
        self.forget(job)
        spent.popleft()
        self._unreadable.discard(job)

    def _perform(self, key: tuple[int, str], act: Callable[[], object]) -> None:
        def pause(seconds: float) -> None:
            nonlocal act
            time.sleep(seconds)
            still_due = self.watch.wait(partial(self._start_duties, key), 0)
            act = still_due or (lambda: None)

        def warn(error: Exception) -> None:
            unexpected = None if isinstance(error, TdmlError) else error
            _log.warning("Job %d: cannot %s yet: %s", *key, error, exc_info=unexpected)

        with contextlib.suppress(StoppedError):
            retry(
                lambda: act(),
                on=Exception,
                stop_if=lambda error: isinstance(error, StoppedError),
                pause_seconds=0.05,
                max_pause_seconds=_MAX_BACKOFF_SECONDS,
                sleep=pause,
                warn=warn,
            )
        self._running.discard(key)
        self.watch.notify()
