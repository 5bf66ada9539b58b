"""Small records under names of their own. Each is stored twice, with its digest in front."""

import logging
from contextlib import suppress
from typing import TypeVar

from tdml.core import FormatError, MissingBlobError, StorageError, decode, digest_of, encode
from tdml.storage.store import Store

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


def read_record(store: Store, name: str, kind: type[T]) -> T | None:
    """The record, from whichever file is sound. None if there is none, or both are damaged."""
    first, second = _read(store, name), _read(store, _copy_of(name))
    if sound := next((data for data in (first, second) if data and _is_sound(data)), None):
        # A record with no first file may be in the midst of being written or deleted.
        for each, data in ((name, first), (_copy_of(name), second)) if first is not None else ():
            if data is not None and not _is_sound(data):
                _log.warning("The record %s in %s was damaged, and is restored.", each, store)
                with suppress(StorageError):
                    store.write(each, sound)
        return decode(sound[_DIGEST_CHARS:], kind)
    if first is not None:
        with suppress(FormatError):  # the first release wrote one file, with no digest
            return decode(first, kind)
        _log.warning("The record %s in %s is damaged, and has no sound copy.", name, store)
    return None


def scrub_record(store: Store, name: str) -> None:
    """If one file is damaged or missing, write it from the other. Nobody else may be writing."""
    files = [_read(store, each) for each in (name, _copy_of(name))]
    sound = [data for data in files if data and _is_sound(data)]
    if len(sound) == 1:
        store.write(_copy_of(name) if files[0] == sound[0] else name, sound[0])


def has_record(store: Store, name: str) -> bool:
    """Whether one was written, be it sound or not."""
    return store.exists(name) or store.exists(_copy_of(name))


def delete_record(store: Store, name: str) -> None:
    store.delete(name)
    store.delete(_copy_of(name))


def _read(store: Store, name: str) -> bytes | None:
    try:
        return b"".join(store.read(name))
    except MissingBlobError:
        return None


def _is_sound(data: bytes) -> bool:
    return digest_of(data[_DIGEST_CHARS:]).encode() == data[:_DIGEST_CHARS]


def _copy_of(name: str) -> str:
    folder, slash, last = name.rpartition("/")
    return f"{folder}{slash}copy-of-{last}"
