"""A process that has paid for its imports once, and forks children on request.

`multiprocessing` has one too, but it starts a fresh interpreter for each parent. Here a forked
child can become a fork server in its turn, so a whole local network imports PyTorch once.
"""

import contextlib
import gc
import os
import pkgutil
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn, Protocol

import psutil
from msgspec import DecodeError, msgpack

from tdml.core import TdmlError

_INHERITED = re.compile(
    r"(PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|TMP|TEMP|LOCAL_RANK|MASTER_ADDR|MASTER_PORT)$"
    r"|TDML_BACKENDS$|XDG_CACHE_HOME$|NUMBA_"
    r"|(LC|LD|DYLD|GLIBC|MALLOC|GRPC|ATEN|G?OMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL)_|PYTHON|(PY)?TORCH"
    r"|(CUDA|CUBLAS|CUDNN|NVIDIA|HIP|HSA|ROCR|NCCL|GLOO|FI|UCX)_"
)
"""The variables that Python, PyTorch, numba and torchrun read. Any other may hold a secret."""
_FOR_S3 = re.compile(r"AWS_|SSL_CERT_|(?i:(HTTPS?|ALL|NO)_PROXY$)")
_STOPPED = "The fork server has stopped. Start the node again."


def require_fork(what: str) -> None:
    if not hasattr(os, "fork"):
        raise TdmlError(
            f"{what} cannot run on Windows, which cannot fork processes. Use WSL 2, Docker or a "
            "Linux machine: `tdml-node up` starts a test network there. The client works here, "
            "with that network's URL in `tdml submit --rpc-url` or `Client`."
        )


class Child:
    """A forked process, and a pipe to it that ends when it does."""

    def __init__(self, pid: int, connection: Connection) -> None:
        self.pid, self.connection = pid, connection
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)  # which never signals a stranger with a reused pid

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.send_signal(number)

    def stop(self, grace_seconds: float = 0) -> None:
        """Return once the process is gone: by itself within the grace, or else killed."""
        if self._process:
            with contextlib.suppress(psutil.TimeoutExpired):
                self._process.wait(grace_seconds)
            self.send_signal(signal.SIGKILL)
            self._process.wait()
        self.connection.close()


class Forks(Protocol):
    """Where workers come from: a fork server, on this machine or on another."""

    def start(self, target: str, *arguments: object) -> Child: ...


class ForkServer:
    """Its children are killed when it is closed, or when its owner dies."""

    def __init__(self, connection: Connection, pid: int, wait: Callable[[], object]) -> None:
        self._connection, self._pid, self._wait = connection, pid, wait
        self._used = False
        self._lock = threading.Lock()

    @staticmethod
    def fork() -> "ForkServer":
        """Fork this process. Do so before it has a thread, a channel, a key or a password."""
        ours, theirs = Pipe()
        if (pid := os.fork()) == 0:
            ours.close()
            _serve(theirs)
        theirs.close()
        return ForkServer(ours, pid, lambda: os.waitpid(pid, 0))

    @staticmethod
    def spawn(
        *preload: str,
        setup: Callable[[], object] = int,
        lazy: bool = False,
        s3: bool = False,
        environment: Mapping[str, str] = {},
    ) -> "ForkServer":
        """Start an interpreter that knows no secret of this one, out of reach of Ctrl-C.

        It calls `setup`, and loads each `module` or calls each `module:function` of `preload`: at
        once, or if `lazy` before its first child. With `s3` it has the store's credentials.
        `environment` is added to what it inherits.
        """
        ours, theirs = Pipe()
        kept = [n for n in os.environ if _INHERITED.match(n) or (s3 and _FOR_S3.match(n))]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={name: os.environ[name] for name in kept} | dict(environment),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            ours.send((preload, setup, lazy))
        return ForkServer(ours, process.pid, process.wait)

    def start(self, target: str, *arguments: object) -> Child:
        """Call `module:function` in a new child, with its pipe to the caller and the arguments."""
        child = self.fork_child(target)
        try:
            child.connection.send(arguments)
        except OSError as error:
            raise TdmlError(_STOPPED) from error
        return child

    def fork_child(self, target: str) -> Child:
        """As `start`, but the child waits for the tuple of its arguments on its pipe."""
        ours, theirs = Pipe()
        with self._lock, theirs:
            try:
                self._connection.send(target)
                send_handle(self._connection, theirs.fileno(), 0)
                self._used = True
                return Child(msgpack.decode(self._connection.recv_bytes(9), type=int), ours)
            except (EOFError, OSError, DecodeError) as error:
                raise TdmlError(_STOPPED) from error

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            if not self._used:  # it has no children to end, and may be deep in its imports
                os.kill(self._pid, signal.SIGKILL)
            self._wait()


def _serve(connection: Connection) -> NoReturn:
    children: set[int] = set()

    def reap(*_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                children.discard(pid)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, reap)
    gc.freeze()  # or each child's collector would copy every page that it looks at
    try:
        while True:
            target = connection.recv()
            pipe = Connection(recv_handle(connection))
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            if (pid := os.fork()) == 0:
                connection.close()
                _run_child(target, pipe)
            children.add(pid)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            pipe.close()
            connection.send_bytes(msgpack.encode(pid))
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        os._exit(0)


def _run_child(target: str, pipe: Connection) -> NoReturn:
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        pkgutil.resolve_name(target)(pipe, *pipe.recv())
        status = 0
    except (EOFError, BrokenPipeError):
        pass  # whoever asked for this child has gone
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    preload, setup, lazy = connection.recv()
    setup()
    connection.poll(None if lazy else 0)
    gc.disable()  # imports leave little garbage, and looking for it adds a third to their time
    for name in preload:
        if callable(found := pkgutil.resolve_name(name)):
            found()
    gc.enable()
    _serve(connection)
