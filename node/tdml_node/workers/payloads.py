"""A message's payload on a worker's pipe: raw bytes, after the record that gives their number."""

import os
import socket
from collections.abc import Iterable
from multiprocessing.connection import Connection

from tdml.core import Bytes

MAX_PAYLOAD_BYTES = 64 * 2**20
"""A larger one goes through the disk, so that a daemon's memory does not grow with the model."""
_BUFFER_BYTES = 4 * 2**20


def widen(pipe: Connection) -> None:
    """So that a writer seldom has to wait for the reader to be scheduled."""
    with socket.socket(fileno=os.dup(pipe.fileno())) as end:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)


def write_payload(pipe: Connection, pieces: Iterable[Bytes]) -> None:
    for piece in pieces:
        left = memoryview(piece)
        while left:
            left = left[os.write(pipe.fileno(), left) :]


def read_payload(pipe: Connection, size_bytes: int) -> bytearray:
    left = memoryview(payload := bytearray(size_bytes))
    while left:
        if not (count := os.readv(pipe.fileno(), [left])):
            raise EOFError
        left = left[count:]
    return payload
