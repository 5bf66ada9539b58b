"""The owner's stream to one replica. It signs each batch, and checks each answer."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from tdml.core import FormatError, TdmlError, digest_of
from tdml.core.tensors import unpack
from tdml.core.text import printable
from tdml.protocol.commitment import Domain
from tdml.rpc import Duplex, PeerUnreachableError
from tdml.services.serving import BatchFrame, Sample
from tdml.serving.answers import Replica, Request, SignedRequest
from tdml.serving.signature import Signature
from tdml.storage.vault import Vault
from tdml.wallet import Address, Wallet
from tdml_client.serving.answer_log import AnswerLog
from tdml_client.serving.backend import Backends, Batch, GraphError, ReplicaError, Reply
from tdml_client.serving.health import ReplicaHealth
from tdml_client.serving.pipeline_account import PipelineAccount
from tdml_client.serving.sampling import Drawn, Sampler

Stream = Duplex[BatchFrame, BatchFrame]

PING_SECONDS = 1.0
"""After so long without a batch, a ping carries the acknowledgement."""
SILENCE_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 2**20
_RETRY_SECONDS = 0.1
_NOTHING = digest_of(b"")


@dataclass(frozen=True, kw_only=True)
class Owner:
    """What all the links of one service share."""

    job: int
    domain: Domain
    wallet: Wallet
    vault: Vault
    """Its key encrypts the batches."""
    signature: Signature
    numbers: Iterator[int]
    answer_seconds: float
    """A replica that holds a batch for longer is cut off."""
    dial: Callable[[Address], Stream]
    backends: Backends

    def ping(self, pipeline: int, accepted_rows: int) -> SignedRequest:
        request = Request(self.job, pipeline, 0, 0, _NOTHING, accepted_rows)
        return request.sign(self.domain, self.wallet)


@dataclass(eq=False, slots=True)
class _Call:
    number: int
    batch: Batch
    outcome: asyncio.Future[Reply]
    since: float = field(default_factory=time.monotonic)
    request: SignedRequest | None = None
    """Once it has been signed."""

    def resolve(self, outcome: Reply | TdmlError) -> None:
        with suppress(RuntimeError):  # the gateway's loop has closed
            self.outcome.get_loop().call_soon_threadsafe(self._set, outcome)

    def _set(self, outcome: Reply | TdmlError) -> None:
        if self.outcome.cancelled():
            return
        if isinstance(outcome, Reply):
            self.outcome.set_result(outcome)
        else:
            self.outcome.set_exception(outcome)


class _FalseAnswerError(ReplicaError):
    """No honest replica sends this, whatever befalls its machines."""


class ReplicaLink:
    """A `Backend`, which is among the gateway's for as long as pings come back through it.

    One thread signs and sends, and another receives and checks, so the gateway's loop never waits.
    A batch whose caller has gone is still checked, acknowledged and open to audit.
    """

    def __init__(
        self,
        owner: Owner,
        replica: Replica,
        limit_bytes: int,
        account: PipelineAccount,
        sampler: Sampler,
        log: AnswerLog,
    ) -> None:
        self.replica, self.sampler, self.health = replica, sampler, ReplicaHealth()
        self.name, self.stages = f"replica-{replica.pipeline}", len(replica.trainers)
        self._owner, self._limit_bytes, self._account, self._log = owner, limit_bytes, account, log
        # A ping can wait behind a whole batch at each hop.
        queued_seconds = limit_bytes * (self.stages + 1) / _SLOWEST_BYTES_PER_SECOND
        self._silence_seconds = SILENCE_SECONDS + queued_seconds
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._calls: dict[int, _Call] = {}
        self._stream: Stream | None = None
        self._unsent = queue.SimpleQueue[_Call | None]()
        self.ready = self._retired = False

    @property
    def idle(self) -> bool:
        return not self._calls

    def start(self) -> None:
        threading.Thread(target=self._keep_up, name="tdml-replica-link", daemon=True).start()

    def retire(self) -> None:
        """Take no more batches. Those in flight go on."""
        with self._lock:
            self._retired = True
            self._set_ready(ready=False)

    def close(self) -> None:
        """Once it returns, no further answer is passed on, logged or acknowledged."""
        self._closed.set()
        self.retire()
        self._drop("it has left the service")
        self.sampler.end_window()
        self._log.close()

    async def infer(self, batch: Batch) -> Reply:
        call = _Call(next(self._owner.numbers), batch, asyncio.get_running_loop().create_future())
        with self._lock:
            if not self.ready:
                raise ReplicaError(f"{self.name} is not connected.")
            self._account.reserve(batch.rows)
            self._calls[call.number] = call
            self._unsent.put(call)
        return await call.outcome

    def _keep_up(self) -> None:
        while not self._closed.is_set() and not self._retired:
            try:
                with self._owner.dial(self.replica.server) as stream:
                    self._receive(stream)
            except TdmlError as error:
                why = printable(str(error))
                self.health.note_down(why)
                self._drop(why)
                if isinstance(error, _FalseAnswerError):
                    self.health.note_false(why)
                    return
            except Exception:
                self._drop("the link to it has failed")
                self.health.note_down("The link to it has failed.")
                raise
            self._closed.wait(_RETRY_SECONDS)

    def _receive(self, stream: Stream) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._stream, self._unsent = stream, queue.SimpleQueue()
        arguments = stream, self._unsent
        threading.Thread(
            target=self._send, args=arguments, name="tdml-batches", daemon=True
        ).start()
        while True:
            frame, payload = stream.receive(
                limit_bytes=self._limit_bytes, timeout=self._silence_seconds
            )
            if not frame.request.request.rows:
                self._take_ping(frame)
            elif (call := self._calls.get(frame.request.request.number)) and call.request:
                self._take_answer(call, call.request, frame, payload)
            oldest = self._oldest()
            if oldest and time.monotonic() - oldest.since > self._owner.answer_seconds:
                self.health.note_stall(oldest.since)
                raise PeerUnreachableError("It has left a batch unanswered.")

    def _oldest(self) -> _Call | None:
        with self._lock:
            return next(iter(self._calls.values()), None)

    def _send(self, stream: Stream, unsent: queue.SimpleQueue[_Call | None]) -> None:
        owner, pipeline, seconds = self._owner, self.replica.pipeline, 0.0
        with stream, suppress(TdmlError):
            while True:
                try:
                    call = unsent.get(timeout=seconds)
                except queue.Empty:
                    stream.send(BatchFrame(owner.ping(pipeline, self._account.accepted_rows)))
                else:
                    if call is None:
                        return
                    stream.send(*self._frame_of(call))
                seconds = PING_SECONDS if self.ready else _RETRY_SECONDS

    def _frame_of(self, call: _Call) -> tuple[BatchFrame, list[bytes]]:
        owner, batch = self._owner, call.batch
        digest, ciphertext = digest_of(batch.payload), owner.vault.encrypt([batch.payload])
        place = owner.job, self.replica.pipeline, call.number
        request = Request(*place, batch.rows, digest, self._account.accepted_rows)
        call.request = request.sign(owner.domain, owner.wallet)
        return BatchFrame(call.request), ciphertext

    def _take_ping(self, frame: BatchFrame) -> None:
        if frame.refusal:
            self.health.note_down(printable(frame.refusal))
        else:
            self.health.note_up()
        with self._lock:
            self._set_ready(ready=not frame.refusal and not self._retired)

    def _take_answer(
        self, call: _Call, signed: SignedRequest, frame: BatchFrame, payload: bytearray
    ) -> None:
        if flaw := self.replica.flaw_in(frame.answers, signed.request, self._owner.domain):
            raise _FalseAnswerError(f"Its answer does not check out: {flaw}.")
        drawn = Drawn(self.replica, Sample(signed, frame.answers), call.batch.payload)
        try:
            outcome = self._outcome_of(frame, payload, signed.request.rows)
        except _FalseAnswerError:
            if frame.answers:  # one of them may be the cause, and would convict its stage
                self.sampler.offer(drawn, suspect=True)
            raise
        answered = not isinstance(outcome, ReplicaError)
        with self._lock:
            if call.number not in self._calls:  # the link was closed meanwhile
                return
            self._account.settle(signed.request.rows, answered=answered)
            if frame.answers:
                self.sampler.offer(drawn, suspect=not isinstance(outcome, Reply))
            if answered:
                self._log.note(call.number, call.batch.request_ids)
            del self._calls[call.number]
        call.resolve(outcome)
        if answered:
            self.health.note_answer()
        else:
            self.health.note_failure(printable(frame.refusal))

    def _outcome_of(
        self, frame: BatchFrame, payload: bytearray, rows: int
    ) -> Reply | GraphError | ReplicaError:
        """For a frame whose answers are known to be signed, and to follow from one another."""
        if frame.refusal:
            return ReplicaError(f"{self.name} refused the batch: {printable(frame.refusal)}.")
        if frame.answers and frame.answers[-1].answer.output is None:
            return GraphError(
                "The model raises an error on this input. Check the range of its values, "
                "such as that of token ids."
            )
        if len(frame.answers) < self.stages or not (digest := frame.answers[-1].answer.output):
            raise _FalseAnswerError("Its answer lacks a stage's signature.")
        try:
            packed = self._owner.vault.decrypt(digest, [payload])
            return Reply(unpack(packed, self._owner.signature.outputs_for(rows)), frame.answers)
        except FormatError as error:
            raise _FalseAnswerError(f"Its output does not check out. {error}") from None

    def _drop(self, why: str) -> None:
        """Close the stream, and fail all that is in flight."""
        with self._lock:
            self._set_ready(ready=False)
            stream, self._stream = self._stream, None
            calls, self._calls = self._calls, {}
            for call in calls.values():
                self._account.settle(call.batch.rows, answered=False)
        if stream:
            stream.close()
            self._unsent.put(None)
        for call in calls.values():
            call.resolve(ReplicaError(f"{self.name} is cut off: {why}"))
        if calls:
            self.health.note_failure(why)

    def _set_ready(self, *, ready: bool) -> None:
        """Under the lock, so that the gateway hears of changes in their order."""
        if ready != self.ready:
            self.ready, backends = ready, self._owner.backends
            (backends.add if ready else backends.remove)(self)
