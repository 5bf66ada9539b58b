"""The two ways in which portable arithmetic can be out of reach."""

from tdml.core import FormatError, TdmlError


class NotPortableError(FormatError):
    """A graph needs an operator, an argument or a dtype that portable arithmetic lacks."""


class SelfTestError(TdmlError):
    """This machine gets a known answer wrong, so it must neither do nor judge portable work."""
