"""What every layer shares: errors, digests, records, tensors as bytes, units and retries."""

from tdml.core.blobs import Blobs
from tdml.core.digests import Bytes, Digest, derive_seed, digest_of
from tdml.core.errors import (
    AbandonedError,
    DamagedFileError,
    FormatError,
    JobError,
    JobWarning,
    MissingBlobError,
    StorageError,
    TdmlError,
    warn,
)
from tdml.core.records import Record, decode, digest_record, encode

__all__ = [
    "AbandonedError",
    "Blobs",
    "Bytes",
    "DamagedFileError",
    "Digest",
    "FormatError",
    "JobError",
    "JobWarning",
    "MissingBlobError",
    "Record",
    "StorageError",
    "TdmlError",
    "decode",
    "derive_seed",
    "digest_of",
    "digest_record",
    "encode",
    "warn",
]
