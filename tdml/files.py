"""Writes that either happen whole or not at all."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from tdml.digests import Bytes
from tdml.errors import StorageError


def write_atomically(path: Path, pieces: Bytes | Iterable[Bytes], *, mode: int = 0o600) -> None:
    """Replace `path`, and return once the bytes and the name are both on the disk.

    If `pieces` raises, the old content stays.
    """
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines([pieces] if isinstance(pieces, Bytes) else pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        sync_path(path.parent)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another folder."
        ) from error
    finally:
        if draft.exists():
            draft.unlink()


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
