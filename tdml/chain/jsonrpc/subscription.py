"""Hears of new blocks by `eth_subscribe`, where the node offers WebSocket at its HTTP address."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from websockets.sync.client import connect

from tdml.chain.jsonrpc.provider import CONNECT_SECONDS
from tdml.core.retry import retry
from tdml.wallet import Address

if TYPE_CHECKING:
    from tdml.chain.connection import BlockHeader, Connection, Log

Topics = Sequence[Collection[bytes] | None]
"""A filter of logs: for each topic in turn, what it may be. None allows any."""

_IDLE_SECONDS = 10.0
_REDIAL_SECONDS, _HOPELESS_REDIAL_SECONDS = 30.0, 600.0
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # websockets logs the path and the login.


class HeadSubscription:
    """Only a hint, for any number of threads: whoever waits here also polls.

    A thread opens the socket at the first wait, and closes it once nobody has waited for a while.
    """

    announces_every_block = True

    def __init__(self, connection: "Connection") -> None:
        self.has_worked = False
        self.latest: BlockHeader | None = None
        """The newest block that was announced, or None while there is no subscription."""
        self._connection = connection
        self._changed = threading.Condition()
        self._wanted_until = 0.0
        self._thread = threading.Thread()

    def wait(
        self, seen: object, seconds: float, woken: Callable[[], bool] = bool
    ) -> "BlockHeader | None":
        """`latest`, as soon as it is not `seen`, or else after `seconds` or once `woken`."""
        with self._changed:
            self._wanted_until = max(self._wanted_until, time.monotonic() + seconds + _IDLE_SECONDS)
            if not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="tdml-heads", daemon=True)
                self._thread.start()
            self._changed.wait_for(lambda: self.latest is not seen or woken(), seconds)
            return self.latest

    def notify(self) -> None:
        """Have the waiters check whether they were woken."""
        with self._changed:
            self._changed.notify_all()

    def due(self, head: "BlockHeader", logs: Sequence["Log"]) -> int:
        """The last block that should have been announced, of those that were just read."""
        return head.number

    def _parameters(self) -> list[list[object]]:
        return [["newHeads"]]

    def _announced(self, result: Any) -> "BlockHeader":
        return self._connection.parse_header(result)

    def _run(self) -> None:
        # Whatever the fault, polling takes over and reports any that matters.
        with contextlib.suppress(Exception):
            retry(
                self._listen,
                on=Exception,
                stop_if=lambda _: time.monotonic() > self._wanted_until,
                pause_seconds=0.5,
                max_pause_seconds=_HOPELESS_REDIAL_SECONDS,
                sleep=self._pause,
            )

    def _pause(self, seconds: float) -> None:
        time.sleep(min(seconds, _REDIAL_SECONDS) if self.has_worked else seconds)

    def _listen(self) -> None:
        switches = self._connection.switches
        with connect(
            "ws" + self._connection.url.removeprefix("http"),
            additional_headers=self._connection.headers,
            compression=None,
            proxy=self._connection.proxy,
            open_timeout=CONNECT_SECONDS,
            logger=_SILENT,
        ) as socket:
            for parameters in self._parameters():
                request = {"jsonrpc": "2.0", "id": 1, "method": "eth_subscribe"}
                socket.send(json.dumps(request | {"params": parameters}))
                while "id" not in (answer := json.loads(socket.recv(_IDLE_SECONDS))):
                    pass  # news for an earlier filter, which the head below covers
                if "result" not in answer:
                    raise ConnectionError("The node has no subscriptions.")
            try:
                # The node announces only the blocks that come from now on.
                self._publish(self._connection.head())
                while time.monotonic() < self._wanted_until:
                    if switches != self._connection.switches:
                        raise ConnectionError("Another RPC URL is in use.")
                    with contextlib.suppress(TimeoutError):
                        result = json.loads(socket.recv(_IDLE_SECONDS))["params"]["result"]
                        self._publish(self._announced(result))
            finally:
                self._publish(None)

    def _publish(self, head: "BlockHeader | None") -> None:
        with self._changed:
            if head != self.latest:
                self.latest, self.has_worked = head, True
                self._changed.notify_all()


class LogSubscription(HeadSubscription):
    """For one follower. It announces only the blocks with a log that passes one of `filters`."""

    announces_every_block = False

    def __init__(
        self, connection: "Connection", addresses: Sequence[Address], filters: Sequence[Topics]
    ) -> None:
        super().__init__(connection)
        self._addresses, self._filters = addresses, filters

    def due(self, head: "BlockHeader", logs: Sequence["Log"]) -> int:
        passing = (log for log in reversed(logs) if any(_passes(log, f) for f in self._filters))
        return next((log.block for log in passing), 0)

    def _parameters(self) -> list[list[object]]:
        def written(topics: Topics) -> object:
            return [[f"0x{each.hex()}" for each in some] if some else None for some in topics]

        return [["logs", {"address": self._addresses, "topics": written(f)}] for f in self._filters]

    def _announced(self, result: Any) -> "BlockHeader":
        if result.get("removed") or not int(result.get("blockTimestamp") or "0x0", 16):
            return self._connection.head()
        header = {"number": result["blockNumber"], "hash": result["blockHash"], "parentHash": ""}
        return super()._announced(header | {"timestamp": result["blockTimestamp"]})


def _passes(log: "Log", topics: Topics) -> bool:
    pairs = zip(log.topics, topics, strict=False)
    return len(log.topics) >= len(topics) and all(not ok or topic in ok for topic, ok in pairs)
