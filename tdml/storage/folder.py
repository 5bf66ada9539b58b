"""A store in a folder."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Self

from tdml.digests import Bytes
from tdml.errors import StorageError
from tdml.files import sync_path
from tdml.storage.store import Name, checked_name, missing
from tdml.streams import PIECE_BYTES, split


@dataclass(frozen=True)
class FolderStore:
    """With `synced`, a write survives a power cut once it returns; without, only a crash."""

    path: Path
    _: KW_ONLY
    synced: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).expanduser().absolute())

    def write(self, name: Name, pieces: Bytes | Iterable[Bytes]) -> None:
        draft = self.path / f".{secrets.token_hex(8)}.draft"
        try:
            with self._errors("write to"):
                self._make_folder(self.path)
                descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines(split(pieces))
                self._sync(draft)
                target = self.path / checked_name(name)
                self._make_folder(target.parent)
                draft.replace(target)
                self._sync(target.parent)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise

    def read(self, name: str, offset: int = 0) -> Iterator[bytes]:
        with self._errors("read", name), (self.path / checked_name(name)).open("rb", 0) as file:
            file.seek(offset)
            while piece := file.read(PIECE_BYTES):
                yield piece

    def size(self, name: str) -> int:
        with self._errors("read", name):
            return (self.path / checked_name(name)).stat().st_size

    def exists(self, name: str) -> bool:
        with self._errors("read"):
            return (self.path / checked_name(name)).is_file()

    def delete(self, name: str) -> None:
        with self._errors("delete from"):
            (self.path / checked_name(name)).unlink(missing_ok=True)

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
        return (
            replace(self, path=self.path / checked_name(prefix.removesuffix("/")))
            if prefix
            else self
        )

    def unsynced(self) -> Self:
        return replace(self, synced=False)

    def sync(self, name: str) -> None:
        with self._errors("write to", name):
            for path in (target := self.path / checked_name(name), target.parent):
                sync_path(path)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            sync_path(folder.parent)  # whatever `synced` says: a synced write may follow

    def _sync(self, path: Path) -> None:
        if self.synced:
            sync_path(path)

    @contextmanager
    def _errors(self, action: str, wanted: str | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if wanted and isinstance(error, FileNotFoundError):
                raise missing(wanted) from None
            raise StorageError(
                f"Cannot {action} {self.path}: {error.strerror or error}. "
                "Free some space or choose another folder."
            ) from error
