"""Which requests a replica answered, so that the owner can be told if it is convicted."""

import logging
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

SEGMENT_BYTES = 32 * 2**20

Entry = tuple[int, tuple[str, ...]]
"""A batch's number, and the ids of the requests in it."""

_DECODER = msgspec.json.Decoder(Entry)

_log = logging.getLogger("tdml")


class AnswerLog:
    """JSON lines in two files, of which the older is dropped when the newer is full.

    A disk that fails stops no request. Any thread may call it.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._older = path, path.with_suffix(f".1{path.suffix}")
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self._size_bytes = self._batches = 0
        self._warned = False

    def note(self, number: int, request_ids: tuple[str, ...]) -> None:
        line = msgspec.json.encode((number, request_ids)) + b"\n"
        with self._lock:
            self._batches += 1
            try:
                self._size_bytes += self._open().write(line)
            except OSError as error:
                self._close()
                if not self._warned:
                    self._warned = True
                    _log.warning("Cannot record which requests a replica answers: %s", error)

    def read(self) -> tuple[list[Entry], bool]:
        """Oldest first, and whether that is all that was ever noted."""
        with self._lock:
            self._close()
            entries = [each for path in (self._older, self._path) for each in _entries(path)]
            return entries, len(entries) == self._batches

    def close(self) -> None:
        """It can still be read, and written to again."""
        with self._lock:
            self._close()

    def _open(self) -> BinaryIO:
        if self._size_bytes >= SEGMENT_BYTES:
            self._close()
            self._size_bytes = 0
            self._path.replace(self._older)
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab" if self._size_bytes else "wb")
        return self._file

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()


def _entries(path: Path) -> Iterator[Entry]:
    with suppress(OSError), path.open("rb") as lines:
        for line in lines:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # a full disk cut it short
                yield _DECODER.decode(line)
