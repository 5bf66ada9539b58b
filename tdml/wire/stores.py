"""Named byte streams, kept in a folder or in an S3 bucket."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

from tdml.digests import Bytes
from tdml.errors import FormatError, MissingBlobError, StorageError, TdmlError
from tdml.wire.limits import PIECE_BYTES
from tdml.wire.pieces import split

if TYPE_CHECKING:
    import obstore.store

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


def open_store(location: str | Path) -> Store:
    """The store at `s3://bucket/prefix`, or in a folder."""
    if "://" in str(location):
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
                target = self.path / _checked(name)
                self._make_folder(target.parent)
                draft.replace(target)
                self._sync(target.parent)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise

    def read(self, name: str, offset: int = 0) -> Iterator[bytes]:
        with self._errors("read", name), (self.path / _checked(name)).open("rb", 0) as file:
            file.seek(offset)
            while piece := file.read(PIECE_BYTES):
                yield piece

    def size(self, name: str) -> int:
        with self._errors("read", name):
            return (self.path / _checked(name)).stat().st_size

    def exists(self, name: str) -> bool:
        with self._errors("read"):
            return (self.path / _checked(name)).is_file()

    def delete(self, name: str) -> None:
        with self._errors("delete from"):
            (self.path / _checked(name)).unlink(missing_ok=True)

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
            replace(self, path=self.path / _checked(prefix.removesuffix("/"))) if prefix else self
        )

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            self._sync(folder.parent)

    def _sync(self, path: Path) -> None:
        if self.synced:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _errors(self, action: str, wanted: str | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if wanted and isinstance(error, FileNotFoundError):
                raise _missing(wanted) from None
            raise StorageError(
                f"Cannot {action} {self.path}: {error.strerror or error}. "
                "Free some space or choose another folder."
            ) from error


@dataclass(frozen=True)
class S3Store:
    """A prefix of a bucket. The usual `AWS_*` variables give the endpoint and the credentials."""

    url: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"s3://[\w.-]+(/.*)?", self.url):
            raise TdmlError(f"{self.url!r} is not a store. Give a folder, or s3://bucket/prefix.")
        object.__setattr__(self, "url", self.url.rstrip("/"))
        _check_s3_setup()

    def write(self, name: Name, pieces: Bytes | Iterable[Bytes]) -> None:
        # S3 wants the name before the first byte, and has no rename.
        try:
            with tempfile.SpooledTemporaryFile(8 * PIECE_BYTES) as spool:
                for piece in split(pieces):
                    spool.write(piece)
                part_bytes = max(8 * PIECE_BYTES, spool.tell() // 9000)  # at most 10,000 parts
                spool.seek(0)
                key = self._key(_checked(name))
                with self._bucket() as bucket:
                    bucket.put(key, spool, chunk_size=part_bytes, max_concurrency=4)
        except OSError as error:
            raise StorageError(
                f"Cannot stage an upload in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Free some space or set TMPDIR to another folder."
            ) from error

    def read(self, name: str, offset: int = 0) -> Iterator[bytes]:
        if offset and offset >= self.size(name):
            return
        key = self._key(_checked(name))
        with self._bucket(name) as bucket:
            found = bucket.get(key, options={"range": {"offset": offset}} if offset else None)
            for piece in found.stream(min_chunk_size=PIECE_BYTES):
                yield bytes(piece)

    def size(self, name: str) -> int:
        with self._bucket(name) as bucket:
            return bucket.head(self._key(_checked(name)))["size"]

    def exists(self, name: str) -> bool:
        try:
            self.size(name)
        except MissingBlobError:
            return False
        return True

    def delete(self, name: str) -> None:
        with suppress(MissingBlobError), self._bucket(name) as bucket:
            bucket.delete(self._key(_checked(name)))

    def delete_prefix(self, prefix: str = "") -> None:
        with self._bucket() as bucket:
            for page in bucket.list(self.under(prefix)._key(""), chunk_size=1000):
                bucket.delete([found["path"] for found in page])

    def used_bytes(self) -> int:
        with self._bucket() as bucket:
            return sum(found["size"] for page in bucket.list(self._key("")) for found in page)

    def under(self, prefix: str) -> Self:
        return (
            replace(self, url=f"{self.url}/{_checked(prefix.removesuffix('/'))}")
            if prefix
            else self
        )

    def _key(self, name: str) -> str:
        return "/".join([*self.url.split("/")[3:], name])

    @contextmanager
    def _bucket(self, wanted: str | None = None) -> Iterator["obstore.store.S3Store"]:
        from obstore.exceptions import BaseError

        try:
            yield _connect(self.url.split("/")[2], _check_s3_setup())
        except (BaseError, OSError, ValueError) as error:
            if wanted and isinstance(error, FileNotFoundError):
                raise _missing(wanted) from None
            raise StorageError(
                f"Cannot use {self.url}: {str(error).partition(chr(10))[0][:300]}. Check that the "
                "bucket exists and has room, and check AWS_ENDPOINT_URL and the credentials."
            ) from None


_CREDENTIAL_VARIABLES = {
    "AWS_ACCESS_KEY_ID",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_METADATA_ENDPOINT",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
}


def _check_s3_setup() -> frozenset[tuple[str, str]]:
    """The `AWS_*` settings, once it is clear that they and obstore are there."""
    try:
        import obstore  # noqa: F401
    except ImportError:
        raise TdmlError("An S3 store needs obstore. Run: pip install 'tdml[s3]'") from None
    settings = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
    # Left to itself, obstore would borrow the machine's role, or stall where there is none.
    if not any(settings.get(name) for name in _CREDENTIAL_VARIABLES):
        raise TdmlError(
            "An S3 store needs credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "set AWS_METADATA_ENDPOINT to use this machine's role."
        )
    return frozenset(settings.items())


@cache
def _connect(bucket: str, settings: frozenset[tuple[str, str]]) -> "obstore.store.S3Store":
    """One pool of connections for all the stores in a bucket."""
    import obstore.store

    variables = dict(settings)
    endpoint = variables.get("AWS_ENDPOINT_URL") or variables.get("AWS_ENDPOINT", "")
    return obstore.store.S3Store(
        bucket,
        # The default allows 30 s for a whole request, which a large blob overruns.
        client_options={
            "allow_http": endpoint.startswith("http://"),
            "timeout": timedelta(days=1),
            "read_timeout": timedelta(minutes=2),
        },
        retry_config={"max_retries": 5},
    )


def _checked(name: Name) -> str:
    text = name() if callable(name) else name
    if not all(_NAME_PART.fullmatch(part) for part in text.split("/")):
        raise FormatError(
            f"{text[:80]!r} cannot name anything in a store. Use letters, digits, '-', '_' and "
            "'.', with '/' between parts, and start no part with '.'."
        )
    return text


def _missing(name: str) -> MissingBlobError:
    return MissingBlobError(f"The store holds nothing named {name}.")
