"""A call that the contracts refused."""

from tdml.chain.connection import RevertError


class ContractError(RevertError):
    """`name` is the custom error's, or empty for a revert that the contracts do not define."""

    def __init__(
        self,
        message: str,
        data: bytes = b"",
        name: str = "",
        details: dict[str, object] | None = None,
    ) -> None:
        super().__init__(message, data)
        self.name = name
        self.details = details or {}
        """The error's arguments, such as the `node` that lacks stake."""
