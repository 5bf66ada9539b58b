"""Cuts waiting requests into batches, and gives each request its rows of the replies.

All of it runs on the gateway's event loop.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from tdml.core.tensors import pack
from tdml.serving.answers import SignedAnswer
from tdml.serving.signature import Signature
from tdml_client.serving.backend import Batch, Reply
from tdml_client.serving.errors import OverloadError, RequestError, ServingError, UnavailableError
from tdml_client.serving.raw_tensors import Columns, RawTensor


class Part(NamedTuple):
    """The rows of a request that one batch held."""

    first_in_request: int
    first_in_batch: int
    rows: int
    replica: str
    answers: tuple[SignedAnswer, ...]
    batch_outputs: Columns


@dataclass(frozen=True, slots=True)
class Prediction:
    id: str
    parts: list[Part]
    """In the order of the request's rows."""

    def output(self, name: str) -> RawTensor:
        return RawTensor.join(
            [part.batch_outputs[name].cut(part.first_in_batch, part.rows) for part in self.parts]
        )


class OpenRequest:
    """It fails once none of its rows has been answered for `timeout_seconds`.

    Cancel `result` to withdraw it. Rows that have not been sent then never are.
    """

    def __init__(
        self, id: str | None, columns: Columns, timeout_seconds: float, *, waits: bool = False
    ) -> None:
        self.id, self.columns = id or secrets.token_hex(16), columns
        self.rows = next(iter(columns.values())).rows
        self.batched_rows = 0
        self.waits = waits
        """Whether it waits out an overload, and is not refused."""
        self._parts: list[Part] = []
        self._unanswered_rows = self.rows
        self._timeout_seconds = timeout_seconds
        self._loop = asyncio.get_running_loop()
        self.result: asyncio.Future[Prediction] = self._loop.create_future()
        self._timer = self._loop.call_later(timeout_seconds, self._expire)

    def stop_timer(self) -> None:
        self._timer.cancel()

    def answer(self, part: Part) -> None:
        if self.result.done():
            return
        self._parts.append(part)
        self._unanswered_rows -= part.rows
        if not self._unanswered_rows:
            self._parts.sort(key=lambda part: part.first_in_request)
            self.result.set_result(Prediction(self.id, self._parts))
            return
        self.waits = True  # or what has been paid for would be thrown away
        self._timer.cancel()
        self._timer = self._loop.call_later(self._timeout_seconds, self._expire)

    def fail(self, error: ServingError) -> None:
        if not self.result.done():
            self.result.set_exception(error)

    def refuse(self, error: OverloadError) -> None:
        if not self.waits or error.retry_seconds > self._timeout_seconds:
            self.fail(type(error)(str(error), error.retry_seconds))

    def _expire(self) -> None:
        self.fail(UnavailableError(f"No replica answered within {self._timeout_seconds:g} s."))


class _Piece(NamedTuple):
    request: OpenRequest
    first: int
    rows: int


class OpenBatch:
    """A batch, with the requests that wait for it."""

    def __init__(self, pieces: list[_Piece], signature: Signature) -> None:
        self._pieces, self._signature = pieces, signature
        self._ended = False
        columns = {
            name: RawTensor.join([r.columns[name].cut(first, rows) for r, first, rows in pieces])
            for name in signature.inputs
        }
        self.batch = Batch(
            sum(piece.rows for piece in pieces),
            b"".join(pack({name: raw.tensor() for name, raw in columns.items()})),
            tuple(dict.fromkeys(piece.request.id for piece in pieces)),
        )

    @property
    def wanted(self) -> bool:
        return not self._ended and not all(each.request.result.done() for each in self._pieces)

    @property
    def shared(self) -> bool:
        """Whether it holds rows of several requests."""
        return len(self._pieces) > 1

    def answer(self, replica: str, reply: Reply) -> None:
        specs = self._signature.outputs
        outputs = {name: RawTensor.of(reply.outputs[name], row) for name, row in specs.items()}
        self._ended, offset = True, 0
        for request, first, rows in self._pieces:
            request.answer(Part(first, offset, rows, replica, reply.answers, outputs))
            offset += rows

    def split(self) -> list["OpenBatch"]:
        """Hand its requests over to two batches, to find the one that the model fails on."""
        self._ended = True
        pieces = [piece for piece in self._pieces if not piece.request.result.done()]
        halves = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        return [OpenBatch(half, self._signature) for half in halves if half]

    def reject(self) -> None:
        """The model fails on its one request."""
        ((request, first, rows),) = self._pieces
        where = f", in rows {first} to {first + rows - 1}" * (rows < request.rows)
        names = " or ".join(map(repr, self._signature.inputs))
        request.fail(
            RequestError(
                f"The model raises an error on the values of the input {names}{where}. "
                "Look for one that it cannot take, such as an index beyond an embedding."
            )
        )

    def refuse(self, error: OverloadError) -> None:
        for piece in self._pieces:
            piece.request.refuse(error)


class RequestQueue:
    """First come, first served, but that a request larger than a batch takes turns with the rest.

    Only such a request is ever cut.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._waiting: deque[OpenRequest] = deque()
        self.rows_ahead = 0
        """How many rows would be sent before those of a new request."""

    def __len__(self) -> int:
        return len(self._waiting)

    def put(self, request: OpenRequest) -> None:
        self._waiting.append(request)
        self.rows_ahead += self._next_rows(request)

    def withdraw(self, request: OpenRequest) -> None:
        if request.batched_rows < request.rows:
            with contextlib.suppress(ValueError):  # `take` has dropped it
                self._waiting.remove(request)
                self.rows_ahead -= self._next_rows(request)

    def take(self, enough_rows: int) -> OpenBatch | None:
        """Requests in their order, until it has enough rows or the next would not fit."""
        pieces, room = [], self._signature.batch_rows
        while self._waiting and enough_rows > 0:
            if (rows := self._next_rows(self._waiting[0])) > room:
                break
            request = self._waiting.popleft()
            self.rows_ahead -= rows
            if not request.result.done():
                pieces.append(_Piece(request, request.batched_rows, rows))
                request.batched_rows += rows
                room, enough_rows = room - rows, enough_rows - rows
                if request.batched_rows < request.rows:
                    self.put(request)
        return OpenBatch(pieces, self._signature) if pieces else None

    def refuse(self, error: OverloadError) -> None:
        for request in self._waiting:
            request.refuse(error)

    def _next_rows(self, request: OpenRequest) -> int:
        return min(request.rows - request.batched_rows, self._signature.batch_rows)
