"""Serves the chain over HTTP and WebSocket on one port. One thread does everything, in turn."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import WSMsgType, web

from tdml.core.listeners import listen, url_of
from tdml_node.devchain import jsonrpc
from tdml_node.devchain.chain import Chain
from tdml_node.devchain.database import Database
from tdml_node.devchain.methods import Methods
from tdml_node.devchain.subscriptions import Subscriptions

MAX_REQUEST_BYTES = 1 << 20
MAX_CONNECTIONS = 512
IDLE_SECONDS = 120.0


def serve(folder: Path, host: str, port: int, ready: Callable[[str], None]) -> None:
    """Run the chain in `folder` until SIGTERM or Ctrl-C. Port 0 picks a free one.

    `ready` gets the URL once requests are taken. The caller keeps other processes off the folder.
    """
    with contextlib.closing(Database(folder)) as database, contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_serve(Chain(database), host, port, ready))


async def _serve(chain: Chain, host: str, port: int, ready: Callable[[str], None]) -> None:
    listener = listen(host, port)
    stop, runner = asyncio.Event(), web.ServerRunner(_Server(chain), shutdown_timeout=0.01)
    with contextlib.suppress(RuntimeError):  # Only the main thread can take signals.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        ready(url_of(host, listener))
        await stop.wait()
    finally:
        await runner.cleanup()


class _Server(web.Server):
    def __init__(self, chain: Chain) -> None:
        super().__init__(
            self._handle,
            handler_cancellation=True,
            keepalive_timeout=IDLE_SECONDS,
            auto_decompress=False,
            access_log=None,
        )
        self._chain, self._methods = chain, Methods(chain).table

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self.connections) > MAX_CONNECTIONS:
            transport.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # No web page may drive the chain. A page cannot open a WebSocket without an Origin header,
        # or post application/json to another site.
        if request.method == "GET":
            if "Origin" in request.headers:
                return _refusal(403, "web pages may not connect: send no Origin header")
            return await self._websocket(request)
        if (size := request.content_length) is None:
            return _refusal(411, "a request needs a Content-Length")
        if size > MAX_REQUEST_BYTES:
            return _refusal(413, f"request too large: {size} bytes, over {MAX_REQUEST_BYTES}")
        if request.content_type != "application/json":
            return _refusal(415, "send Content-Type: application/json")
        async with asyncio.timeout(IDLE_SECONDS):
            answer = await jsonrpc.answer(self._methods, await request.content.readexactly(size))
            response = web.Response(body=answer, content_type="application/json")
            with contextlib.suppress(ConnectionError):  # Clients may hang up at any time.
                await response.prepare(request)
                await response.write_eof()
        return response

    async def _websocket(self, request: web.BaseRequest) -> web.StreamResponse:
        peer = web.WebSocketResponse(
            heartbeat=IDLE_SECONDS, max_msg_size=MAX_REQUEST_BYTES, compress=False
        )
        await peer.prepare(request)
        subscriptions = Subscriptions(self._chain)
        send = partial(peer.send_frame, opcode=WSMsgType.TEXT)
        try:
            async with asyncio.TaskGroup() as tasks:
                notifying = tasks.create_task(subscriptions.notify(send))
                while (message := await peer.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    body = message.data.encode() if message.type is WSMsgType.TEXT else message.data
                    await send(await jsonrpc.answer(self._methods | subscriptions.table, body))
                notifying.cancel()
        except* ConnectionError:
            pass
        return peer


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response(jsonrpc.failure(None, -32600, message), status=status)
