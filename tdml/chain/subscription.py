"""Hears of new blocks by `eth_subscribe`, where the node offers WebSocket at its HTTP address."""

import contextlib
import json
import logging
import threading
import time
from typing import Any

from websockets.sync.client import connect

from tdml.chain.provider import CONNECT_SECONDS, Provider
from tdml.retry import retry

_IDLE_SECONDS = 10.0
_SUBSCRIBE = {"jsonrpc": "2.0", "id": 1, "method": "eth_subscribe", "params": ["newHeads"]}
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # websockets logs the path and the login.


class HeadSubscription:
    """Only a hint, for any number of threads: whoever waits here also polls.

    A thread opens the socket at the first wait, and closes it once nobody has waited for a while.
    """

    def __init__(self, provider: Provider) -> None:
        self.latest: Any = None
        """The newest head as JSON, or None while there is no subscription."""
        self._provider = provider
        self._changed = threading.Condition()
        self._wanted_until = 0.0
        self._thread = threading.Thread()

    def wait(self, seen: object, seconds: float) -> Any:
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
            "ws" + self._provider.url.removeprefix("http"),
            additional_headers=self._provider.headers,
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
                self._publish(self._provider.request("eth_getBlockByNumber", ["latest", False]))
                while time.monotonic() < self._wanted_until:
                    with contextlib.suppress(TimeoutError):
                        self._publish(json.loads(socket.recv(_IDLE_SECONDS))["params"]["result"])
            finally:
                self._publish(None)

    def _publish(self, head: object) -> None:
        with self._changed:
            self.latest = head
            self._changed.notify_all()
