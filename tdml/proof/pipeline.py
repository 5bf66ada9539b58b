"""A whole pipeline in one process, for when its trainers cannot be asked."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from tdml.core import Bytes, TdmlError
from tdml.core.blobs import DiscardedBlobs
from tdml.modes import work_for
from tdml.proof.recording import StageTransport, record_round
from tdml.proof.trace import SILENCE, Delivery, Envelope, Message, Numerics
from tdml.training.spec import Task
from tdml.training.work import Work


class _StalledError(TdmlError):
    pass


class _DivergedError(Exception):
    pass


class _Exchange:
    """Passes messages between stages that take turns, since they share one random generator."""

    def __init__(self, sign: Callable[[Message], Envelope], stages: set[int]) -> None:
        self.stages, self.running = stages, set(stages)
        self.waiting: dict[int, Callable[[], object]] = {}
        self.turn = threading.Condition()
        self.failed = False
        self.sign = sign
        self.envelopes: dict[tuple[int, int, int], Envelope] = {}
        self.payloads: dict[Message, bytearray] = {}
        """Those on their way, if they are not stored."""

    def stuck(self) -> bool:
        idle = self.running <= set(self.waiting)
        return self.failed or (idle and not any(ready() for ready in self.waiting.values()))


class _InProcessTransport(StageTransport):
    def __init__(
        self, exchange: _Exchange, stage: int, heard: Sequence[Envelope] | None, stored: bool
    ) -> None:
        self.max_payload_bytes = 0 if stored else sys.maxsize
        self._payload: bytearray | None = None
        self._exchange, self._stage = exchange, stage
        self._script = None if heard is None else iter(heard)

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
        key = message.sender, message.receiver, message.sequence
        self._exchange.envelopes[key] = self._exchange.sign(message)
        if payload:
            self._exchange.payloads[message] = bytearray().join(payload)
        self._exchange.turn.notify_all()

    def take_payload(self) -> bytearray | None:
        payload, self._payload = self._payload, None
        return payload

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        exchange = self._exchange
        if self._script is not None:
            if (due := next(self._script, None)) is None:
                raise _StalledError("A stage wants more messages than its trace lists.")
            if due.message.payload == SILENCE or due.message.sender not in exchange.stages:
                return due
            sequences = {due.message.sender: due.message.sequence}
        keys = [(sender, self._stage, sequence) for sender, sequence in sequences.items()]
        exchange.waiting[self._stage] = lambda: any(key in exchange.envelopes for key in keys)
        exchange.turn.wait_for(lambda: exchange.waiting[self._stage]() or exchange.stuck())
        del exchange.waiting[self._stage]
        for key in keys:
            if key in exchange.envelopes and not exchange.failed:
                envelope = exchange.envelopes.pop(key)
                self._payload = exchange.payloads.pop(envelope.message, None)
                return envelope
        raise _StalledError("Another stage of the pipeline failed, or never sent its message.")


def record_pipeline(
    stages: Sequence[Work],
    numerics: Sequence[Numerics],
    sign: Callable[[Message], Envelope] = lambda message: Envelope(message, b""),
    scripts: Sequence[Sequence[Envelope]] | None = None,
    threads: Sequence[int] = (),
    *,
    store_messages: bool = True,
) -> list[Delivery]:
    """Run every stage of a pipeline. Their tasks must share one `artifacts` store.

    With `scripts`, each hears its messages in the order given, and those from a peer that is
    not here must be in the store already. With `threads`, each computes on so many.
    """
    numbers = [work.task.assignment.stage for work in stages]
    exchange, usual = _Exchange(sign, set(numbers)), torch.get_num_threads()
    failures: list[BaseException] = []

    def run(stage: int) -> Delivery:
        with exchange.turn:
            # OpenMP keeps a count for each thread, and takes the latest one set at its first use.
            torch.get_num_threads()
            torch.set_num_threads(threads[stage] if threads else usual)
            try:
                transport = _InProcessTransport(
                    exchange, numbers[stage], scripts[stage] if scripts else None, store_messages
                )
                return record_round(stages[stage], numerics[stage], transport)
            except BaseException as error:
                failures.append(error)
                exchange.failed = True
                raise
            finally:
                exchange.running.discard(numbers[stage])
                exchange.turn.notify_all()

    with ThreadPoolExecutor(len(stages)) as pool:
        futures = [pool.submit(run, stage) for stage in range(len(stages))]
    torch.set_num_threads(usual)
    if failures:
        raise failures[0]
    return [future.result() for future in futures]


def rerun_pipeline(
    tasks: Sequence[Task],
    numerics: Numerics,
    device: str,
    claims: Sequence[Delivery] = (),
    threads: Sequence[int] = (),
) -> list[Delivery]:
    """What honest seats would have delivered. It leaves their messages in the `artifacts` store.

    Where the order of arrival matters, `claims` are the seats' own deliveries, which give it.
    `threads` are each stage's, where they differ from those of `numerics`.
    """
    scripts = [[each for leaf in claim.leaves for each in leaf.received] for claim in claims]
    stages = [work_for(task, device) for task in tasks]
    return record_pipeline(stages, [numerics] * len(tasks), scripts=scripts, threads=threads)


def replay_pipeline(
    tasks: Sequence[Task], claims: Sequence[Delivery], device: str, threads: Sequence[int]
) -> bool:
    """Whether a pipeline's traces are those of honest seats. It stores only the ending states.

    It stops at the first message that they do not list.
    """
    received = {envelope.message: envelope for claim in claims for envelope in claim.received}

    def as_signed(message: Message) -> Envelope:
        if message not in received:
            raise _DivergedError
        return received[message]

    stages = [work_for(replace(task, artifacts=DiscardedBlobs()), device) for task in tasks]
    numerics = [claim.numerics for claim in claims]
    try:
        honest = record_pipeline(stages, numerics, as_signed, threads=threads, store_messages=False)
    except _DivergedError:
        return False
    return honest == list(claims)
