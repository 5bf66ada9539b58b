"""What answers of every kind are made of."""

from typing import Annotated, Generic, TypeVar

from msgspec import Meta

from tdml.core import Record

T = TypeVar("T")

Wei = Annotated[
    str, Meta(pattern="^[0-9]+$", description="In wei or token units, as decimal text.")
]
Account = Annotated[str, Meta(pattern="^0x[0-9a-fA-F]{40}$")]
Hash = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Time = Annotated[int, Meta(description="In Unix seconds, by the chain's clock.")]
Text = Annotated[str, Meta(description="A user of the chain wrote it, so show it as text.")]


class Problem(Record, frozen=True):
    """Why a request failed."""

    detail: str
    """The cause and the way out, in words."""


class Page(Record, Generic[T], frozen=True):
    """One page of a list."""

    items: list[T]
    """The items on this page."""
    next_cursor: str | None
    """Pass it as `cursor` for the next page. Null on the last."""


class Source(Record, frozen=True):
    """The transaction behind a figure."""

    block: int
    """The number of its block."""
    time: Time
    """When that block was made."""
    transaction: str
    """Its hash."""
    link: str
    """The path that lists its events. It begins with a proxy's `X-Forwarded-Prefix`."""
