"""Writes that either happen whole or not at all."""

import os
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tdml.core.digests import Bytes
from tdml.core.errors import StorageError
from tdml.core.retry import retry
from tdml.core.streams import split
from tdml.core.temporary import TemporaryFolder

_IN_USE_SECONDS = 3.0


def write_atomically(path: Path, pieces: Bytes | Iterable[Bytes], *, mode: int = 0o600) -> None:
    """Replace `path`, and return once the bytes and the name are both on the disk.

    If `pieces` raises, the old content stays.
    """
    with _explained(path):
        write_then_rename(path.parent, lambda: path, pieces, mode=mode)


def write_output(path: Path, pieces: Bytes | Iterable[Bytes], *, mode: int = 0o644) -> None:
    """The same in a folder of the user's, where no draft may stay if this process is killed."""
    with _explained(path):
        _make_folder(path.parent)
        with TemporaryFolder("draft", path.parent) as drafts:
            write_then_rename(drafts, lambda: path, pieces, mode=mode)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        way_out = "Free some space or choose another folder."
        if sys.platform == "win32" and isinstance(error, PermissionError):
            way_out = (
                "Windows cannot replace a file that is open or loaded. Close the program that "
                "uses it, or choose another folder."
            )
        raise StorageError(f"Cannot write {path}: {error.strerror}. {way_out}") from error


def write_then_rename(
    folder: Path,
    target: Callable[[], Path],
    pieces: Bytes | Iterable[Bytes],
    *,
    mode: int = 0o600,
    synced: bool = True,
) -> None:
    """Write a draft in `folder`, and only then ask `target` for its name. Raises `OSError`."""
    draft = folder / f".{secrets.token_hex(8)}.draft"
    try:
        _make_folder(folder)
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            file.writelines(split(pieces))
        if synced:
            sync_path(draft)
        move_file(draft, path := target())
        if synced:
            sync_path(path.parent)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def move_file(source: Path, target: Path) -> None:
    """Within one file system. Raises `OSError`."""
    _make_folder(target.parent)
    _once_closed(partial(source.replace, target))


def delete_file(path: Path) -> None:
    """If it is there. Raises `OSError`."""
    _once_closed(partial(path.unlink, missing_ok=True))


def _once_closed(change: Callable[[], object]) -> None:
    """Windows refuses while another thread reads the file, or a virus scanner does."""
    if sys.platform == "win32":
        retry(change, on=PermissionError, seconds=_IN_USE_SECONDS, pause_seconds=0.05)
    else:
        change()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_path(folder.parent)  # even for an unsynced write: a synced one may follow


def sync_path(path: Path) -> None:
    """Windows cannot open a folder, and flushes a file only if it is open for writing."""
    windows = sys.platform == "win32"
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
