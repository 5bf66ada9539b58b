"""One connection's `eth_subscribe` subscriptions."""

import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from tdml_node.devchain.chain import Chain
from tdml_node.devchain.jsonrpc import Table
from tdml_node.devchain.parameters import LogFilter
from tdml_node.devchain.transactions import RejectedError

MAX_SUBSCRIPTIONS = 64


class Subscriptions:
    """Nothing is queued: a subscriber that falls behind is served from the database at its pace."""

    def __init__(self, chain: Chain) -> None:
        self.table: Table = {
            "eth_subscribe": self._subscribe,
            "eth_unsubscribe": lambda name: self._open.pop(name, None) is not None,
        }
        self._chain, self._blocks = chain, itertools.count(chain.head.number + 1)
        self._names = map("0x{:032x}".format, itertools.count(1))
        self._open: dict[str, tuple[int, LogFilter | None]] = {}

    async def notify(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        for number in self._blocks:
            block = await self._chain.wait_for_block(number)
            for name, (after, wanted) in list(self._open.items()):
                logs = self._chain.database.logs_of(number) if wanted else ()
                found = [log.entry for log in logs if wanted(log)] if wanted else [block.header]
                for result in found:
                    if number > after and name in self._open:
                        params = {"subscription": name, "result": msgspec.Raw(result)}
                        message = {"jsonrpc": "2.0", "method": "eth_subscription", "params": params}
                        await send(msgspec.json.encode(message))

    def _subscribe(self, kind: Any, query: Any = None) -> str:
        if kind not in ("newHeads", "logs"):
            raise ValueError("subscribe to newHeads or logs")
        if len(self._open) >= MAX_SUBSCRIPTIONS:
            raise RejectedError(f"a connection holds at most {MAX_SUBSCRIPTIONS} subscriptions")
        name, wanted = next(self._names), LogFilter(query or {}) if kind == "logs" else None
        self._open[name] = self._chain.head.number, wanted
        return name
