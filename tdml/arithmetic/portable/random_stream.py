"""Gives each draw of a node a key of its own, so that no draw depends on a device's generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from tdml.core import derive_seed

_keys: ContextVar[Iterator[int]] = ContextVar("keys")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    token = _keys.set(derive_seed(seed, draw) for draw in count())
    try:
        yield
    finally:
        _keys.reset(token)


def next_key() -> int:
    """63 bits. Outside `seeded` every draw has the same key."""
    keys = _keys.get(None)
    return 0 if keys is None else next(keys)
