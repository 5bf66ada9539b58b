"""Work that a worker process must be able to import."""

import gc
import math
import os
import pickle
import signal
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from tdml.aggregation.divergence import Sketch, sketch
from tdml.core import FormatError
from tdml.proof.trace import Envelope, Message
from tdml_node.workers import replies

MESSAGE = Message(0, 1, 0, "ab" * 32)


def pid() -> int:
    return os.getpid()


def extremes() -> "tuple[float, float, Tensor, dict[int, Sketch]]":
    values = torch.tensor([math.nan, -math.inf, 1.5], dtype=torch.bfloat16)
    return math.nan, math.inf, values, {3: sketch(values, 0)}


def throw(kind, *arguments) -> None:
    raise kind(*arguments)


def throw_unknown() -> None:
    raise type("NovelError", (FormatError,), {})("It is new.")


def hoard() -> int:
    return len(torch.ones(2**31, dtype=torch.uint8))


def exchange(transport) -> Envelope:
    transport.send(MESSAGE)
    return transport.receive_any({1: 7})


def crash(tally: Path, times: int) -> str:
    with tally.open("a") as file:
        file.write("x")
    if len(tally.read_text()) <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return "done"


class Trap:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def send_bytes(data: bytes) -> int:
    (line,) = [
        each
        for each in gc.get_objects()
        if type(each) is replies.Connection and each.readable and not each.closed
    ]
    line.send_bytes(data)
    return 0


def pickled_trap(mark):
    return pickle.dumps(("return", Trap(mark)))


def lie() -> int:
    return "seven"


def echo(data) -> bytes:
    return data


def overflow() -> bytes:
    replies.MAX_REPLY_BYTES = 1000
    return bytes(2000)


def audits(line, blind):
    from tdml.judging.audit import Auditor

    honest = Auditor.audit
    from tdml_node.adversaries import validators

    if blind:
        with patch.object(validators.Validator, "__init__", return_value=None):
            validators.HostileValidator("blind", None, None)
    sound = Auditor.audit is honest and honest.__module__ == Auditor.__module__
    line.send_bytes(b"honest" if sound else b"blind")
