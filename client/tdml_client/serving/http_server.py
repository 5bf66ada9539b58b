"""Runs the routes on aiohttp, whose parser is in C: HTTP is most of what a small request costs."""

import asyncio
import logging
import socket

from aiohttp import web
from aiohttp.http import HttpProcessingError

_GRACE_SECONDS = 2
_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75
"""Longer than load balancers keep an idle connection, so that they are the ones to close it."""


def _is_own_fault(record: logging.LogRecord) -> bool:
    """The error for malformed HTTP quotes it, and the line that it quotes may hold the token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_log = logging.getLogger(__name__)
_log.addFilter(_is_own_fault)


async def serve(app: web.Application, listener: socket.socket, stop: asyncio.Event) -> None:
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        auto_decompress=False,
        keepalive_timeout=_KEEP_ALIVE_SECONDS,
        shutdown_timeout=_GRACE_SECONDS,
        access_log=None,
        logger=_log,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await stop.wait()
    finally:
        await runner.cleanup()
