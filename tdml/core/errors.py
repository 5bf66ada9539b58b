"""The errors that every layer shares. Their messages are written for the person who reads them."""


class TdmlError(Exception):
    """Something went wrong, and the message names the cause and the way out."""


class JobError(TdmlError):
    """A job cannot run as described."""


class FormatError(TdmlError):
    """Bytes from a peer or a file are malformed, over a limit, or of an unknown version."""


class MissingBlobError(TdmlError):
    """A store does not hold the blob that was asked for."""


class StorageError(TdmlError):
    """The disk or bucket is full, or cannot be written."""


class AbandonedError(TdmlError):
    """Work was given up, because its result is no longer wanted."""
