"""What every store of named byte streams offers."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from tdml.core import Bytes, FormatError, MissingBlobError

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

    def move(self, name: str, target: "Store") -> None:
        """To the same name under another prefix of this folder or bucket. Nothing is read."""

    def delete(self, name: str) -> None:
        """Deleting what is absent is no error."""

    def delete_prefix(self, prefix: str = "") -> None:
        """Delete all under `prefix`, drafts left by a crash too. `jobs/1` spares `jobs/10`."""

    def used_bytes(self) -> int: ...

    def under(self, prefix: str) -> "Store": ...

    def unsynced(self) -> "Store":
        """The same names, for writes that may be lost in a power cut until they are `sync`ed."""

    def sync(self, name: str) -> None: ...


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
