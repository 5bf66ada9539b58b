"""Why a request got no answer. Each kind has its HTTP status."""

from tdml.core import TdmlError


class ServingError(TdmlError):
    status = 500


class HttpError(ServingError):
    """A refusal that only a request over HTTP can meet."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class RequestError(ServingError):
    """The request is wrong, and would fail again."""

    status = 400


class TooLargeError(RequestError):
    status = 413


class OverloadError(ServingError):
    """There is more work than the replicas can take. It may succeed after `retry_seconds`."""

    status = 429

    def __init__(self, text: str, retry_seconds: float = 1.0) -> None:
        super().__init__(text)
        self.retry_seconds = retry_seconds


class UnavailableError(OverloadError):
    """No replica answers."""

    status = 503
