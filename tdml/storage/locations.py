"""From what an operator types to a store."""

from pathlib import Path

from tdml.storage.folder import FolderStore
from tdml.storage.store import Store


def open_store(location: str | Path) -> Store:
    """The store at `s3://bucket/prefix`, or in a folder."""
    if "://" in str(location):
        from tdml.storage.s3 import S3Store  # an optional extra

        return S3Store(str(location))
    return FolderStore(Path(location))
