"""What the seats of an open attempt have handed in, and what the validator still wants of them."""

import logging
import threading
from collections.abc import Collection

from tdml.digests import Digest
from tdml.errors import MissingBlobError
from tdml.judging.context import RoundContext
from tdml.judging.report import Report
from tdml.proof.trace import Delivery
from tdml.protocol.state import AttemptState, Seat
from tdml.records import decode, encode
from tdml.rpc.errors import RefusedError
from tdml.storage.vault import Vault
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.local_faults import retry_local_faults

_PICK_UP_SECONDS = 5.0
"""A trainer that has not even asked what it owes in this time is taken to be silent."""

_log = logging.getLogger(__name__)


class RoundUploads:
    """The auditor's `EvidenceSource`. A delivery is on the disk before it is acknowledged."""

    def __init__(self, node: Node, context: RoundContext, vault: Vault) -> None:
        self.context, self.vault = context, vault
        self.stalled: dict[Address, float] = {}
        """When each trainer last said that it was waiting for another stage."""
        self._node = node
        self._lodged: dict[Address, Delivery] = {}
        self._owed: dict[Address, list[Digest]] = {}
        self._told: set[Address] = set()
        self._arrived: dict[Address, Delivery] = {}
        self._lock = threading.Lock()
        self._asking = {seat.address: threading.Lock() for seat in context.workers}
        for seat in context.workers:
            try:
                stored = b"".join(vault.store.read(f"from-{seat.address}"))
            except MissingBlobError:
                continue
            self._note(seat.address, decode(stored, Delivery))

    def add(self, seat: Seat, delivery: Delivery) -> None:
        """Take a delivery that matches the seat's commitment."""
        if seat.address not in self._lodged:
            context, update = self.context, delivery.update
            if len(update.digests) > context.mode.max_update_blobs(context.task(seat)):
                raise RefusedError("That update has more parts than its stage.")
            if update.format_version() > context.spec.execution_version:  # old panels must read it
                raise RefusedError("That update is laid out for a later execution version.")
            self.vault.store.write(f"from-{seat.address}", encode(delivery))
            self._note(seat.address, delivery)

    def owed(self, address: Address) -> list[Digest]:
        return self._owed.get(address, [])

    def refresh(self, address: Address) -> None:
        """Strike off what has arrived from a seat."""
        if address not in self._lodged:
            raise RefusedError("Deliver the trace first.")
        before = self.owed(address)
        left = [digest for digest in before if digest not in self.vault]
        with self._lock:
            news = left != before or (not left and address not in self._arrived)
            if self.owed(address) is before:
                self._owed[address] = left
            if not left:
                self._arrived.setdefault(address, self._lodged[address])
        if news:
            self._node.watch.notify()

    def recount(self) -> None:
        """A seat that fell silent just after its upload has still delivered."""
        for address in list(self._lodged):
            self.refresh(address)

    def tell(self, address: Address) -> list[Digest]:
        if owed := self.owed(address):
            self._told.add(address)
        return owed

    def deliveries(self) -> dict[Address, Delivery]:
        """Those whose updates are all here."""
        return dict(self._arrived)

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        with self._asking[seat.address]:
            return retry_local_faults(
                self._node, self.context.job, lambda: self._request(seat, digests)
            )

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        with self._asking[seat.address]:
            return retry_local_faults(
                self._node, self.context.job, lambda: self._challenge(seat, digests)
            )

    def _request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        watch, address = self._node.watch, seat.address
        self._want(address, digests)

        def done() -> bool:
            return not self.owed(address) or self._current() is None

        if (
            not watch.wait_with_grace(done, watch.now() + _PICK_UP_SECONDS)
            and address in self._told
        ):
            watch.wait_with_grace(
                done, watch.now() + self._node.job(self.context.job).terms.challenge_timeout
            )
        return all(digest in self.vault for digest in digests)

    def _challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        node, address = self._node, seat.address
        self._want(address, digests)
        if (attempt := self._current()) and address not in attempt.challenges:
            _log.warning("Job %d: challenging %s.", self.context.job, address)
            segments = range(self.context.spec.recipe.segments)
            node.send(node.contracts.challenge, self.context.job, address, segments)

        def answered() -> bool:
            attempt = self._current()
            return attempt is None or attempt.challenges[address].answer is not None

        if attempt := self._current():
            node.watch.wait(answered, until=attempt.challenges[address].deadline + 1)
            node.watch.catch_up()
        return answered()

    def prune(self, report: Report) -> None:
        """Delete the checkpoints and inputs that no appeal or receipt can need."""
        kept, opened = set(), set()
        for finding in report.findings:
            if finding.delivery and (delivery := self._arrived.get(finding.address)):
                kept |= {finding.delivery, *finding.evidence(delivery)}
                opened |= {leaf.state for leaf in delivery.leaves[1:-1]}
                opened |= {envelope.message.payload for envelope in delivery.received}
                self.vault.store.delete(f"from-{finding.address}")
        for digest in opened - kept:
            self.vault.delete(digest)

    def _note(self, address: Address, delivery: Delivery) -> None:
        with self._lock:
            self._owed.setdefault(address, delivery.update.digests)
            self._lodged[address] = delivery
        self.refresh(address)

    def _want(self, address: Address, digests: Collection[Digest]) -> None:
        with self._lock:
            self._told.discard(address)
            self._owed[address] = list(digests)
        self._node.watch.notify()

    def _current(self) -> AttemptState | None:
        current = self._node.job(self.context.job).current
        return current if current and current.opened == self.context.attempt.opened else None
