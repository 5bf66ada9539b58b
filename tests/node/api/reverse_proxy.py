"""A reverse proxy on loopback that serves one upstream under a path prefix, and nothing else."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/team/tdml"


@contextlib.contextmanager
def reverse_proxy(port, *, tells_prefix=True, strips_prefix=True, buffers=False):
    """Yields its URL, with the prefix. One that `buffers` never passes the event stream on."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(PREFIX):
                self.send_error(404)
                return
            path = "/" + self.path.removeprefix(PREFIX).removeprefix("/")
            told = {"X-Forwarded-Prefix": PREFIX} if tells_prefix else {}
            upstream = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
            with contextlib.closing(upstream), contextlib.suppress(OSError):
                upstream.request("GET", path if strips_prefix else self.path, headers=told)
                self._relay(upstream.getresponse())

        def _relay(self, response):
            if buffers and "event-stream" in response.getheader("content-type", ""):
                stopped.wait()
                return
            self.send_response(response.status)
            for name, value in response.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while not stopped.is_set() and (data := response.read1()):
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    stopped = threading.Event()
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{PREFIX}"
        finally:
            stopped.set()
            server.shutdown()
