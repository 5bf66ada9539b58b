"""Small records under names of their own. Each is stored twice, with its digest in front."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from tdml.core import (
    DamagedFileError,
    FormatError,
    MissingBlobError,
    StorageError,
    decode,
    digest_of,
    encode,
)
from tdml.core.errors import LaterFormatError
from tdml.storage.folder import FolderStore
from tdml.storage.store import Name, Store

T = TypeVar("T")

_DIGEST_CHARS = 64

_log = logging.getLogger(__name__)


def write_record(store: Store, name: str, record: object, *, copy_synced: bool = False) -> None:
    """The copy goes first, so that it is never older than a record that was acknowledged.

    Only with `copy_synced` does that hold after a power cut too.
    """
    body = encode(record)
    data = digest_of(body).encode() + body
    (store if copy_synced else store.unsynced()).write(_copy_of(name), data)
    store.write(name, data)


def read_record(store: Store, name: str, kind: type[T], *, restore: bool = True) -> T | None:
    """The record, from whichever file is sound. None if there is none, or both are damaged.

    It is for a record that can be made again. If neither file can even be opened, it raises
    `DamagedFileError`, since the record may be there still.
    """
    try:
        return _read_sound(store, name, kind, restore=restore)
    except _NoSoundCopyError:
        _log.warning(
            "The record %s in %s is damaged, and has no sound copy. The node goes on without it. "
            "Check the disk.",
            *(name, store),
        )
        return None


class RecordFile(Generic[T]):
    """A record that must not be lost in silence, such as a journal.

    `way_out` tells an operator what to do once both of its files are damaged.
    """

    def __init__(self, path: Path, kind: type[T], way_out: str) -> None:
        self.path, self._kind, self._way_out = path, kind, way_out
        self._store = _UsersFolder(path.parent)

    def read(self, *, restore: bool = True) -> T | None:
        """None only if none was written. Without `restore`, it leaves a damaged file as it is."""
        try:
            return _read_sound(self._store, self.path.name, self._kind, restore=restore)
        except _NoSoundCopyError:
            raise DamagedFileError(f"{self.path} is damaged. {self._way_out}") from None

    def write(self, record: T) -> None:
        write_record(self._store, self.path.name, record)

    def delete(self) -> None:
        delete_record(self._store, self.path.name)


def scrub_record(store: Store, name: str) -> None:
    """If one file is damaged or missing, write it from the other. Nobody else may be writing."""
    files = [_read(store, each) for each in (name, _copy_of(name))]
    if len(sound := [each for each in files if each.is_sound]) == 1:
        store.write(_copy_of(name) if files[0].is_sound else name, sound[0].data or b"")


def has_record(store: Store, name: str) -> bool:
    """Whether one was written, be it sound or not."""
    return store.exists(name) or store.exists(_copy_of(name))


def delete_record(store: Store, name: str) -> None:
    store.delete(name)
    store.delete(_copy_of(name))


class _UsersFolder(FolderStore):
    """Its names come from a path that the user gave, and not from a peer, so any is allowed."""

    def _path_of(self, name: Name) -> Path:
        return self.path / (name() if callable(name) else name)


class _NoSoundCopyError(Exception):
    pass


class _File(NamedTuple):
    name: str
    data: bytes | None
    """None if it is missing, and empty if it cannot be read."""
    error: DamagedFileError | None = None

    @property
    def is_sound(self) -> bool:
        data = self.data or b""
        return digest_of(data[_DIGEST_CHARS:]).encode() == data[:_DIGEST_CHARS]


def _read_sound(store: Store, name: str, kind: type[T], *, restore: bool) -> T | None:
    first, second = files = _read(store, name), _read(store, _copy_of(name))
    try:
        if sound := next((each.data for each in files if each.is_sound), None):
            # A record with no first file may be in the midst of being written or deleted.
            for each in files if restore and first.data is not None else ():
                if each.data is not None and not each.is_sound:
                    _log.warning("%s in %s was damaged, and is restored.", each.name, store)
                    with suppress(StorageError):
                        store.write(each.name, sound)
            return decode(sound[_DIGEST_CHARS:], kind)
        if first.data is None:
            return None
        if error := first.error or second.error:
            raise error
        try:
            return decode(first.data, kind)  # the first release wrote one file, with no digest
        except LaterFormatError:
            raise
        except FormatError:
            raise _NoSoundCopyError from None
    except FormatError as error:
        raise type(error)(f"Cannot read {name} in {store}. {error}") from None


def _read(store: Store, name: str) -> _File:
    try:
        return _File(name, b"".join(store.read(name)))
    except MissingBlobError:
        return _File(name, None)
    except DamagedFileError as error:
        return _File(name, b"", error)


def _copy_of(name: str) -> str:
    folder, slash, last = name.rpartition("/")
    return f"{folder}{slash}copy-of-{last}"
