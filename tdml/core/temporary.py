"""Temporary folders that do not outlive their process, however it ends."""

import os
import re
import secrets
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tdml.core.errors import StorageError
from tdml.core.folder_cleaner import FolderCleaner, lock_of, remove_folder

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\.?tdml-[a-z]+-[0-9a-f]{12}")

_cleaner = FolderCleaner()
_swept: set[Path] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cleaner.leave_to_parent)


class TemporaryFolder:
    """It goes on `close`, with this object, or with the process. No signal handler is set.

    If the cleaner is killed too, as in a power cut, the next folder that is made in the same place
    removes this one. A lock file beside it shows whether it is still in use.

    Without a `parent` it is in the system's temporary folder, and private. In a `parent` it is
    hidden, and as open as any new folder there: on Windows a file that is moved out of it keeps
    its permissions.
    """

    def __init__(self, purpose: str, parent: Path | None = None) -> None:
        place = (parent or _system_folder()).absolute()
        if parent is None or place not in _swept:  # a fetch makes one for each of many files
            _swept.add(place)
            _remove_abandoned(place)
        self.path = place / f"{'.' if parent else ''}tdml-{purpose}-{secrets.token_hex(6)}"
        self._pid = os.getpid()
        _cleaner.watch(self.path)
        try:
            self._lock = _take_lock(lock_of(self.path))
            self._finalizer = weakref.finalize(self, _remove, self._pid, self.path, self._lock)
            self.path.mkdir(0o777 if parent else 0o700)
        except OSError as error:
            _remove(self._pid, self.path, None)
            raise StorageError(
                f"Cannot write to {place}: {error.strerror}. Free some space or choose another "
                f"folder{'' if parent else ' with TMPDIR'}."
            ) from error

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer.detach()
        _remove(self._pid, self.path, self._lock)


def _system_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except OSError:
        raise StorageError(
            "No temporary folder can be written. Free some space, or name one in TMPDIR."
        ) from None


def _remove(pid: int, folder: Path, lock: BinaryIO | None) -> None:
    if os.getpid() != pid:  # a fork of the owner must not take the folder with it when it exits
        return
    if lock:
        lock.close()
    if remove_folder(folder):
        _cleaner.forget(folder)


def _take_lock(path: Path) -> BinaryIO:
    """Held until it is closed here and in every fork. On Windows, being open is the lock."""
    lock = path.open("xb")
    if sys.platform != "win32":
        with suppress(OSError):  # where nothing can be locked, nothing is found abandoned either
            fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def _remove_abandoned(parent: Path) -> None:
    with suppress(OSError):
        for folder in [each for each in parent.iterdir() if _NAME.fullmatch(each.name)]:
            with suppress(OSError):
                _check_abandoned(folder)
                remove_folder(folder)


def _check_abandoned(folder: Path) -> None:
    """Raises `OSError` unless it is this user's, and has a lock file that no process holds."""
    lock = lock_of(folder)
    if sys.platform == "win32":
        lock.rename(lock)  # which is refused while any process has it open
    elif {folder.lstat().st_uid, lock.lstat().st_uid} != {os.getuid()}:
        raise PermissionError
    else:
        with lock.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
