"""A trainer's messages to and from other stages, through its server. They move as it computes."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tdml.core import AbandonedError, Bytes, FormatError, MissingBlobError, TdmlError
from tdml.core.retry import retry
from tdml.judging.context import RoundContext
from tdml.proof.recording import StageTransport
from tdml.proof.trace import Envelope, Message
from tdml.protocol.state import Seat
from tdml.rpc.errors import retry_while
from tdml.services import messages
from tdml.services.job_vaults import work_name
from tdml.storage.records import read_record, write_record
from tdml_node.compute.relay_link import RelayLink
from tdml_node.runtime.provider import ProviderNode

_READ_AHEAD = 8
_STALL_SECONDS = 1.0
_PROGRESS_SECONDS = 2.0

_log = logging.getLogger(__name__)


class RelayTransport(StageTransport):
    """What arrives is checked and stored before it is used.

    A restarted trainer therefore runs on the same inputs, and cannot be made to sign two different
    messages with one sequence number.
    """

    def __init__(
        self, node: ProviderNode, context: RoundContext, seat: Seat, wanted: Callable[[], bool]
    ) -> None:
        self._node, self._context, self._seat, self._round_wants_it = node, context, seat, wanted
        self._remote = node.remote(node.job(context.job))
        self._attempt = messages.AttemptId.of(context.job, context.attempt)
        self._rank, self._peers = context.rank(seat), context.peers(seat)
        self._vault = self._remote.vaults[work_name(context.attempt)]
        self._link = RelayLink(node, context, seat, self._wanted, self._note_loss)
        self._loss: MissingBlobError | None = None
        self._changed = threading.Condition()
        self._outbox: deque[Message] = deque()
        self._inbox: dict[tuple[int, int], Envelope] = {}
        self._used: dict[int, int] = {}
        self._sending = self._closed = False
        self._progress_due = time.monotonic() + _PROGRESS_SECONDS

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
        with self._changed:
            self._outbox.append(message)
            self._changed.notify_all()
        if not self._sending:
            self._sending = True
            self._start(self._send_all)

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        (key,) = sequences.items()  # a stage always knows whose turn it is
        self._expect(*key)
        self._wait(lambda: key in self._inbox)
        return self._inbox.pop(key)

    def note_progress(self, segments: int) -> None:
        def report() -> None:
            progress = messages.SegmentsDone(self._attempt, segments)
            with contextlib.suppress(TdmlError):
                self._remote.call(messages.REPORT_PROGRESS, progress, _PROGRESS_SECONDS)

        if self._context.spec.execution_version > 1 and time.monotonic() >= self._progress_due:
            self._progress_due = time.monotonic() + _PROGRESS_SECONDS
            self._start(report)

    def _expect(self, sender: int, sequence: int) -> None:
        with self._changed:
            if sender not in self._used:
                self._start(partial(self._receive_all, sender))
            self._used[sender] = sequence
            self._changed.notify_all()

    def flush(self) -> None:
        self._wait(lambda: not self._outbox)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _wanted(self) -> bool:
        return not self._closed and self._round_wants_it()

    def _wait(self, done: Callable[[], bool]) -> None:
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: done() or self._loss, _STALL_SECONDS):
                    if self._loss:
                        raise self._loss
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
            with self._changed:
                self._changed.wait_for(lambda: self._outbox or self._closed)
            if self._closed:
                return
            self._retry(partial(self._send, self._outbox[0]))
            with self._changed:
                self._outbox.popleft()
                self._changed.notify_all()

    def _receive_all(self, sender: int) -> None:
        sequence = 0
        while not self._closed:
            self._retry(partial(self._receive, sender, sequence))
            sequence += 1
            with self._changed:
                while not self._closed and sequence > self._used[sender] + _READ_AHEAD:
                    self._changed.wait()

    def _retry(self, call: Callable[[], None]) -> None:
        """Whatever the server answers, until the round no longer wants it."""

        def warn(error: Exception) -> None:
            _log.warning("Job %d: the server's relay fails: %s", self._context.job, error)

        retry(
            partial(retry_while, call, self._wanted),
            on=TdmlError,
            stop_if=lambda error: isinstance(error, AbandonedError),
            pause_seconds=_STALL_SECONDS,
            warn=warn,
        )

    def _send(self, message: Message) -> None:
        if self._worth_sending(message.receiver):
            self._link.send(message)

    def _receive(self, sender: int, sequence: int) -> None:
        envelope = self._take_in(sender, sequence)
        with self._changed:
            self._inbox[sender, sequence] = envelope
            self._changed.notify_all()

    def _take_in(self, sender: int, sequence: int) -> Envelope:
        name, store = f"inbox-{sender}-{sequence}", self._vault.store
        stored = read_record(store, name, Envelope)
        if stored and stored.message.payload in self._vault:
            return stored
        if stored:
            self._link.note_damaged(sender, sequence)
        envelope = self._link.fetch(sender, sequence, self._vault)
        if stored is None:
            write_record(store, name, envelope)
        elif envelope.message != stored.message:
            raise FormatError(f"Stage {sender} has signed two messages with one number.")
        return stored or envelope

    def _note_loss(self, error: MissingBlobError) -> None:
        """The round must be run again, which writes the message afresh."""
        with self._changed:
            self._loss = error
            self._changed.notify_all()

    def _worth_sending(self, receiver: int) -> bool:
        return True
