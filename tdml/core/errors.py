"""The errors that every layer shares. Their messages are written for the person who reads them."""

import inspect
import traceback
import warnings


class TdmlError(Exception):
    """Something went wrong, and the message names the cause and the way out."""


class JobError(TdmlError):
    """A job cannot run as described."""


class FormatError(TdmlError):
    """Bytes from a peer or a file are malformed, over a limit, or of an unknown version."""


class LaterFormatError(FormatError):
    """A record was written by a later release."""


class MissingBlobError(TdmlError):
    """A store does not hold the blob that was asked for."""

    digest = vault = ""
    """Which blob, and the name of the vault that lacks it, if that is one of this machine's."""


class StorageError(TdmlError):
    """The disk or bucket is full, or cannot be written."""


class DamagedFileError(StorageError):
    """A file of this machine's own cannot be read back. It is never a peer's fault."""


class AbandonedError(TdmlError):
    """Work was given up, because its result is no longer wanted."""


class JobWarning(UserWarning):
    """A job can run, but will not do what the user's own loop would. Nothing has been paid yet."""


def warn(text: str) -> None:
    """Raise a `JobWarning` that points at the user's own line."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    ours = ("tdml", "tdml_client", "contextlib")
    depth = next((n for n, name in enumerate(modules) if name.partition(".")[0] not in ours), 0)
    warnings.warn(text, JobWarning, stacklevel=depth + 1)
