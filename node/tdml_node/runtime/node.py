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
from itertools import chain
from typing import NoReturn, TypeVarTuple

from tdml.chain.connection import TransactionReceipt
from tdml.chain.reading.daemon_watch import DaemonWatch
from tdml.chain.refusals import ContractError
from tdml.chain.sending.confirming import send_confirmed
from tdml.chain.watch import StoppedError
from tdml.core import TdmlError
from tdml.core.retry import retry
from tdml.protocol.state import JobState, JobStatus
from tdml.rpc import Listener, Peer
from tdml.rpc.bucket_http import BucketPolicy
from tdml.services.directory import Directory
from tdml.services.relay_frames import OwnRelay
from tdml.wallet import Address
from tdml_node.runtime.active_jobs import ActiveJobs
from tdml_node.runtime.at_stake import is_at_stake
from tdml_node.runtime.displaced_jobs import DisplacedJobs
from tdml_node.runtime.folder import deployment_name
from tdml_node.runtime.host import Host
from tdml_node.runtime.volunteering import volunteering_call
from tdml_node.settings import NodeSettings

Arguments = TypeVarTuple("Arguments")

Duty = tuple[str, Callable[[], object]]
"""What is to be done, in words that name it within its job, and how."""

_TICK_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 2.0
_BYSTANDER_SECONDS = 5
"""How long a node leaves an overdue job to its validator, so that few pay gas for the same call."""
_LAST_SECONDS = 30
_NO_JOB = 0

_log = logging.getLogger(__name__)


class Node(ABC):
    """A daemon's part in one deployment. What deployments share is in `host`."""

    def __init__(self, settings: NodeSettings, host: Host) -> None:
        self.settings, self.host = settings, host
        self.forks, self.folder = host.forks, host.folder
        self.wallet, self.address, self.identity = host.wallet, host.wallet.address, host.identity
        self.contracts = contracts = host.contracts[settings.contract]
        self.watch = DaemonWatch(
            host.connection, contracts, settings.confirmations, self.folder.chain, self.address
        )
        self.watch.waits_are_urgent = False
        buckets = BucketPolicy(settings.presigned_urls, settings.trusted_buckets)
        self.directory = Directory(
            self.wallet, lambda: self.watch.ledger.nodes, contracts.call_scope, buckets
        )
        self.deployment = deployment_name(contracts)
        self.store = host.store.under(self.deployment)
        self.room_given: dict[int, float] = {}
        """By job, when the node found disk for it. `runtime.disk` keeps this."""
        self._seat_count = 0
        self.listener: Listener | None = None
        self._running: set[tuple[int, str]] = set()
        self._active_jobs = ActiveJobs(self.watch.ledger, self.keeps)
        self._busy: frozenset[tuple[int, str]] = frozenset()
        self._unreadable: set[int] = set()
        self._displaced = DisplacedJobs()
        self._clearing: set[int] = set()

    @abstractmethod
    def duties(self, job: JobState) -> Iterator[Duty]:
        """What this node should be doing about a job now. It must be quick, and change nothing."""

    @abstractmethod
    def forget(self, job: int) -> None:
        """Let go of all that the node holds of a settled job."""

    def forget_displaced(self, old: JobState) -> None:
        """A reorg has given its number to another job. It may come back under a later one."""
        self.forget(old.id)

    def stored_bytes(self, job: JobState) -> int:
        return self.store.under(f"jobs/{job.id}").used_bytes()

    def keeps(self, job: JobState) -> bool:
        return job.status is not JobStatus.SETTLED

    def run(self) -> NoReturn:
        """Work until `stop` is called, and then raise `StoppedError`."""
        while True:
            self.watch.wait(self._start_duties, _TICK_SECONDS)

    def stop(self) -> None:
        self.watch.stop()

    def relay_of(self, server: Address) -> Peer | OwnRelay:
        return self.directory.peer(server)

    def job(self, number: int) -> JobState:
        if (job := self.watch.ledger.jobs.get(number)) is None:
            raise TdmlError(f"There is no job {number} on this chain.")
        if number in self._displaced.replaced and number not in self._clearing:
            raise TdmlError(f"A reorg has given the number {number} to another job.")
        return job

    def live_jobs(self) -> list[JobState]:
        """Among them is every job that is not settled. For `duties` only."""
        return self._active_jobs.live()

    def seats_held(self) -> int:
        """In running jobs, over all the deployments that the daemon serves."""
        return sum(node._seat_count for node in self.host.nodes)

    def idle(self, job: int) -> bool:
        """Whether no duty of a job is under way. For `duties` only."""
        return all(number != job for number, _ in self._busy)

    def send(
        self, call: Callable[[*Arguments], TransactionReceipt], *arguments: *Arguments
    ) -> None:
        """Make a contract call, and return once the ledger shows how it ended."""
        self.watch.wait(lambda: True)  # a node that is stopping acts on no half-done work
        try:
            send_confirmed(self.watch, self.contracts.sender, partial(call, *arguments))
        except ContractError:
            self.watch.catch_up()
            raise

    def _start_duties(self, own: tuple[int, str] | None = None) -> Callable[[], object] | None:
        """Start what is due, but for the caller's `own` duty, which it is given. A predicate."""
        due = self._due(own)  # Also behind a hole, as it keeps the watch attentive.
        if self.watch.hole:
            return None
        for key, act in due.items():
            if key != own:
                self._running.add(key)
                threading.Thread(target=self._perform, args=(key, act), daemon=True).start()
        return own and due.get(own)

    def _due(self, own: tuple[int, str] | None) -> dict[tuple[int, str], Callable[[], object]]:
        # Taken first: a duty that ends while its job is being read must not look undone and free.
        self._busy = frozenset(self._running.copy() - {own})
        if self._active_jobs.ledger is not (ledger := self.watch.ledger):
            self._displaced.note_reorg(self._active_jobs.ledger, ledger)
            self._active_jobs = ActiveJobs(ledger, self.keeps)
        self._displaced.update(ledger)
        replaced = self._displaced.replaced.copy()
        live = [job for job in self.live_jobs() if job.id not in replaced]
        if any(is_at_stake(job, self.address, ledger) for job in live):
            self.watch.attend()
        self._seat_count = sum(bool(job.running and job.seat(self.address)) for job in live)
        due = {(job.id, name): act for job in live for name, act in self._duties(job)}
        due |= {(_NO_JOB, name): act for name, act in self._standing_duties()}
        for old in (each for each in replaced.values() if self.idle(each.id)):
            due[old.id, "forget the job that had its number"] = partial(self._clear_number, old)
        spent = self._active_jobs.spent
        if spent and all(name != "clean up" for _, name in self._busy):
            due[spent[0], "clean up"] = partial(self._clean_up, spent[0], spent)
        return {key: act for key, act in due.items() if key not in self._busy}

    def _standing_duties(self) -> Iterator[Duty]:
        ledger = self.watch.ledger
        if self.address not in ledger.nodes:
            yield "register again", self._register_again
        elif call := volunteering_call(self.settings, self.contracts, ledger, self.address):
            yield "update its offer to sit on panels", partial(self.send, call)

    def _register_again(self) -> None:
        """After a reorg. The chain's nodes usually mine the old transaction again by themselves."""
        watch = self.watch
        watch.wait(lambda: False, watch.transaction_seconds)
        watch.catch_up()
        if self.address not in watch.ledger.nodes:
            self.host.register()

    def _duties(self, job: JobState) -> list[Duty]:
        duties: list[Duty] = []
        try:
            # One at a time, so that an answer that is due survives a failure to read the rest.
            for duty in chain(self.duties(job), self._overdue(job)):
                duties.append(duty)
        except Exception:  # anyone can post a job, and one job must not stop the rest
            if job.id not in self._unreadable:
                self._unreadable.add(job.id)
                _log.exception("Job %d: cannot tell what to do about it.", job.id)
        if job.status is JobStatus.SETTLED and not duties and self.idle(job.id):
            self._active_jobs.retire(job)
        return duties

    def _overdue(self, job: JobState) -> Iterator[Duty]:
        """Anyone may move a job on after a deadline. Those with money in it do."""
        now, own = self.watch.now(), job.validator == self.address
        holds = self.address in (job.terms.validator, job.terms.standby)
        latency = self.watch.transaction_seconds
        bystander_seconds = _BYSTANDER_SECONDS + latency
        for appeal in job.open_appeals:
            eager = own or appeal.appellant == self.address
            if (eager or holds) and now > appeal.deadline + (1 if eager else bystander_seconds):
                resolve = partial(self.send, self.contracts.resolve, job.id, appeal.id)
                yield f"resolve appeal {appeal.id}", resolve
        for work in job.open_late:
            left_behind = not (job.current and job.current.opened == work.opened)
            due = work.judge_deadline + (1 if own else bystander_seconds)
            if left_behind and (own or work.seat(self.address)) and self.watch.passed(due):
                drop = partial(self.send, self.contracts.drop_late, job.id, work.pipelines[0].index)
                yield f"drop the late work of pipeline {work.pipelines[0].index}", drop
        if now <= job.deadline + (1 if own else bystander_seconds):
            return
        if holds or job.seat(self.address) or self.address in job.earned:
            # From version 2 on, winding up forfeits the validators' fees, so they are the last.
            last = holds and job.contracts_version > 1
            due = job.wind_up_deadline + (
                _LAST_SECONDS + 2 * latency if last else bystander_seconds
            )
            # After an outage the validator grants one grace, and must then have time to act.
            if job.running and self.watch.passed(due, 2 * self.watch.grace_seconds):
                yield "wind up", partial(self.send, self.contracts.wind_up, job.id)
            elif job.status is JobStatus.ENDED and not job.open_appeals:
                yield "settle", partial(self.send, self.contracts.settle, job.id)

    def _clear_number(self, old: JobState) -> None:
        self._clearing.add(old.id)
        self.forget_displaced(old)
        self._unreadable.discard(old.id)
        del self._displaced.replaced[old.id]
        self._clearing.discard(old.id)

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
            who = "This node" if key[0] == _NO_JOB else f"Job {key[0]}:"
            _log.warning("%s cannot %s yet: %s", who, key[1], error, exc_info=unexpected)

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
