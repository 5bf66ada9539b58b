"""Every request here goes to a server that the test has started, or is refused before it leaves."""

import logging
import socket
import ssl
import threading
import time
from contextlib import closing, suppress

import pytest

from tdml.core import TdmlError
from tdml.crypto.keys import Identity
from tdml.rpc.bucket_http import (
    BucketConnection,
    BucketError,
    BucketPolicy,
    UnusableBucketError,
    is_public,
)
from tests.wallets import seeded_wallet

SECRET = "X-Amz-Signature=a-secret"


class Server:
    """Gives each connection `answer`, a piece at a time, whatever it asks."""

    def __init__(self):
        self.answer, self.connections, self.tls = [], 0, None
        self._door = socket.create_server(("127.0.0.1", 0))
        self.port = self._door.getsockname()[1]
        self.host = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._door.shutdown(socket.SHUT_RDWR)
        self._door.close()

    def _serve(self):
        with suppress(OSError):
            while line := self._door.accept()[0]:
                self.connections += 1
                with suppress(OSError), line, self._secured(line) as end:
                    end.recv(2**16)
                    for piece in self.answer:
                        end.sendall(piece)

    def _secured(self, line):
        return self.tls.wrap_socket(line, server_side=True) if self.tls else line


@pytest.fixture
def server():
    with closing(Server()) as server:
        server.answer = [b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"]
        yield server


def get(url, *trusted, timeout=10):
    with closing(BucketConnection(BucketPolicy(trusted=frozenset(trusted)), timeout)) as connection:
        return b"".join(connection.get(url))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_no_connection_is_made_to_a_private_address_that_is_not_listed(server, scheme, host):
    with pytest.raises(UnusableBucketError, match="TDML_TRUSTED_BUCKETS"):
        get(f"{scheme}://{host}:{server.port}/blob?{SECRET}", "127.0.0.1:1")
    assert get(f"http://{server.host}/blob?{SECRET}", server.host) == b"ok"
    assert server.connections == 1


def test_only_globally_routed_addresses_are_public():
    private = "0.0.0.0 10.1.2.3 100.64.0.1 169.254.0.7 172.16.0.1 192.168.1.1 224.0.0.1 :: ::1"
    disguised = "fe80::1 fd00::1 ::ffff:10.1.2.3 64:ff9b::a01:203 2002:a01:203::1 2001::1"
    assert not any(map(is_public, f"{private} {disguised}".split()))
    assert is_public("52.0.0.1") and is_public("2600::1")


@pytest.mark.parametrize(
    "form", ["", "ftp://{}/a", "http://user@{}/a", "http://{}", "http://{}99999/a", "http://{}/a b"]
)
def test_a_malformed_url_is_an_error_that_does_not_quote_it(server, form, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(BucketError) as failure:
        get(f"{form.format(server.host)}?{SECRET}", server.host)
    assert SECRET not in f"{failure.value} {caplog.text}"


def test_a_redirect_is_not_followed(server):
    with closing(Server()) as other:
        server.answer = [f"HTTP/1.1 307 Go\r\nLocation: http://{other.host}/\r\n\r\n".encode()]
        with pytest.raises(UnusableBucketError, match="status 307"):
            get(f"http://{server.host}/blob", server.host, other.host)
        assert not other.connections


def test_a_certificate_that_nobody_vouches_for_is_refused(server, tmp_path):
    identity, pem = Identity(seeded_wallet()), tmp_path / "server.pem"
    pem.write_bytes(
        identity.tls_key_pem() + ssl.DER_cert_to_PEM_cert(identity.certificate).encode()
    )
    server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.tls.load_cert_chain(pem)
    with pytest.raises(UnusableBucketError, match="CERTIFICATE_VERIFY_FAILED"):
        get(f"https://{server.host}/blob", server.host)


def test_headers_that_never_end_do_not_hold_a_reader(server):
    def trickle():
        yield b"HTTP/1.1 200 OK\r\nEndless: "
        while True:
            time.sleep(0.01)
            yield b"."

    server.answer = trickle()
    with pytest.raises(BucketError):
        get(f"http://{server.host}/blob", server.host, timeout=0.2)


def test_a_client_reads_the_variables_of_the_nodes_options(monkeypatch):
    monkeypatch.setenv("TDML_TRUSTED_BUCKETS", "MinIO:9000, [::1]:9000")
    monkeypatch.setenv("TDML_PRESIGNED_URLS", "0")
    assert BucketPolicy.from_environment() == BucketPolicy(False, {"minio:9000", "[::1]:9000"})
    monkeypatch.setenv("TDML_TRUSTED_BUCKETS", "https://minio")
    with pytest.raises(TdmlError, match="Write host:port"):
        BucketPolicy.from_environment()
    monkeypatch.setenv("TDML_PRESIGNED_URLS", "never")
    with pytest.raises(TdmlError, match="Set it to 0 or 1"):
        BucketPolicy.from_environment()
