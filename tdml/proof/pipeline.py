"""A whole pipeline in one process, for when its trainers cannot be asked."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from tdml.errors import TdmlError
from tdml.proof.recording import record_round
from tdml.proof.trace import Delivery, Envelope, Message, Numerics
from tdml.training.round import StageRound
from tdml.training.spec import Task


class _StalledError(TdmlError):
    pass


class _Exchange:
    """Passes messages between stages that take turns, since they share one random generator."""

    def __init__(self, seal: Callable[[Message], Envelope]) -> None:
        self.turn = threading.Condition()
        self.failed = False
        self.seal = seal
        self.envelopes: dict[tuple[int, int, int], Envelope] = {}


class _Pigeonhole:
    def __init__(self, exchange: _Exchange, stage: int) -> None:
        self._exchange, self._stage = exchange, stage

    def send(self, message: Message) -> None:
        key = message.sender, message.receiver, message.sequence
        self._exchange.envelopes[key] = self._exchange.seal(message)
        self._exchange.turn.notify_all()

    def receive(self, sender: int, sequence: int) -> Envelope:
        exchange, key = self._exchange, (sender, self._stage, sequence)
        exchange.turn.wait_for(lambda: exchange.failed or key in exchange.envelopes)
        if exchange.failed:
            raise _StalledError("Another stage of the pipeline failed.")
        return exchange.envelopes.pop(key)


def record_pipeline(
    stages: Sequence[StageRound],
    numerics: Sequence[Numerics],
    seal: Callable[[Message], Envelope] = lambda message: Envelope(message, b""),
) -> list[Delivery]:
    """Run every stage of a pipeline. Their tasks must share one `work` store."""
    exchange, threads = _Exchange(seal), torch.get_num_threads()
    failures: list[BaseException] = []

    def run(stage: int) -> Delivery:
        with exchange.turn:
            torch.set_num_threads(threads)  # OpenMP keeps this for each thread
            try:
                return record_round(stages[stage], numerics[stage], _Pigeonhole(exchange, stage))
            except BaseException as error:
                failures.append(error)
                exchange.failed = True
                exchange.turn.notify_all()
                raise

    with ThreadPoolExecutor(len(stages)) as pool:
        futures = [pool.submit(run, stage) for stage in range(len(stages))]
    if failures:
        raise failures[0]
    return [future.result() for future in futures]


def rerun_pipeline(tasks: Sequence[Task], numerics: Numerics, device: str) -> list[Delivery]:
    """What honest trainers would have delivered. It leaves their messages in the `work` store."""
    return record_pipeline([StageRound(task, device) for task in tasks], [numerics] * len(tasks))
