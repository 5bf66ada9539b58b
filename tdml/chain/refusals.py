"""A call that the contracts refused."""

from tdml.chain.errors import RevertError


class ContractError(RevertError):
    """`name` is the custom error's, or empty for a revert that the contracts do not define.

    `details` has the error's arguments, such as the `node` that lacks stake.
    """

    def __init__(self, message: str, data: bytes = b"", name: str = "", /, **details: object):
        super().__init__(message, data)
        self.name = name
        self.details = details
