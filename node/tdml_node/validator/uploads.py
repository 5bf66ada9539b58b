"""What the seats of an open attempt have handed in, and what the validator still wants of them."""

import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from tdml.core import Digest, decode, encode
from tdml.core.blobs import JoinedBlobs
from tdml.judging.context import RoundContext
from tdml.judging.report import Report
from tdml.judging.review import reopen
from tdml.judging.sources import ClosedRound
from tdml.proof.trace import Delivery
from tdml.protocol.state import AttemptState, Seat
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import REPORTS, JobVaults, work_name
from tdml.storage.store import read_record
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.local_faults import retry_local_faults

_Asking = Callable[[Address, Collection[Digest]], bool]

_SILENT_SECONDS = 5.0
"""A trainer that has not even asked what is pending in this time is taken to be silent."""

_log = logging.getLogger(__name__)


class RoundUploads:
    """The auditor's `EvidenceSource`. A delivery is on the disk before it is acknowledged."""

    def __init__(self, node: Node, context: RoundContext, vaults: JobVaults) -> None:
        self.context, self._vaults = context, vaults
        self.vault = vault = vaults[work_name(context.attempt)]
        self._scratch = vaults[f"{work_name(context.attempt)}/earlier"].unsynced()
        """What replays of earlier rounds leave behind."""
        self._requested: set[Digest] = set()
        self.stalled: dict[Address, float] = {}
        """When each trainer last said that it was waiting for another stage."""
        self.segments_done: dict[Address, int] = {}
        """What each has said of its progress."""
        self._node = node
        self._received: dict[Address, Delivery] = {}
        self._pending: dict[Address, list[Digest]] = {}
        self._heard_request: set[Address] = set()
        self._complete: dict[Address, Delivery] = {}
        self._lock = threading.Lock()
        self._asking = {seat.address: threading.Lock() for seat in context.workers}
        for seat in context.workers:
            if delivery := read_record(vault.store, f"from-{seat.address}", Delivery):
                self._note(seat.address, delivery)

    def add(self, seat: Seat, delivery: Delivery) -> None:
        """Take a delivery that matches the seat's commitment."""
        if seat.address not in self._received:
            context, update = self.context, delivery.update
            if len(update.digests) > context.mode.max_update_blobs(context.task(seat)):
                raise RefusedError("That update has more parts than its stage.")
            if update.format_version() > context.spec.execution_version:  # old panels must read it
                raise RefusedError("That update is laid out for a later execution version.")
            self.vault.store.write(f"from-{seat.address}", encode(delivery))
            self._note(seat.address, delivery)

    def pending(self, address: Address) -> list[Digest]:
        return self._pending.get(address, [])

    def refresh(self, address: Address) -> None:
        """Strike off what has arrived from a seat."""
        if address not in self._received:
            raise RefusedError("Deliver the trace first.")
        before = self.pending(address)
        left = [digest for digest in before if digest not in self.vault]
        with self._lock:
            news = left != before or (not left and address not in self._complete)
            if self.pending(address) is before:
                self._pending[address] = left
            if not left:
                self._complete.setdefault(address, self._received[address])
        if news:
            self._node.watch.notify()

    def refresh_all(self) -> None:
        """A seat that fell silent just after its upload has still delivered."""
        for address in list(self._received):
            self.refresh(address)

    def take_request(self, address: Address) -> list[Digest]:
        """What is pending, for the seat itself, which has then heard the request."""
        if pending := self.pending(address):
            self._heard_request.add(address)
        return pending

    def current(self) -> AttemptState | None:
        """The attempt as it stands now, unless it is over."""
        current = self._node.job(self.context.job).current
        return current if current and current.opened == self.context.attempt.opened else None

    def deliveries(self) -> dict[Address, Delivery]:
        """Those whose updates are all here."""
        return dict(self._complete)

    def steps_done(self) -> int:
        recipe, round = self.context.spec.recipe, self.context.attempt.round

        def steps(seat: Seat) -> int:
            said = self.segments_done.get(seat.address, 0)
            done = recipe.segments if seat.address in self._received else min(said, recipe.segments)
            return sum(len(recipe.steps_of(round, segment)) for segment in range(done))

        return sum(map(steps, self.context.workers)) // len(self.context.workers)

    def keep_ending_states(self, report: Report) -> None:
        """Ask for the optimizer states that were not due, since the job ends sooner than planned.

        Nothing rests on them but `extend`, so a trainer that does not answer loses nothing.
        """

        def fetch(seat: Seat) -> None:
            if seat.pipeline in report.eligible and (
                state := self._complete[seat.address].update.carried
            ):
                self.request(seat, [state])
                self._requested.discard(state)

        with ThreadPoolExecutor(len(self.context.workers)) as threads:
            list(threads.map(fetch, self.context.workers))

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        return self._ask(self._request, seat.address, digests)

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        return self._ask(self._challenge, seat.address, digests)

    def earlier_round(self, number: int) -> ClosedRound | None:
        return reopen(self._node.job(self.context.job), self._read_round, number)

    def _read_round(self, attempt: AttemptState, report: Digest) -> tuple[RoundContext, Report]:
        stores = self._vaults.stores(attempt)
        stores = replace(stores, artifacts=JoinedBlobs(self._scratch, stores.artifacts))
        context = replace(self.context, attempt=attempt, stores=stores)
        return context, decode(self._vaults[REPORTS].get(report), Report)

    def _ask(self, how: _Asking, address: Address, digests: Collection[Digest]) -> bool:
        with self._asking[address]:
            return retry_local_faults(self._node, self.context.job, partial(how, address, digests))

    def _request(self, address: Address, digests: Collection[Digest]) -> bool:
        watch, terms = self._node.watch, self._node.job(self.context.job).terms
        self._want(address, digests)

        def done() -> bool:
            return not self.pending(address) or self.current() is None

        in_time = watch.wait_with_grace(done, watch.now() + _SILENT_SECONDS)
        if not in_time and address in self._heard_request:
            watch.wait_with_grace(done, watch.now() + terms.challenge_timeout)
        return all(digest in self.vault for digest in digests)

    def _challenge(self, address: Address, digests: Collection[Digest]) -> bool:
        node = self._node
        self._want(address, digests)
        if (attempt := self.current()) and address not in attempt.challenges:
            _log.warning("Job %d: challenging %s.", self.context.job, address)
            segments = range(self.context.spec.recipe.segments)
            node.send(node.contracts.challenge, self.context.job, address, segments)

        def answered() -> bool:
            attempt = self.current()
            return attempt is None or attempt.challenges[address].answer is not None

        if attempt := self.current():
            node.watch.wait(answered, until=attempt.challenges[address].deadline + 1)
            node.watch.catch_up()
        return answered()

    def prune(self, report: Report) -> None:
        """Delete the checkpoints, inputs and states that no appeal or receipt can need."""
        kept, opened = set(), set(self._requested)
        for finding in report.findings:
            if finding.delivery and (delivery := self._complete.get(finding.address)):
                kept |= {finding.delivery, *finding.evidence(delivery)}
                opened |= {leaf.state for leaf in delivery.leaves[1:-1]}
                opened |= {envelope.message.payload for envelope in delivery.received}
                self.vault.store.delete(f"from-{finding.address}")
        for digest in opened - kept:
            self.vault.delete(digest)
        self._scratch.store.delete_prefix()
        if report.advanced:
            self._vaults.drop_old_states(self.context.attempt)

    def _note(self, address: Address, delivery: Delivery) -> None:
        with self._lock:
            self._pending.setdefault(address, delivery.update.digests)
            self._received[address] = delivery
        self.refresh(address)

    def _want(self, address: Address, digests: Collection[Digest]) -> None:
        with self._lock:
            self._heard_request.discard(address)
            self._pending[address] = list(digests)
            self._requested.update(digests)
        self._node.watch.notify()
