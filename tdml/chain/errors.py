"""How a call to the chain can fail."""

from tdml.core import TdmlError


class ChainError(TdmlError):
    """The chain did not do what was asked."""


class UnreachableError(ChainError):
    """The node gives no usable answer for now. Asking again later may work."""


class RateLimitedError(UnreachableError):
    """The provider wants fewer calls, or its quota is spent. It asks for `retry_seconds`, or 0."""

    def __init__(self, message: str, retry_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class FeeCeilingError(UnreachableError):
    """Gas costs more than the sender may pay, which is `ceiling_wei`. Nothing was sent."""

    def __init__(self, message: str, ceiling_wei: int = 0) -> None:
        super().__init__(message)
        self.ceiling_wei = ceiling_wei


class InsufficientFundsError(ChainError):
    """The account cannot pay for a transaction."""


class MissingLogsError(UnreachableError):
    """The node gave only some of the logs: it has pruned the others, or does not have them yet."""


class RpcRefusedError(ChainError):
    """The node understood a request and refused it. `reason` is in the node's own words."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class WrongUrlError(RpcRefusedError):
    """What answers at a URL is no Ethereum node, or does not take the key."""


class WrongChainError(ChainError):
    """Two URLs that should stand in for each other are of different chains."""


class RevertError(ChainError):
    """A contract refused a call. `data` is its ABI-encoded error, and may be empty."""

    def __init__(self, message: str, data: bytes = b"") -> None:
        super().__init__(message)
        self.data = data
