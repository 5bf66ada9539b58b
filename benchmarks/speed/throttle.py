"""A loopback proxy that counts bytes, and can give each connection a slow link."""

import contextlib
import socket
import threading
import time

_PIECE_BYTES = 32 * 1024


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return int(placeholder.getsockname()[1])


class Throttle:
    """Callers dial `endpoint`, and the real listener binds `target`."""

    def __init__(self) -> None:
        self.bits_per_second: int | None = None
        self.sent_bytes = self.fetched_bytes = 0
        self._socket, self._port = socket.create_server(("127.0.0.1", 0)), free_port()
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
                listener = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((caller, listener, True), (listener, caller, False)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source: socket.socket, sink: socket.socket, upwards: bool) -> None:
        with contextlib.suppress(OSError), sink:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while piece := source.recv(_PIECE_BYTES):
                with self._counting:
                    self.sent_bytes += len(piece) * upwards
                    self.fetched_bytes += len(piece) * (not upwards)
                if self.bits_per_second:
                    time.sleep(8 * len(piece) / self.bits_per_second)
                sink.sendall(piece)
