"""Hears of new blocks by `eth_subscribe`, where the node offers WebSocket at its HTTP address."""

import contextlib
import json
import logging
import threading
import time
from typing import TYPE_CHECKING

from websockets.sync.client import connect

from tdml.chain.provider import CONNECT_SECONDS
from tdml.core.retry import retry

if TYPE_CHECKING:
    from tdml.chain.connection import BlockHeader, Connection

_IDLE_SECONDS = 10.0
_SUBSCRIBE = {"jsonrpc": "2.0", "id": 1, "method": "eth_subscribe", "params": ["newHeads"]}
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # websockets logs the path and the login.


class HeadSubscription:
    """Only a hint, for any number of threads: whoever waits here also polls.

    A thread opens the socket at the first wait, and closes it once nobody has waited for a while.
    """

    def __init__(self, connection: "Connection") -> None:
        self.latest: BlockHeader | None = None
        """The newest head, or None while there is no subscription."""
        self._connection = connection
        self._changed = threading.Condition()
        self._wanted_until = 0.0
        self._thread = threading.Thread()

    def wait(self, seen: object, seconds: float) -> "BlockHeader | None":
        """`latest`, as soon as it is not `seen`, or else after `seconds`."""
        with self._changed:
            self._wanted_until = max(self._wanted_until, time.monotonic() + seconds + _IDLE_SECONDS)
            if not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="tdml-heads", daemon=True)
                self._thread.start()
            self._changed.wait_for(lambda: self.latest is not seen, seconds)
            return self.latest

    def _run(self) -> None:
        # Whatever the fault, polling takes over and reports any that matters.
        with contextlib.suppress(Exception):
            retry(
                self._listen,
                on=Exception,
                stop_if=lambda _: time.monotonic() > self._wanted_until,
                pause_seconds=0.5,
                max_pause_seconds=30.0,
            )

    def _listen(self) -> None:
        with connect(
            "ws" + self._connection.url.removeprefix("http"),
            additional_headers=self._connection.headers,
            compression=None,
            proxy=None,
            open_timeout=CONNECT_SECONDS,
            logger=_SILENT,
        ) as socket:
            socket.send(json.dumps(_SUBSCRIBE))
            if "result" not in json.loads(socket.recv(_IDLE_SECONDS)):
                raise ConnectionError("The node has no subscriptions.")
            try:
                # The node announces only the blocks that come from now on.
                self._publish(self._connection.head())
                while time.monotonic() < self._wanted_until:
                    with contextlib.suppress(TimeoutError):
                        head = json.loads(socket.recv(_IDLE_SECONDS))["params"]["result"]
                        self._publish(self._connection.parse_header(head))
            finally:
                self._publish(None)

    def _publish(self, head: "BlockHeader | None") -> None:
        with self._changed:
            self.latest = head
            self._changed.notify_all()
