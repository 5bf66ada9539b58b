"""From what an operator types to a store."""

from pathlib import Path

from tdml.storage.folder import FolderStore
from tdml.storage.store import Store


def is_bucket(location: str | Path) -> bool:
    return "://" in str(location)


def open_store(location: str | Path) -> Store:
    """The store at `s3://bucket/prefix`, or in a folder."""
    if is_bucket(location):
        from tdml.storage.s3 import S3Store  # an optional extra

        return S3Store(str(location))
    return FolderStore(Path(location))
