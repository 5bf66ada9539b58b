"""The ways in which a call to a peer can fail."""

from tdml.errors import TdmlError


class RefusedError(TdmlError):
    """The peer will not do this, and asking again will not help."""


class NotYetError(TdmlError):
    """The peer is busy or not ready. Try again."""


class PeerUnreachableError(TdmlError):
    """The network failed, or the peer fell silent. The call may or may not have taken effect."""


PASSING_ERRORS = (NotYetError, PeerUnreachableError)
"""Those after which a call is worth making again."""
