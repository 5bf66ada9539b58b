"""A store in a folder."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Self

from tdml.core import Bytes, DamagedFileError, StorageError
from tdml.core.files import delete_file, move_file, sync_path, write_then_rename
from tdml.core.streams import PIECE_BYTES
from tdml.storage.store import Name, Store, checked_name, missing

_UNREADABLE = (errno.EIO, errno.EACCES, errno.EPERM, errno.EISDIR, errno.EBADMSG)
"""Faults of one file, unlike a lack of memory or descriptors, so another copy may be sound."""


@dataclass(frozen=True)
class FolderStore:
    """With `synced`, a write survives a power cut once it returns; without, only a crash."""

    path: Path
    _: KW_ONLY
    synced: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).expanduser().absolute())

    def __str__(self) -> str:
        return str(self.path)

    def write(self, name: Name, pieces: Bytes | Iterable[Bytes]) -> None:
        with self._errors("write to"):
            write_then_rename(self.path, lambda: self._path_of(name), pieces, synced=self.synced)

    def read(self, name: str, offset: int = 0) -> Iterator[bytes]:
        with self._errors("read", name), self._path_of(name).open("rb", 0) as file:
            file.seek(offset)
            while piece := file.read(PIECE_BYTES):
                yield piece

    def size(self, name: str) -> int:
        with self._errors("read", name):
            return self._path_of(name).stat().st_size

    def exists(self, name: str) -> bool:
        with self._errors("read"):
            return self._path_of(name).is_file()

    def move(self, name: str, target: Store) -> None:
        if not isinstance(target, FolderStore):
            raise TypeError(f"Nothing moves from a folder to {target}.")
        with self._errors("write to", name):
            move_file(self._path_of(name), target._path_of(name))
        if target.synced:
            target.sync(name)

    def delete(self, name: str) -> None:
        with self._errors("delete from"):
            delete_file(self._path_of(name))

    def delete_prefix(self, prefix: str = "") -> None:
        with self._errors("delete from"), suppress(FileNotFoundError):
            shutil.rmtree(self.under(prefix).path)

    def used_bytes(self) -> int:
        total = 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                with suppress(FileNotFoundError):
                    total += Path(folder, name).stat().st_size
        return total

    def under(self, prefix: str) -> Self:
        return replace(self, path=self._path_of(prefix.removesuffix("/"))) if prefix else self

    def unsynced(self) -> Self:
        return replace(self, synced=False)

    def sync(self, name: str) -> None:
        with self._errors("write to", name):
            for path in (target := self._path_of(name), target.parent):
                sync_path(path)

    def _path_of(self, name: Name) -> Path:
        return self.path / checked_name(name)

    @contextmanager
    def _errors(self, action: str, wanted: str | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if wanted and isinstance(error, FileNotFoundError):
                raise missing(wanted) from None
            if wanted and action == "read" and isinstance(error, NotADirectoryError):
                raise missing(wanted) from None
            if wanted and action == "read" and error.errno in _UNREADABLE:
                raise DamagedFileError(
                    f"Cannot read {self.path / wanted}: {error.strerror}. Check the disk, and "
                    "that this user may read the file."
                ) from error
            raise StorageError(
                f"Cannot {action} {self.path}: {error.strerror or error}. "
                "Free some space or choose another folder."
            ) from error
