"""numba's cache of compiled loops, made to survive a damaged file."""

import logging
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache

_log = logging.getLogger(__name__)


class RebuiltCache(FunctionCache):
    """numba's own raises at every start, until someone finds the file and deletes it."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)  # type: ignore[no-untyped-call]
        except Exception as error:  # unpickling damaged bytes can raise anything
            _log.warning("A file in %s is damaged, and is made again: %r", self.cache_path, error)
            self.flush()  # type: ignore[no-untyped-call]
            return None


def enable_caching(dispatcher: Any) -> None:
    """What numba's `cache=True` does, with this class in place of its own."""
    with suppress(RuntimeError):  # there is no folder that it may write to
        dispatcher._cache = RebuiltCache(dispatcher.py_func)  # type: ignore[no-untyped-call]
