"""JSON-RPC 2.0: requests, batches and error codes, whatever carries them."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from tdml.core import StorageError
from tdml.core.records import OpenRecord
from tdml_node.devchain.transactions import RejectedError

MAX_BATCH_CALLS = 100

_MAX_BRACKETS = 4096

_log = logging.getLogger(__name__)

Table = dict[str, Callable[..., object]]
"""Methods by name. They raise `ValueError`, `TypeError` or `KeyError` at malformed parameters."""


class _Request(OpenRecord, frozen=True):
    method: str
    params: list[Any] | None = None
    id: int | str | None = None


async def answer(methods: Table, body: bytes) -> bytes:
    return msgspec.json.encode(await _answer(methods, body))


def failure(request_id: int | str | None, code: int, message: str, **extra: str) -> object:
    error = {"code": code, "message": message, **extra}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


async def _answer(methods: Table, body: bytes) -> object:
    # py-evm lifts Python's recursion limit so far that deep nesting would overflow the C stack.
    if body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        return failure(None, -32600, f"request too large: over {_MAX_BRACKETS} lists and objects")
    try:
        parsed = msgspec.json.decode(body, type=_Request | list[_Request])
    except msgspec.ValidationError as error:
        return failure(None, -32600, f"invalid request: {error}")
    except (msgspec.DecodeError, UnicodeDecodeError):
        return failure(None, -32700, "parse error: the body is not JSON")
    if isinstance(parsed, _Request):
        return await _dispatch(methods, parsed)
    if not 0 < len(parsed) <= MAX_BATCH_CALLS:
        return failure(None, -32600, f"a batch holds 1 to {MAX_BATCH_CALLS} calls")
    return [await _dispatch(methods, request) for request in parsed]


async def _dispatch(methods: Table, request: _Request) -> object:
    if request.method not in methods:
        return failure(request.id, -32601, f"the method {request.method[:80]} does not exist")
    try:
        result = methods[request.method](*request.params or ())
        result = await result if asyncio.iscoroutine(result) else result
        return {"jsonrpc": "2.0", "id": request.id, "result": result}
    except RejectedError as error:
        if error.revert_data is not None:
            return failure(request.id, 3, str(error), data="0x" + error.revert_data.hex())
        return failure(request.id, -32000, str(error))
    except (TypeError, ValueError, KeyError) as error:
        return failure(request.id, -32602, f"invalid params: {error}")
    except StorageError as error:
        _log.error("%s.", error)
        return failure(request.id, -32603, str(error))
    except Exception as error:
        _log.exception("%s failed.", request.method)
        return failure(request.id, -32603, f"internal error: {type(error).__name__}")
