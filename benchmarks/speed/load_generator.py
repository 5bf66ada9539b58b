"""Callers that each keep one request of one row open, in the Open Inference Protocol's binary form.

Requests are encoded beforehand and answers are checked afterwards, so that the generator takes
little of the cores that it shares with the server.
"""

import asyncio
import itertools
import json
import re
import time
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
from torch import Tensor

from benchmarks.speed.served_models import NAME

_DATATYPES = {"float32": "FP32", "int64": "INT64"}
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)
_TOLERANCE = 1e-4
"""Kernels round differently for each size of batch."""


class Call(NamedTuple):
    row: int
    began: float
    ended: float
    body: bytes | None
    """None if the request was lost: refused, or cut off."""


class LoadGenerator:
    def __init__(self, rows: dict[str, Tensor], expected: Tensor) -> None:
        self._expected = expected.numpy()
        self._requests = [_encode(rows, row) for row in range(len(expected))]

    def run(self, urls: Sequence[str], callers: int, seconds: float) -> list[Call]:
        """The callers are dealt evenly over the URLs. Each waits for its last answer."""
        calls: list[Call] = []
        rows, end = itertools.cycle(range(len(self._requests))), time.perf_counter() + seconds

        async def call(url: str) -> None:
            address = urlsplit(url)
            reader, writer = await asyncio.open_connection(address.hostname, address.port)
            while (began := time.perf_counter()) < end:
                writer.write(self._requests[row := next(rows)])
                try:
                    head = await reader.readuntil(b"\r\n\r\n")
                    body = await reader.readexactly(int(_LENGTH.findall(head)[0]))
                except (OSError, asyncio.IncompleteReadError):
                    calls.append(Call(row, began, time.perf_counter(), None))
                    break
                answered = head.startswith(b"HTTP/1.1 200")
                calls.append(Call(row, began, time.perf_counter(), body if answered else None))
            writer.close()

        async def call_all() -> None:
            await asyncio.gather(*(call(urls[n % len(urls)]) for n in range(callers)))

        asyncio.run(call_all())
        return calls

    def count_faults(self, calls: Sequence[Call]) -> int:
        """Those that were lost, or got another output than the model's own for their row."""
        return sum(not self._is_right(each) for each in calls)

    def _is_right(self, call: Call) -> bool:
        expected = self._expected[call.row]
        if call.body is None:
            return False
        found = np.frombuffer(call.body[-expected.nbytes :], expected.dtype)
        return bool(np.abs(found - expected).max() <= _TOLERANCE)


def _encode(rows: dict[str, Tensor], row: int) -> bytes:
    arrays = {name: column[row : row + 1].numpy() for name, column in rows.items()}
    inputs = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": _DATATYPES[array.dtype.name],
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([text, *(array.tobytes() for array in arrays.values())])
    head = (
        f"POST /v2/models/{NAME}/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Inference-Header-Content-Length: {len(text)}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
