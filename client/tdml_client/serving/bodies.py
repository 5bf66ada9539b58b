"""Reads requests' bodies, within a limit for each and a limit for all that are held at once."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import HttpVersion11
from aiohttp.web import Request, RequestPayloadError

from tdml.core.units import format_bytes
from tdml_client.serving.errors import HttpError, OverloadError, RequestError, TooLargeError

_LARGEST_HELD_AT_ONCE = 8
_MIN_HELD_BYTES = 2**26
_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}


class Bodies:
    def __init__(self, limit_bytes: int, timeout_seconds: float) -> None:
        self.limit_bytes, self._timeout_seconds = limit_bytes, timeout_seconds
        self._free_bytes = max(_LARGEST_HELD_AT_ONCE * limit_bytes, _MIN_HELD_BYTES)

    def check_length(self, request: Request) -> None:
        if (request.content_length or 0) > self.limit_bytes:
            raise self._too_large()

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body, decompressed. It counts as held until the block ends."""
        inflater, pieces, sent_bytes, held_bytes = _inflater(request), [], 0, 0
        seconds = None if request.content.is_eof() else self._timeout_seconds  # saves a timer
        try:
            try:
                async with asyncio.timeout(seconds):
                    await _ask_for_body(request)
                    while piece := await request.content.readany():
                        sent_bytes += len(piece)
                        if inflater:
                            piece = inflater.decompress(piece, self.limit_bytes - held_bytes + 1)
                        held_bytes += len(piece)
                        self._free_bytes -= len(piece)
                        self._check_size(max(sent_bytes, held_bytes))
                        pieces.append(piece)
            except TimeoutError:
                text = f"The body did not arrive within {self._timeout_seconds:g} s."
                raise HttpError(408, text) from None
            except RequestPayloadError:
                raise RequestError("The body is not valid HTTP.") from None
            except zlib.error as error:
                raise RequestError(f"The body cannot be decompressed: {error}.") from None
            if inflater and (not inflater.eof or inflater.unused_data):
                raise RequestError("The body is not exactly one whole compressed stream.")
            body = b"".join(pieces)
            pieces.clear()
            yield body
        finally:
            self._free_bytes += held_bytes

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self.limit_bytes:
            raise self._too_large()
        if self._free_bytes < 0:
            raise OverloadError("Too many large requests are open. Try again shortly.")

    def _too_large(self) -> TooLargeError:
        return TooLargeError(
            f"The request is over the limit of {format_bytes(self.limit_bytes)} "
            f"({self.limit_bytes:,} bytes, uncompressed). Send fewer rows at a time."
        )


async def _ask_for_body(request: Request) -> None:
    expects = request.headers.get("expect", "").lower() == "100-continue"
    if expects and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _inflater(request: Request) -> "zlib._Decompress | None":
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity"):
        return None
    if encoding not in _WINDOW_BITS:
        raise HttpError(415, f"The encoding {encoding[:20]!r} is unknown. Use gzip or deflate.")
    return zlib.decompressobj(_WINDOW_BITS[encoding])
