"""What a seat holds of an attempt that it has finished, and making again any blob of it."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial

from tdml.core import Digest, MissingBlobError, TdmlError
from tdml.judging.carried_state import starting_blobs
from tdml.judging.context import RoundContext
from tdml.proof.trace import Delivery
from tdml.protocol.state import AttemptState, Seat, Stamp
from tdml.services.job_vaults import work_name
from tdml.services.remote_job import RemoteJob
from tdml.storage.records import read_record, write_record
from tdml_node.compute.relay_link import RelayLink
from tdml_node.compute.round_runner import RoundRunner
from tdml_node.runtime.provider import ProviderNode


class FinishedWork:
    def __init__(
        self,
        node: ProviderNode,
        remote: RemoteJob,
        runner: RoundRunner,
        is_open: Callable[[AttemptState], bool],
    ) -> None:
        self._node, self._remote, self._runner, self._is_open = node, remote, runner, is_open
        self._offering: Stamp | None = None
        self._rebuilding = threading.Lock()

    def store(self, attempt: AttemptState, delivery: Delivery) -> None:
        write_record(self._remote.vaults.store, _delivery_name(attempt), delivery)

    def delivery(self, attempt: AttemptState) -> Delivery | None:
        return read_record(self._remote.vaults.store, _delivery_name(attempt), Delivery)

    def was_stored(self, attempt: AttemptState) -> bool:
        """If so its commitment may have been signed, even if the delivery is now damaged."""
        return self._remote.vaults.store.exists(_delivery_name(attempt))

    def upload(self, attempt: AttemptState, digests: Collection[Digest]) -> None:
        try:
            self._remote.upload(attempt, digests)
        except MissingBlobError as error:
            self._rebuild(attempt, error)
            self._remote.upload(attempt, digests)

    def offer_messages(self, context: RoundContext, seat: Seat, delivery: Delivery) -> None:
        """Other stages may still lose one, until the attempt closes."""
        attempt = context.attempt

        def rebuild(error: MissingBlobError) -> None:
            with contextlib.suppress(TdmlError):  # its receiver will ask again
                self._rebuild(attempt, error)

        def on_loss(error: MissingBlobError) -> None:
            if not self._rebuilding.locked():
                threading.Thread(target=rebuild, args=(error,), daemon=True).start()

        if self._offering != attempt.opened:
            self._offering = attempt.opened
            link = RelayLink(self._node, context, seat, partial(self._is_open, attempt), on_loss)
            link.offer(delivery.sent)

    def _rebuild(self, attempt: AttemptState, error: MissingBlobError) -> None:
        """Compute or fetch a blob of this seat's again. Raises `error` for any other."""
        seat, delivery = attempt.seat(self._node.address), self.delivery(attempt)
        if not (seat and delivery and error.vault):
            raise error
        context = self._remote.context(attempt)
        if error.digest not in {*_blobs_of(delivery), *starting_blobs(context, seat)}:
            raise error
        with self._rebuilding:
            if error.digest not in context.stores.carried:
                self._runner.rebuild(context, seat, delivery, partial(self._is_open, attempt))


def _blobs_of(delivery: Delivery) -> Iterator[Digest]:
    yield from delivery.update.digests
    yield from filter(None, [delivery.update.carried])
    yield from (leaf.state for leaf in delivery.leaves[1:])
    yield from (message.payload for message in delivery.sent)
    yield from (envelope.message.payload for envelope in delivery.received)


def _delivery_name(attempt: AttemptState) -> str:
    return f"{work_name(attempt)}/delivery"
