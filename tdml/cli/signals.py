"""Ending a command in good order on `kill` or when its terminal closes, as on Ctrl-C."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_STOPS = ("SIGTERM", "SIGHUP", "SIGBREAK")
"""Each system has only some of them."""


class StopSignal(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextmanager
def stopping_like_ctrl_c() -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, or that has a handler, is left as it is."""
    pid, terminals = os.getpid(), [each for each in (1, 2) if os.isatty(each)]

    def stop(number: int, _frame: object) -> None:
        if os.getpid() != pid:  # a worker that a job file has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if signal.Signals(number).name == "SIGHUP":
            signal.signal(number, signal.SIG_IGN)  # the shell and the kernel each send one
            _discard_output(terminals)
        raise StopSignal(number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _STOPS if hasattr(signal, name)):
                if signal.getsignal(number) is signal.SIG_DFL:
                    restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _discard_output(descriptors: list[int]) -> None:
    """Writing to a terminal that has closed would raise, and cut the cleaning up short."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for each in descriptors:
        os.dup2(nowhere, each)
    os.close(nowhere)
