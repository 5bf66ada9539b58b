"""How a call to the chain can fail."""

from tdml.core import TdmlError


class ChainError(TdmlError):
    """The chain did not do what was asked."""


class UnreachableError(ChainError):
    """The node gives no usable answer for now. Asking again later may work."""


class RpcRefusedError(ChainError):
    """The node understood a request and refused it. `reason` is in the node's own words."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class RevertError(ChainError):
    """A contract refused a call. `data` is its ABI-encoded error, and may be empty."""

    def __init__(self, message: str, data: bytes = b"") -> None:
        super().__init__(message)
        self.data = data
