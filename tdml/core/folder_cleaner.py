"""A process that removes its parent's temporary folders if the parent ends without doing so.

A library must leave its program's signal handlers alone, and no handler runs on SIGKILL. So the
cleaner waits for the end of a pipe, which comes however the parent ends. It runs this file as a
script, without site-packages, and may import only the standard library.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

LOCK_SUFFIX = ".lock"

_INHERITED = ("PATH", "SYSTEMROOT", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
"""What an interpreter may need to start. Any other variable may hold a secret."""
_QUIET_SECONDS = 1.0
_GIVE_UP_SECONDS = 30.0


def lock_of(folder: Path) -> Path:
    return folder.with_name(folder.name + LOCK_SUFFIX)


def remove_folder(folder: Path) -> bool:
    """Whether it is gone. Its lock file stays until it is, so that a later run tries again."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        return False
    with suppress(OSError):
        lock_of(folder).unlink()
    return True


class FolderCleaner:
    """The parent's side. The process runs only while there is a folder to watch."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may call `forget` at any time
        self._folders: set[Path] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def watch(self, folder: Path) -> None:
        with self._lock:
            self._folders.add(folder)
            # A frozen program's `sys.executable` is that program.
            if not self._process and sys.executable and not hasattr(sys, "frozen"):
                with suppress(OSError):  # the next run removes what this one leaves
                    self._process = _start()
            self._send(b"+", folder)

    def forget(self, folder: Path) -> None:
        with self._lock:
            self._folders.discard(folder)
            self._send(b"-", folder)
            if not self._folders and (process := self._process):
                self._process = None
                with process:
                    process.kill()

    def leave_to_parent(self) -> None:
        """In a forked child, whose copy of the pipe would hide the parent's end."""
        if process := self._process:
            process.returncode = 0  # it is not this process's to wait for
            if process.stdin:
                process.stdin.close()
        self._lock, self._folders, self._process = threading.RLock(), set(), None

    def _send(self, action: bytes, folder: Path) -> None:
        if self._process and self._process.stdin and self._process.poll() is None:
            with suppress(OSError):
                self._process.stdin.write(action + bytes(folder).hex().encode() + b"\n")


def _start() -> subprocess.Popen[bytes]:
    """Out of reach of the terminal's signals, and of a console window that is closed."""
    # On Windows a virtual environment's launcher would open a console for the real interpreter.
    python = getattr(sys, "_base_executable", None) or sys.executable
    return subprocess.Popen(
        [python, "-I", "-S", __file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=Path(python).anchor,
        env={name: os.environ[name] for name in _INHERITED if name in os.environ},
        start_new_session=True,
        creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
    )


def _serve() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # a service manager signals every process
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    folders: set[Path] = set()
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):  # part of a path would name a folder above
            folder = Path(os.fsdecode(bytes.fromhex(line[1:].decode())))
            (folders.add if line.startswith(b"+") else folders.discard)(folder)
    # The parent's other children end a moment after it, and may write until then.
    ended = seen = time.monotonic()
    while time.monotonic() < min(seen + _QUIET_SECONDS, ended + _GIVE_UP_SECONDS):
        for folder in folders:
            if os.path.lexists(folder):
                seen = time.monotonic()
            remove_folder(folder)
        time.sleep(0.05)


if __name__ == "__main__":
    _serve()
