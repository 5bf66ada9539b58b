"""Following a presigned URL that a peer chose.

A channel to a node is pinned to its certificate, so it can reach nothing else. A URL has no such
pin. It is followed only to a public address over TLS, or to a host that the operator has listed,
and never through a redirect. No error quotes it, and `http.client` logs nothing, unlike urllib3.

A proxy is asked for the address that was checked, so it cannot resolve the name to another.
"""

import http.client
import ipaddress
import os
import re
import socket
import ssl
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlsplit

from tdml.core import Bytes, FormatError, TdmlError
from tdml.core.proxies import Proxy, tunnel_for
from tdml.core.streams import PIECE_BYTES
from tdml.rpc.transport import parse_endpoint

CONNECT_SECONDS = 5.0

_PORTS = {"https": 443, "http": 80}
_UNICAST_IPV6 = ipaddress.ip_network("2000::/3")
_OFF, _ON = ("0", "false", "f", "no", "n", "off"), ("", "1", "true", "t", "yes", "y", "on")


class BucketError(TdmlError):
    """A request to a bucket failed. Another try, with a new URL, may not."""


class UnusableBucketError(BucketError):
    """It cannot be reached, may not be, or redirects."""


@dataclass(frozen=True)
class BucketPolicy:
    enabled: bool = True
    trusted: frozenset[str] = frozenset()
    """Each as `host:port`. These may be private, and need no TLS."""

    @staticmethod
    def from_environment() -> "BucketPolicy":
        """The variables behind a node's options, for a client, which has no such options."""
        switch = os.environ.get("TDML_PRESIGNED_URLS", "").strip().lower()
        if switch not in (*_ON, *_OFF):
            raise TdmlError(f"TDML_PRESIGNED_URLS is {switch[:40]!r}. Set it to 0 or 1.")
        return BucketPolicy(switch in _ON, parse_hosts(os.environ.get("TDML_TRUSTED_BUCKETS", "")))


def parse_hosts(text: str) -> frozenset[str]:
    try:
        endpoints = list(map(parse_endpoint, text.lower().replace(",", " ").split()))
    except FormatError as error:
        raise TdmlError(f"Cannot read the trusted buckets. {error}") from None
    return frozenset(f"{host}:{port}" for host, port in endpoints)


def is_public(address: str) -> bool:
    """An IPv6 address that stands for an IPv4 one is not, since that one may be private."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address) and (ip not in _UNICAST_IPV6 or ip.sixtofour):
        return False
    return ip.is_global and not ip.is_multicast


@dataclass(frozen=True)
class _Origin:
    host: str
    port: int
    tls: bool

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class BucketConnection:
    """For one thread. It keeps its socket from one request to the next."""

    def __init__(self, policy: BucketPolicy, timeout: float) -> None:
        """`timeout` is the longest silence."""
        self._policy, self._timeout = policy, timeout
        self._open: tuple[_Origin, http.client.HTTPConnection] | None = None

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def get(self, url: str, offset: int = 0) -> Iterator[bytes]:
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        with self._request("GET", url, headers, None, 206 if offset else 200) as response:
            if response.length is None:
                raise BucketError("The bucket does not say how long its answer is.")
            while response.length:
                if not (piece := response.read1(PIECE_BYTES)):
                    raise BucketError("The bucket hung up.")
                yield piece

    def put(self, url: str, pieces: Iterable[Bytes], size_bytes: int) -> None:
        with self._request("PUT", url, {"Content-Length": str(size_bytes)}, pieces, 200):
            pass

    @contextmanager
    def _request(
        self, verb: str, url: str, headers: dict[str, str], body: Iterable[Bytes] | None, due: int
    ) -> Iterator[http.client.HTTPResponse]:
        origin, host_header, target = _parse(url)
        reusable = False
        try:
            connection = self._connection(origin)
            connection.request(verb, target, body, {"Host": host_header, **headers})
            with self._response(connection) as response:
                if response.status != due:
                    kind = UnusableBucketError if 300 <= response.status < 400 else BucketError
                    raise kind(f"The bucket at {origin} answers with status {response.status}.")
                yield response
                reusable = response.length == 0 and not response.will_close
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BucketError(f"A request to {origin} failed: {_cause(error)}.") from None
        finally:
            if not reusable:
                self.close()

    def _response(self, connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
        """A socket's timeout alone would wait for ever on headers that come a byte at a time."""

        def hang_up(line: socket.socket = connection.sock) -> None:
            with suppress(OSError):
                socket.socket.shutdown(line, socket.SHUT_RDWR)

        deadline = threading.Timer(self._timeout, hang_up)
        deadline.daemon = True
        deadline.start()
        try:
            return connection.getresponse()
        finally:
            deadline.cancel()

    def _connection(self, origin: _Origin) -> http.client.HTTPConnection:
        if self._open is None or self._open[0] != origin:
            self.close()
            connection = http.client.HTTPConnection(origin.host, origin.port)
            connection.auto_open = 0  # it would look the name up again, and get another answer
            connection.sock = self._connect(origin)
            self._open = origin, connection
        return self._open[1]

    def _connect(self, origin: _Origin) -> socket.socket:
        failure: Exception = OSError()
        try:
            proxy = tunnel_for(origin.host, origin.port, "https" if origin.tls else "http")
        except TdmlError as error:
            raise UnusableBucketError(str(error)) from None
        by_name = proxy and str(origin) in self._policy.trusted  # Only the proxy may know it.
        for address in [origin.host] if by_name else self._addresses(origin)[:3]:
            try:
                line = _dial(address, origin.port, proxy)
                line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if origin.tls:
                    line = _tls_context().wrap_socket(line, server_hostname=origin.host)
            except (OSError, http.client.HTTPException) as error:
                failure = error
            else:
                line.settimeout(self._timeout)
                return line
        route = f"{origin} through {proxy.origin}" if proxy else origin
        raise UnusableBucketError(f"Cannot reach the bucket at {route}: {_cause(failure)}.")

    def _addresses(self, origin: _Origin) -> list[str]:
        trusted = str(origin) in self._policy.trusted
        way_out = f"To use it all the same, add {origin} to TDML_TRUSTED_BUCKETS."
        if not (trusted or origin.tls):
            raise UnusableBucketError(f"The bucket at {origin} does not use TLS. {way_out}")
        try:
            found = socket.getaddrinfo(origin.host, origin.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise UnusableBucketError(f"The bucket's name {origin} does not resolve.") from None
        addresses = [str(each[4][0]) for each in found]
        if not (trusted or all(map(is_public, addresses))):
            raise UnusableBucketError(f"The bucket at {origin} has a private address. {way_out}")
        return addresses


def _dial(host: str, port: int, proxy: Proxy | None) -> socket.socket:
    if proxy is None:
        return socket.create_connection((host, port), CONNECT_SECONDS)
    tunnel = http.client.HTTPConnection(*proxy.address, timeout=CONNECT_SECONDS)
    tunnel.set_tunnel(host, port, proxy.headers)
    tunnel.connect()
    line: socket.socket = tunnel.sock
    return line


def _parse(url: str) -> tuple[_Origin, str, str]:
    """Where to connect, the `Host` header as it was signed, and the path with its query."""
    with suppress(ValueError, KeyError, FormatError):
        parts = urlsplit(url)
        default_port = _PORTS[parts.scheme]
        origin = _Origin(parts.hostname or "", parts.port or default_port, parts.scheme == "https")
        parse_endpoint(str(origin))
        if "@" not in parts.netloc and parts.path.startswith("/"):
            return origin, parts.netloc, f"{parts.path}?{parts.query}"
    raise UnusableBucketError("The peer sent something that is no URL of a bucket.")


def _cause(error: Exception) -> str:
    """Only the system's own words, since others may quote the URL."""
    if refused := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return f"the proxy answers with status {refused[1]}"
    return (error.strerror if isinstance(error, OSError) else None) or type(error).__name__


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
