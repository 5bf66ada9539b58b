"""What a function keeps in its worker for its next call, such as a loaded model.

It counts against the worker's memory cap, so it goes before any other function runs there.
"""

from typing import Any

_kept: dict[object, dict[Any, Any]] = {}


def kept_by(function: object) -> dict[Any, Any]:
    """It may be empty at any call."""
    return _kept.setdefault(function, {})


def drop_kept(but: object = None) -> None:
    for function in [each for each in _kept if each is not but]:
        del _kept[function]
