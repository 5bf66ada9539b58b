"""Writes that either happen whole or not at all."""

import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tdml.core.digests import Bytes
from tdml.core.errors import StorageError
from tdml.core.streams import split


def write_atomically(path: Path, pieces: Bytes | Iterable[Bytes], *, mode: int = 0o600) -> None:
    """Replace `path`, and return once the bytes and the name are both on the disk.

    If `pieces` raises, the old content stays.
    """
    try:
        write_then_rename(path.parent, lambda: path, pieces, mode=mode)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another folder."
        ) from error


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
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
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
    source.replace(target)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_path(folder.parent)  # even for an unsynced write: a synced one may follow


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
