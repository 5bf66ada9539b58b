"""Work that a worker process must be able to import."""

import gc
import math
import os
import pickle
import resource
import signal
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from tdml.aggregation.divergence import Sketch, sketch
from tdml.arithmetic.portable import kernel
from tdml.arithmetic.portable.definition.sums import tree_sum
from tdml.core import FormatError
from tdml.proof.kept import kept_by
from tdml.proof.trace import Envelope, Message
from tdml_node.workers import cards, replies

MESSAGE = Message(0, 1, 0, "ab" * 32)


def pid() -> int:
    return os.getpid()


def calls_so_far() -> int:
    kept = kept_by(calls_so_far)
    kept["calls"] = kept.get("calls", 0) + 1
    return kept["calls"]


def extremes() -> "tuple[float, float, Tensor, dict[int, Sketch]]":
    values = torch.tensor([math.nan, -math.inf, 1.5], dtype=torch.bfloat16)
    return math.nan, math.inf, values, {3: sketch(values, 0)}


def throw(kind, *arguments) -> None:
    raise kind(*arguments)


def throw_unknown() -> None:
    raise type("NovelError", (FormatError,), {})("It is new.")


def hoard() -> int:
    return len(torch.ones(2**31, dtype=torch.uint8))


def exchange(pieces, transport) -> tuple[Envelope, bytearray | None]:
    transport.send(MESSAGE, pieces)
    return transport.receive_any({1: 7}), transport.take_payload()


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


def look_up(index: int) -> float:
    """On a card, an index out of range is a device-side assert."""
    return torch.ones(4, device="cuda")[torch.tensor([index], device="cuda")].item()


def convolve(spare_bytes: int | None) -> Tensor:
    """A convolution's gradient, with only so much of the card left for cuDNN's workspace."""
    torch.manual_seed(0)
    images, gradient = torch.randn(2, 64, 128, 32, 32).cuda()
    weight = torch.randn(128, 128, 3, 3).cuda().requires_grad_()
    if spare_bytes is not None:
        allowed_bytes = torch.cuda.memory_reserved() + images.nbytes + spare_bytes
        torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    torch.conv2d(images, weight, padding=1).backward(gradient)
    return weight.grad.cpu()


def spoil() -> None:
    cards.is_spoiled = lambda: True


def use_mock_card(fault: str | None) -> int:
    """The process's id. As on a real card, a fault lasts for the life of the process."""

    def dead(*_: object) -> None:
        raise RuntimeError("CUDA error: device-side assert triggered")

    if not torch.cuda.is_initialized():
        torch.cuda.is_initialized, torch.cuda.device_count = (lambda: True), (lambda: 1)
        torch.cuda.synchronize = torch.cuda.empty_cache = lambda: None
        torch.cuda.memory_stats = lambda _: {}
    if fault == "assert":
        torch.cuda.synchronize = dead
    if fault == "memory":
        torch.cuda.memory_stats = lambda _: {"num_ooms": 1}
    torch.cuda.synchronize()
    return os.getpid()


def allows_compiled(crash_if_so: bool) -> bool:
    if kernel._compiled_allowed and crash_if_so:
        os.kill(os.getpid(), signal.SIGKILL)
    return kernel._compiled_allowed


def fused_backends() -> tuple[int, int]:
    """How many a sum would use, and the worker's cap on its memory."""
    backends = [each.name for each in tree_sum.backends_on(torch.device("cpu"))]
    return backends.count("fused"), resource.getrlimit(resource.RLIMIT_DATA)[0]
