"""How gRPC is set up: TLS, keepalives, reconnection and limits."""

import os
import re
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Protocol, TypeVar

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from tdml.core import FormatError, TdmlError
from tdml.core.proxies import tunnel_for
from tdml.crypto.keys import CERTIFICATE_NAME, Identity
from tdml.rpc import limits

T = TypeVar("T")
_Options = dict[str, int | str]

_SETTINGS = {
    "GRPC_VERBOSITY": "NONE",
    # gRPC for Python has no minimum version. This list governs TLS 1.2 alone. It is gRPC's own less
    # the suites for ECDSA certificates, which leaves TLS 1.3 for ours.
    "GRPC_SSL_CIPHER_SUITES": "ECDHE-RSA-AES128-GCM-SHA256:ECDHE-RSA-AES256-GCM-SHA384",
}
_starting = threading.Lock()


class Channel(Protocol):
    """A gRPC channel whose messages are plain bytes."""

    def unary_unary(self, method: str) -> "grpc.UnaryUnaryMultiCallable[bytes, bytes]": ...
    def unary_stream(self, method: str) -> "grpc.UnaryStreamMultiCallable[bytes, bytes]": ...
    def stream_unary(self, method: str) -> "grpc.StreamUnaryMultiCallable[bytes, bytes]": ...
    def stream_stream(self, method: str) -> "grpc.StreamStreamMultiCallable[bytes, bytes]": ...
    def close(self) -> None: ...


def parse_endpoint(endpoint: str) -> tuple[str, int]:
    """Endpoints come from the chain, where anyone can write one of gRPC's `unix:` targets."""
    match = re.fullmatch(r"([\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\]):(\d{1,5})", endpoint, re.ASCII)
    if not match or int(match[2]) > 65535:
        raise FormatError(
            f"{endpoint[:80]!r} is not an endpoint. Write host:port, such as 127.0.0.1:7000 or "
            "[::1]:7000."
        )
    return match[1], int(match[2])


def open_channel(endpoint: str, certificate: bytes) -> Channel:
    """A channel that trusts this certificate and no other. It connects on its first call."""
    host, port = parse_endpoint(endpoint)
    _check_certificate(certificate)
    options = _shared_options() | {
        "grpc.ssl_target_name_override": CERTIFICATE_NAME,
        "grpc.enable_http_proxy": 0,
        "grpc.enable_retries": 0,
        "grpc.service_config_disable_resolution": 1,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 400,  # gRPC adds up to a fifth, as jitter
        "grpc.dns_min_time_between_resolutions_ms": 2000,
        "grpc.client_idle_timeout_ms": _milliseconds(limits.IDLE_SECONDS),
    }
    if proxy := tunnel_for(host.strip("[]"), port):
        options |= {"grpc.enable_http_proxy": 1, "grpc.http_proxy": proxy.url}
    _start_grpc()
    credentials = grpc.ssl_channel_credentials(_pem(certificate))
    return grpc.secure_channel(f"dns:///{host}:{port}", credentials, list(options.items()))


def open_server(identity: Identity, bind: str) -> tuple[grpc.Server, int]:
    """A server that is bound but not started, and its port."""
    host, port = parse_endpoint(bind)
    _start_grpc()
    options = _shared_options() | {
        "grpc.so_reuseport": 0,
        "grpc.http2.max_ping_strikes": 0,  # the default hangs up on a long poll for its pings
        "grpc.max_allowed_incoming_connections": limits.MAX_CONNECTIONS,
        "grpc.server_handshake_timeout_ms": _milliseconds(limits.OPENING_SECONDS),
        "grpc.max_connection_idle_ms": _milliseconds(3 * limits.IDLE_SECONDS),
    }
    server = grpc.server(
        _ThreadPerCall(),
        options=list(options.items()),
        maximum_concurrent_rpcs=limits.MAX_CALLS + limits.MAX_STANDING_CALLS,
    )
    credentials = grpc.ssl_server_credentials(
        [(identity.tls_key_pem(), _pem(identity.certificate))]
    )
    try:
        return server, server.add_secure_port(f"{host}:{port}", credentials)
    except RuntimeError:
        raise TdmlError(
            f"Cannot listen on {bind}: the port is in use, or the address is not this machine's. "
            "Choose another port, or 0 for any free one."
        ) from None


class _ThreadPerCall(ThreadPoolExecutor):
    """Python waits for a pool's threads at exit, so one long poll would hold up Ctrl-C."""

    def submit(self, work: Callable[..., T], /, *args: object, **kwargs: object) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="tdml-call", daemon=True).start()
        return future


@cache
def _start_grpc() -> None:
    """gRPC reads some settings only from the environment, and once. Child processes get none."""
    with _starting:
        added = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
        os.environ.update(added)
        try:
            grpc.insecure_channel("127.0.0.1:1").close()  # It connects only for a call.
        finally:
            for name in added:
                del os.environ[name]


def _shared_options() -> _Options:
    return {
        "grpc.max_receive_message_length": limits.MAX_MESSAGE_BYTES,
        "grpc.compression_enabled_algorithms_bitset": 1,  # none: a small message stays small
        "grpc.keepalive_time_ms": _milliseconds(limits.KEEPALIVE_SECONDS),
        "grpc.keepalive_timeout_ms": _milliseconds(limits.KEEPALIVE_ANSWER_SECONDS),
        "grpc.http2.ping_timeout_ms": _milliseconds(limits.KEEPALIVE_ANSWER_SECONDS),
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_pings_without_data": 0,
    }


def _check_certificate(certificate: bytes) -> None:
    try:
        key = x509.load_der_x509_certificate(certificate).public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise FormatError(
            f"These {len(certificate)} bytes are not a node's certificate. "
            "The node must register again."
        )


def _pem(certificate: bytes) -> bytes:
    return ssl.DER_cert_to_PEM_cert(certificate).encode()


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
