"""A trainer's messages to and from other stages, through its server. They move as it computes."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tdml.core import AbandonedError, Bytes, Digest, TdmlError
from tdml.core.retry import retry
from tdml.judging.context import RoundContext
from tdml.proof.recording import StageTransport
from tdml.proof.trace import Envelope, Message
from tdml.protocol.state import Seat
from tdml.services import messages
from tdml.services.job_vaults import work_name
from tdml_node.compute.background_writer import BackgroundWriter
from tdml_node.compute.inbox import MAX_HELD_BYTES, Inbox
from tdml_node.compute.relay_link import RelayLink
from tdml_node.runtime.provider import ProviderNode
from tdml_node.workers.allocator import keep_freed_memory, release_freed_memory

_STALL_SECONDS = 1.0
_PROGRESS_SECONDS = 2.0
_KEPT_BYTES = 16 * 2**20

_log = logging.getLogger(__name__)


class _Outgoing(NamedTuple):
    message: Message
    ciphertext: Sequence[bytes]
    """Empty if it is to be read from the disk."""
    logged: int
    """The log's ticket for the last of the inputs that it was computed from."""


class RelayTransport(StageTransport):
    """Payloads pass through memory, and are on the disk once `flush` has returned.

    A message is signed only when the envelopes of the inputs before it are synced. A restarted
    trainer therefore runs on the same inputs, and cannot be made to sign two different messages
    with one sequence number.
    """

    restartable = True

    def __init__(
        self, node: ProviderNode, context: RoundContext, seat: Seat, wanted: Callable[[], bool]
    ) -> None:
        self._node, self._context, self._seat, self._round_wants_it = node, context, seat, wanted
        self._remote = remote = node.remote(node.job(context.job))
        self._attempt = messages.AttemptId.of(context.job, context.attempt)
        self._rank, self._peers = context.rank(seat), context.peers(seat)
        vault = remote.vaults[work_name(context.attempt)]
        self._vault = vault.unsynced()  # what it sends can be computed again
        lock = threading.RLock()
        self._changed, self._queued = threading.Condition(lock), threading.Condition(lock)
        self._writer, self._log = (BackgroundWriter(self._wanted, self._fail) for _ in range(2))
        self._link = RelayLink(
            node,
            context,
            seat,
            self._wanted,
            on_loss=self._fail,
            on_message=lambda parcel: self._inbox.accept(parcel),
            flush=self._writer.flush,
        )
        log, limit_bytes = self._log if self.restartable else None, remote.blob_limit_bytes
        self._inbox = Inbox(vault, limit_bytes, self._writer, log, self._link.ask, self._changed)
        self._outbox: deque[_Outgoing] = deque()
        self._outbox_bytes = self._logged = 0
        self._last_sent: tuple[Digest, Sequence[bytes]] = "", ()
        self._payload: bytearray | None = None
        self._failure: TdmlError | None = None
        self._sending = self._flushing = self._closed = False
        self._progress_due = time.monotonic() + _PROGRESS_SECONDS

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
        if message.payload != self._last_sent[0]:
            ciphertext = self._vault.encrypt(payload) if payload else []
            self._last_sent = message.payload, ciphertext
            if ciphertext:
                store = partial(self._vault.put_ciphertext, message.payload, ciphertext)
                self._writer.submit(store, _size(ciphertext))
        with self._changed:
            held = self._last_sent[1] if self._outbox_bytes < MAX_HELD_BYTES else ()
            self._outbox.append(_Outgoing(message, held, self._logged))
            self._outbox_bytes += _size(held)
            self._queued.notify()
        if not self._sending:
            self._sending = True
            keep_freed_memory(_KEPT_BYTES)  # or each payload's pages would be faulted in afresh
            self._start(self._send_all)

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        (key,) = sequences.items()  # a stage always knows whose turn it is
        self._inbox.expect(key[0])
        self._wait(lambda: self._inbox.first_of(sequences))
        return self._take(*key)

    def take_payload(self) -> bytearray | None:
        payload, self._payload = self._payload, None
        return payload

    def note_progress(self, segments: int) -> None:
        def report() -> None:
            progress = messages.SegmentsDone(self._attempt, segments)
            with contextlib.suppress(TdmlError):
                self._remote.call(messages.REPORT_PROGRESS, progress, _PROGRESS_SECONDS)

        spec = self._context.spec
        if spec.recipe.privacy:  # how long each segment takes may depend on the rows
            return
        if spec.execution_version > 1 and time.monotonic() >= self._progress_due:
            self._progress_due = time.monotonic() + _PROGRESS_SECONDS
            self._start(report)

    def flush(self) -> None:
        self._flushing = True
        self._wait(lambda: not self._outbox)
        self._link.flush()
        self._writer.flush()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queued.notify()
        self._link.close()
        self._log.close()
        self._writer.close()
        if self._sending:
            release_freed_memory()

    def _take(self, sender: int, sequence: int) -> Envelope:
        envelope, self._payload, logged = self._inbox.take(sender, sequence)
        self._logged = max(self._logged, logged)
        return envelope

    def _wanted(self) -> bool:
        return not self._closed and self._round_wants_it()

    def _wait(self, done: Callable[[], object]) -> None:
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: done() or self._failure, _STALL_SECONDS):
                    if self._failure:
                        raise self._failure
                    return
            if not self._wanted():
                raise AbandonedError("The round was sealed while this stage waited for another.")
            with contextlib.suppress(TdmlError):  # so that the seat is not lost for another's delay
                self._remote.call(messages.REPORT_STALL, self._attempt, _STALL_SECONDS)

    def _start(self, loop: Callable[[], None]) -> None:
        def run() -> None:
            with contextlib.suppress(AbandonedError):
                loop()

        threading.Thread(target=run, daemon=True).start()

    def _send_all(self) -> None:
        while True:
            with self._queued:
                self._queued.wait_for(lambda: self._outbox or self._closed)
            if self._closed:
                return None
            message, ciphertext, logged = self._outbox[0]
            try:
                self._log.wait(logged)
                self._retry(partial(self._send, message, ciphertext))
            except TdmlError as error:
                return self._fail(error)
            with self._changed:
                self._outbox.popleft()
                self._outbox_bytes -= _size(ciphertext)
                if self._flushing:
                    self._changed.notify_all()

    def _retry(self, call: Callable[[], None]) -> None:
        """Whatever the server answers, until the round no longer wants it."""

        def warn(error: Exception) -> None:
            _log.warning("Job %d: a message cannot be sent yet: %s", self._context.job, error)

        def is_over(error: Exception) -> bool:
            return isinstance(error, AbandonedError) or not self._wanted()

        with contextlib.suppress(TdmlError):
            return call()
        try:
            retry(call, on=TdmlError, stop_if=is_over, max_pause_seconds=_STALL_SECONDS, warn=warn)
        except TdmlError as error:
            raise AbandonedError(str(error)) from error

    def _send(self, message: Message, ciphertext: Sequence[bytes]) -> None:
        self._link.send(message, ciphertext)

    def _fail(self, error: TdmlError) -> None:
        """After a lost blob the round is run again, which writes it afresh."""
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()


def _size(pieces: Sequence[bytes]) -> int:
    return sum(map(len, pieces))
