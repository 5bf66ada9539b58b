"""Named byte streams, and the store that keeps them in a folder."""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from tdml.digests import Bytes
from tdml.errors import FormatError, MissingBlobError, StorageError
from tdml.files import sync_path
from tdml.wire.limits import PIECE_BYTES
from tdml.wire.pieces import split

Name = str | Callable[[], str]
"""A name, or a function that gives it once the last piece has been read."""

_NAME_PART = re.compile(r"[\w@+=-][\w@+=.:-]{0,199}", re.ASCII)


class Store(Protocol):
    """Names and prefixes are paths such as `jobs/7/model`. Stores can be pickled.

    Reading or sizing an absent name is a `MissingBlobError`; any other failure, a `StorageError`.
    """

    def write(self, name: Name, pieces: Bytes | Iterable[Bytes]) -> None:
        """Replace `name` whole. If `pieces` raises, nothing changes."""

    def read(self, name: str, offset: int = 0) -> Iterator[bytes]: ...

    def size(self, name: str) -> int: ...

    def exists(self, name: str) -> bool: ...

    def delete(self, name: str) -> None:
        """Deleting what is absent is no error."""

    def delete_prefix(self, prefix: str = "") -> None:
        """Delete all under `prefix`, drafts left by a crash too. `jobs/1` spares `jobs/10`."""

    def used_bytes(self) -> int: ...

    def under(self, prefix: str) -> "Store": ...

    def unsynced(self) -> "Store":
        """The same names, for writes that may be lost in a power cut until they are `sync`ed."""

    def sync(self, name: str) -> None: ...


def open_store(location: str | Path) -> Store:
    """The store at `s3://bucket/prefix`, or in a folder."""
    if "://" in str(location):
        from tdml.wire.s3 import S3Store

        return S3Store(str(location))
    return FolderStore(Path(location))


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


def checked_name(name: Name) -> str:
    text = name() if callable(name) else name
    if not all(_NAME_PART.fullmatch(part) for part in text.split("/")):
        raise FormatError(
            f"{text[:80]!r} cannot name anything in a store. Use letters, digits, '-', '_' and "
            "'.', with '/' between parts, and start no part with '.'."
        )
    return text


def missing(name: str) -> MissingBlobError:
    return MissingBlobError(f"The store holds nothing named {name}.")
