"""The validator's listener, which holds none of its own disk's faults against a caller."""

import logging
from collections.abc import Callable, Iterable, Iterator

from tdml.digests import Bytes
from tdml.errors import StorageError
from tdml.rpc import Listener, Method
from tdml.rpc.errors import NotYetError
from tdml.rpc.framing import Q, R
from tdml.wallet import Address
from tdml_node.runtime.node import Node

_QUIET_SECONDS = 1.0
"""A fault that comes sooner than this after the last one is not logged again."""

_log = logging.getLogger(__name__)


class IntakeListener(Listener):
    """When the disk will not take what a caller brings, the caller's time starts afresh."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.identity, node.settings.bind)
        self._watch = node.watch

    def serve_stream(
        self,
        method: Method[Q, R],
        handler: Callable[[Address, Q, Iterator[bytes]], tuple[R, Iterable[Bytes]]],
    ) -> None:
        def guarded(
            caller: Address, request: Q, payload: Iterator[bytes]
        ) -> tuple[R, Iterable[Bytes]]:
            try:
                return handler(caller, request, payload)
            except StorageError as error:
                if self._watch.steady_seconds > _QUIET_SECONDS:
                    _log.error("%s", error)
                self._watch.note_lapse()
                raise NotYetError("The validator's disk is full or failing. Try later.") from error

        super().serve_stream(method, guarded)
