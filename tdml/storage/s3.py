"""A store in an S3 bucket."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from tdml.core import Bytes, MissingBlobError, StorageError, TdmlError
from tdml.core.streams import PIECE_BYTES, split
from tdml.storage.presigning import sign_put
from tdml.storage.regions import region_named_by
from tdml.storage.store import Name, Store, checked_name, missing

if TYPE_CHECKING:
    import obstore.store

_FIRST_PAUSE_SECONDS, _RETRY_SECONDS = 0.2, 30.0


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
                key = self._key(checked_name(name))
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
        key = self._key(checked_name(name))
        with self._bucket(name) as bucket:
            found = bucket.get(key, options={"range": {"offset": offset}} if offset else None)
            for piece in found.stream(min_chunk_size=PIECE_BYTES):
                yield bytes(piece)

    def size(self, name: str) -> int:
        with self._bucket(name) as bucket:
            return bucket.head(self._key(checked_name(name)))["size"]

    def exists(self, name: str) -> bool:
        try:
            self.size(name)
        except MissingBlobError:
            return False
        return True

    def copy(self, name: str, target: Store, target_name: str) -> None:
        """The bucket does it, for up to 5 GB."""
        target_key = self.beside(target)._key(checked_name(target_name))
        try:
            with self._bucket(name) as bucket:
                bucket.copy(self._key(checked_name(name)), target_key)
        except StorageError:
            self.size(name)  # some servers call a source that is absent a bad request
            raise

    def move(self, name: str, target: Store) -> None:
        self.copy(name, target, name)
        self.delete(name)

    def delete(self, name: str) -> None:
        with suppress(MissingBlobError), self._bucket(name) as bucket:
            bucket.delete(self._key(checked_name(name)))

    def delete_prefix(self, prefix: str = "") -> None:
        with self._bucket() as bucket:
            for page in bucket.list(self.under(prefix)._key(""), chunk_size=1000):
                bucket.delete([found["path"] for found in page])

    def used_bytes(self) -> int:
        with self._bucket() as bucket:
            return sum(found["size"] for page in bucket.list(self._key("")) for found in page)

    def under(self, prefix: str) -> Self:
        if not prefix:
            return self
        return replace(self, url=f"{self.url}/{checked_name(prefix.removesuffix('/'))}")

    def unsynced(self) -> Self:
        return self

    def sync(self, name: str) -> None:
        """S3 acknowledges only what it has stored."""

    def names(self) -> list[str]:
        prefix = self._key("")
        with self._bucket() as bucket:
            return [
                each["path"].removeprefix(prefix) for page in bucket.list(prefix) for each in page
            ]

    def beside(self, other: Store) -> "S3Store":
        """`other`, which must be a prefix of this bucket."""
        if not (isinstance(other, S3Store) and other.url.split("/")[2] == self.url.split("/")[2]):
            raise TypeError(f"{other} is not in the bucket of {self.url}.")
        return other

    def presign_get(self, name: str, seconds: int) -> str:
        import obstore

        with self._bucket() as bucket:
            key = self._key(checked_name(name))
            return obstore.sign(bucket, "GET", key, timedelta(seconds=seconds))

    def presign_put(self, name: str, size_bytes: int, seconds: int) -> str:
        """The bucket refuses a body of any other size."""
        return sign_put(self.presign_get(name, seconds), size_bytes, seconds, _check_s3_setup())

    def _key(self, name: str) -> str:
        return "/".join([*self.url.split("/")[3:], name])

    @contextmanager
    def _bucket(self, wanted: str | None = None) -> Iterator["obstore.store.S3Store"]:
        from obstore.exceptions import BaseError

        try:
            yield _connect(self.url.split("/")[2], _check_s3_setup())
        except (BaseError, OSError, ValueError) as error:
            if wanted and isinstance(error, FileNotFoundError):
                raise missing(wanted) from None
            if re.search("redirect|region|400 Bad Request", str(error), re.IGNORECASE):
                _connect.cache_clear()  # The server may have been down when it was asked.
            raise StorageError(
                f"Cannot use {self.url}: {str(error).partition(chr(10))[0][:300]}. Check that the "
                "bucket exists and has room, and check AWS_REGION, AWS_ENDPOINT_URL and the "
                "credentials."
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
        raise TdmlError("An S3 store needs obstore. Run: pip install obstore") from None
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
    """One pool of connections for all the stores in a bucket, in the region that it is in."""
    import obstore

    guess = _open(bucket, dict(settings))
    region = region_named_by(obstore.sign(guess, "HEAD", "region", timedelta(minutes=1)))
    return _open(bucket, dict(settings), region=region) if region else guess


def _open(bucket: str, variables: dict[str, str], **config: Any) -> "obstore.store.S3Store":
    import obstore.store

    endpoint = variables.get("AWS_ENDPOINT_URL") or variables.get("AWS_ENDPOINT", "")
    return obstore.store.S3Store(
        bucket,
        # The default allows 30 s for a whole request, which a large blob overruns.
        client_options={
            "allow_http": endpoint.startswith("http://"),
            "timeout": timedelta(days=1),
            "read_timeout": timedelta(minutes=2),
        },
        # S3 answers SlowDown for as long as it takes to spread a busy prefix.
        retry_config={
            "max_retries": 20,
            "retry_timeout": timedelta(seconds=_RETRY_SECONDS),
            "backoff": {
                "init_backoff": timedelta(seconds=_FIRST_PAUSE_SECONDS),
                "max_backoff": timedelta(seconds=10),
                "base": 3,
            },
        },
        **config,
    )
