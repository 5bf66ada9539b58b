"""A stage's end of the stream of batches: it checks each one, computes, and signs its answer."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tdml.core import Bytes, Digest, FormatError, TdmlError, digest_of
from tdml.protocol.commitment import Domain
from tdml.rpc import Duplex
from tdml.services.serving import BatchFrame
from tdml.serving.answers import Answer, Request
from tdml.serving.limits import batches_in_flight
from tdml.storage.vault import Vault
from tdml.training.spec import Cuts
from tdml.wallet import Address, Wallet
from tdml_node.compute.serving.credit import Credit

Forward = Callable[[Request, Bytes], bytes | None]
"""The packed output for a packed input, or None if the graph fails on it."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StageSeat:
    """A stage's place in its replica, and what it needs to check and answer a batch."""

    job: int
    owner: Address
    pipeline: int
    trainers: tuple[Address | None, ...]
    cuts: Cuts
    stage: int
    numerics: Digest
    domain: Domain
    wallet: Wallet
    vault: Vault
    batch_rows: int
    limit_bytes: int


class _Admitted(NamedTuple):
    frame: BatchFrame
    digest: Digest
    packed: bytearray


class StageStream:
    """One thread reads and checks while another computes, so a ping never waits for a batch."""

    def __init__(
        self,
        duplex: Duplex[BatchFrame, BatchFrame],
        seat: StageSeat,
        credit: Credit,
        forward: Forward,
    ) -> None:
        self._duplex, self._seat, self._credit, self._forward = duplex, seat, credit, forward
        self._stages = len(seat.trainers)
        self._waiting = queue.SimpleQueue[_Admitted | None]()

    def serve(self) -> None:
        """Until the stream is cut or closed, which it raises."""
        computing = threading.Thread(target=self._compute, name="tdml-stage", daemon=True)
        computing.start()
        try:
            while True:
                frame, payload = self._duplex.receive(limit_bytes=self._seat.limit_bytes)
                if why := self._admit(frame, payload):
                    self._duplex.send(self._refusal(frame, why))
        finally:
            self._duplex.close()
            self._waiting.put(None)
            computing.join()

    def _admit(self, frame: BatchFrame, payload: bytearray) -> str | None:
        """Pass a ping on, or queue a batch. Otherwise, say why not."""
        seat, request = self._seat, frame.request.request
        if not frame.request.is_from(seat.owner, seat.job, seat.pipeline, seat.domain):
            return "was sent a request that the owner did not sign for this replica"
        self._credit.note(frame.request)
        if not request.rows:
            if not self._credit.in_window:
                return "is not in an open window"
            self._duplex.send(BatchFrame(frame.request, seat.stage + 1))
            return None
        if request.rows > seat.batch_rows:
            return f"takes at most {seat.batch_rows} rows in a batch"
        if self._waiting.qsize() >= batches_in_flight(self._stages):
            return "is busy"
        if (digest := self._input_of(frame)) is None:
            return "was sent no signed output of the stage before"
        try:
            packed = seat.vault.decrypt(digest, [payload])
        except FormatError:
            return "was sent a payload that is not the one that was signed"
        if not (why := self._credit.take(request.rows)):
            self._waiting.put(_Admitted(frame, digest, packed))
        return why

    def _input_of(self, frame: BatchFrame) -> Digest | None:
        """Only the answer before its own is checked. The owner checks the whole chain."""
        seat, request = self._seat, frame.request.request
        if len(frame.answers) != seat.stage:
            return None
        if not frame.answers:
            return request.input
        signed, before = frame.answers[-1], seat.stage - 1
        said = signed.answer
        due = request.job, request.number, request.rows, seat.cuts, before
        fits = (said.job, said.number, said.rows, said.cuts, said.stage) == due
        sound = fits and signed.signer(seat.domain) == seat.trainers[before]
        return said.output if sound else None

    def _compute(self) -> None:
        try:
            while item := self._waiting.get():
                if self._duplex.closed:
                    self._credit.give_back(item.frame.request.request.rows)
                    continue
                with suppress(TdmlError):  # the stream is cut, as the reader finds too
                    self._duplex.send(*self._answer(*item))
        finally:
            self._duplex.close()

    def _answer(
        self, frame: BatchFrame, digest: Digest, packed: bytearray
    ) -> tuple[BatchFrame, list[bytes]]:
        seat, request = self._seat, frame.request.request
        try:
            output = self._forward(request, packed)
        except TdmlError as error:
            self._credit.give_back(request.rows)
            if isinstance(error, FormatError):
                return self._refusal(frame, "was sent tensors that are not its input"), []
            _log.warning("Job %d: cannot answer a batch: %s", seat.job, error)
            return self._refusal(frame, "has a fault on its machine"), []
        place = request.job, request.number, request.rows, seat.cuts, seat.stage
        answer = Answer(
            *place, seat.numerics, digest, None if output is None else digest_of(output)
        )
        answers = (*frame.answers, answer.sign(seat.domain, seat.wallet))
        if output is None:
            return BatchFrame(frame.request, self._stages, answers), []
        return BatchFrame(frame.request, seat.stage + 1, answers), seat.vault.encrypt([output])

    def _refusal(self, frame: BatchFrame, why: str) -> BatchFrame:
        refusal = f"stage {self._seat.stage} {why}"
        return BatchFrame(frame.request, self._stages, frame.answers, refusal)
