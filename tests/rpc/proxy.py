"""A loopback TCP proxy that records, cuts, throttles, freezes and corrupts what passes."""

import socket
import threading
import time
from contextlib import suppress


class Direction:
    """One way through the proxy. Positions count bytes over all its connections."""

    def __init__(self):
        self.recorded = bytearray()
        self.size_bytes = 0
        self.cut_at = None
        self.flip_at = None

    def cut_after(self, size_bytes):
        """Close every connection, once, when this many more bytes have passed."""
        self.cut_at = self.size_bytes + size_bytes

    def flip_after(self, size_bytes):
        """Corrupt the byte that follows this many more."""
        self.flip_at = self.size_bytes + size_bytes


class Proxy:
    """Forwards `endpoint` to `port` on loopback. `up` is towards that port, `down` is back."""

    def __init__(self, port, *, record=True):
        self.port = port
        self.up, self.down = Direction(), Direction()
        self.bytes_per_second = None
        self.on_cut = lambda: None
        self.connections = 0
        self._record = record
        self._lock = threading.Lock()
        self._sockets = set()
        self._flowing = threading.Event()
        self._flowing.set()
        self._door = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._door.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def traffic(self):
        return bytes(self.up.recorded + self.down.recorded)

    def cut(self):
        """Close the connections that are open. New ones are still accepted."""
        for end in list(self._sockets):
            _shut(end)

    def freeze(self):
        """Pass nothing and close nothing, like a machine that has lost power."""
        self._flowing.clear()

    def thaw(self):
        self._flowing.set()

    def close(self):
        _shut(self._door)
        self._door.close()
        self.cut()
        self.thaw()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._door.accept()
                self.connections += 1
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.add(end)
            back = threading.Thread(target=self._pump, args=(far, near, self.down), daemon=True)
            back.start()
            self._pump(near, far, self.up)
            back.join()
            self._sockets -= {near, far}

    def _pump(self, source, sink, direction):
        with suppress(OSError):
            while data := bytearray(source.recv(2**16)):
                self._flowing.wait()
                cut = self._meddle(data, direction)
                sink.sendall(data)
                if cut:
                    self.on_cut()
                    self.cut()
                    break
                if self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
        self._flowing.wait()
        _shut(source)
        _shut(sink)

    def _meddle(self, data, direction):
        with self._lock:
            start = direction.size_bytes
            cut = direction.cut_at is not None and direction.cut_at <= start + len(data)
            if cut:
                del data[direction.cut_at - start :]
                direction.cut_at = None
            if direction.flip_at is not None and direction.flip_at < start + len(data):
                data[direction.flip_at - start] ^= 1
                direction.flip_at = None
            direction.size_bytes += len(data)
            if self._record:
                direction.recorded += data
            return cut


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
