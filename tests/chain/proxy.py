"""A loopback RPC node that stands in front of a real one and misbehaves to order."""

import contextlib
import json
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3


class Proxy:
    """`faults` maps a method to `fault(params, forward)`.

    A fault returns a JSON-RPC answer, an HTTP status, a tuple of status, answer and perhaps
    headers, or None to hang up. The fault for "*" is that of every other method.

    WebSocket is passed on while `websocket` is "open", refused and cut while "closed", and
    swallowed while "silent". While "garbled", the node's heads lack their hash.
    """

    def __init__(self, upstream=None, websocket="open", tls=None):
        self.websocket = websocket if upstream else "closed"
        self.faults = {}
        self.methods = []
        self.last_request = None
        self._upstream = upstream
        self._pool = urllib3.PoolManager(retries=False, maxsize=8)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.websocket = "closed"
        self._server.shutdown()
        self._server.server_close()

    def fail(self, method, answer, *, times=1, after_forwarding=False):
        left = iter(range(times))

        def fault(params, forward):
            if next(left, None) is None:
                return forward()
            if after_forwarding:
                forward()
            return answer

        self.faults[method] = fault

    def answer(self, request):
        def forward():
            try:
                return self._pool.request("POST", self._upstream, json=request).json()
            except urllib3.exceptions.HTTPError:
                return 502

        self.methods.append(request["method"])
        fault = self.faults.get(request["method"]) or self.faults.get("*")
        return fault(request["params"], forward) if fault else forward()

    def relay(self, client, handshake):
        url = urllib3.util.parse_url(self._upstream)
        with contextlib.suppress(OSError), socket.create_connection((url.host, url.port)) as node:
            node.sendall(handshake)
            node.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self.websocket != "closed":
                for source in select.select([client, node], [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if self.websocket == "garbled":
                        data = data.replace(b'"hash"', b'"HASH"')
                    if self.websocket in ("open", "garbled"):
                        (node if source is client else client).sendall(data)


def error(message, code=-32000, **extra):
    return {"error": {"code": code, "message": message, **extra}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.close_connection = True
        if self.server.proxy.websocket == "closed":
            self.send_error(405)
        else:
            lines = [self.requestline, *map(": ".join, self.headers.items()), "", ""]
            self.server.proxy.relay(self.connection, "\r\n".join(lines).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.proxy.last_request = (self.path, self.headers, self.client_address)
        answer = self.server.proxy.answer(request)
        if answer is None:
            self.close_connection = True
            return
        headers = []
        if isinstance(answer, int):
            status, body = answer, "<html>"
        else:
            status, answer, *headers = answer if isinstance(answer, tuple) else (200, answer)
            body = json.dumps(answer)
        self.send_response(status)
        for header in dict(*headers).items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
