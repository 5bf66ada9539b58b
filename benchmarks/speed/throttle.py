"""A loopback proxy that counts bytes, and can put each process behind a slow link."""

import contextlib
import queue
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

import psutil

_PIECE_BYTES = 64 * 1024
_BUFFER_SECONDS = 0.05
"""What a link queues before it holds its sender back. It keeps a busy machine from idling it."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return int(placeholder.getsockname()[1])


class Links:
    """One link for each process, shared by all its connections. They are fast until set."""

    def __init__(self) -> None:
        self.bits_per_second: int | None = None
        """Each way."""
        self.round_trip_seconds = 0.0
        self._free_at = defaultdict[tuple[int | None, str], float](float)
        self._lock = threading.Lock()

    def reserve(self, lanes: Sequence[tuple[int | None, str]], size_bytes: int) -> float:
        """When so many bytes will have passed those lanes, each a process and "up" or "down"."""
        now = time.monotonic()
        if not self.bits_per_second:
            return now
        with self._lock:
            for lane in lanes:
                start = max(now, self._free_at[lane])
                self._free_at[lane] = start + 8 * size_bytes / self.bits_per_second
            return max(self._free_at[lane] for lane in lanes)


class Throttle:
    """Callers dial `endpoint`, and the real listener binds `target`, on `port` if that is given.

    Bytes cross the caller's link and, with `slow_listener`, the listener's too.
    """

    def __init__(
        self, links: Links | None = None, port: int = 0, *, slow_listener: bool = False
    ) -> None:
        self.links, self._slow_listener = links or Links(), slow_listener
        self.sent_bytes = self.fetched_bytes = 0
        self._socket, self._port = socket.create_server(("127.0.0.1", 0)), port or free_port()
        self.endpoint = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self.target = f"127.0.0.1:{self._port}"
        self._counting = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._socket.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                caller = self._socket.accept()[0]
                threading.Thread(target=self._join, args=(caller,), daemon=True).start()

    def _join(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError), caller:
            time.sleep(self.links.round_trip_seconds)  # TCP's handshake
            with socket.create_connection(("127.0.0.1", self._port)) as listener:
                ends = _processes_at([caller, listener] if self._slow_listener else [caller])
                up, down = (list(zip(ends, ways, strict=False)) for ways in _WAYS)
                back = threading.Thread(
                    target=self._carry, args=(listener, caller, down, False), daemon=True
                )
                back.start()
                self._carry(caller, listener, up, True)
                back.join()

    def _carry(
        self,
        source: socket.socket,
        sink: socket.socket,
        lanes: Sequence[tuple[int | None, str]],
        upwards: bool,
    ) -> None:
        links, in_flight = self.links, queue.Queue[tuple[float, bytes]](maxsize=256)
        arriving = threading.Thread(target=_deliver, args=(in_flight, sink), daemon=True)
        arriving.start()
        with contextlib.suppress(OSError):
            while piece := source.recv(_PIECE_BYTES):
                with self._counting:
                    self.sent_bytes += len(piece) * upwards
                    self.fetched_bytes += len(piece) * (not upwards)
                passed = links.reserve(lanes, len(piece))
                in_flight.put((passed + links.round_trip_seconds / 2, piece))
                _sleep_until(passed - _BUFFER_SECONDS)
        in_flight.put((0.0, b""))
        arriving.join()


_WAYS = ("up", "down"), ("down", "up")
"""For the caller and the listener, the lanes that a call takes, and then its reply."""


def _deliver(in_flight: queue.Queue[tuple[float, bytes]], sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        due, piece = in_flight.get()
        _sleep_until(due)
        with contextlib.suppress(OSError):
            sink.sendall(piece) if piece else sink.shutdown(socket.SHUT_RDWR)
        if not piece:
            return


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


def _processes_at(sockets: Sequence[socket.socket]) -> list[int | None]:
    """At the far end of the first, which was accepted here, and of any other, which was dialled."""
    caller, *dialled = sockets
    wanted = [(caller.getpeername()[1], caller.getsockname()[1])]
    wanted += [(each.getpeername()[1], 0) for each in dialled]
    # By port alone, since gRPC reaches an IPv4 address from an IPv6 socket.
    sockets_open = (each for each in psutil.net_connections("tcp") if each.laddr)
    owners = {(c.laddr[1], c.raddr[1] if c.raddr else 0): c.pid for c in sockets_open}
    return [owners.get(each) for each in wanted]
