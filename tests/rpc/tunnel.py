"""An HTTP proxy on loopback. Whatever host it is asked for, it dials that port on loopback."""

import base64
import contextlib
import os
import select
import socket
import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import quote, urlsplit

PASSWORD = "p@ss:SECRET/word"


class Tunnel:
    """`asked` holds the verb and the host and port of each connection that gave the password."""

    def __init__(self):
        self.asked = []
        self.server = ThreadingTCPServer(("127.0.0.1", 0), _Handler)
        self.server.daemon_threads, self.server.asked = True, self.asked
        self.endpoint = f"127.0.0.1:{self.server.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def name_in(self, monkeypatch, *variables, password=PASSWORD):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in variables:
            monkeypatch.setenv(name, f"http://me:{quote(password, safe='')}@{self.endpoint}")


class _Handler(StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        head = list(iter(lambda: self.rfile.readline().strip(), b""))
        login = base64.b64encode(f"me:{PASSWORD}".encode())
        if not any(line.endswith(b"Basic " + login) for line in head):
            self.wfile.write(
                b"HTTP/1.1 407 Login\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            )
            return
        verb, target, _ = head[0].decode().split()
        url = urlsplit(f"//{target}" if verb == "CONNECT" else target)
        self.server.asked.append((verb, url.netloc))
        client = self.connection
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", url.port)) as far:
            if verb == "CONNECT":
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                far.sendall(b"\r\n".join([*head, b"", b""]))
            while True:
                for source in select.select([client, far], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (far if source is client else client).sendall(data)
