"""Each kind of connection through a proxy that wants a password. All of them end on loopback."""

import logging
import ssl
import subprocess
from contextlib import closing

import pytest

from tdml.chain.connection import Connection, UnreachableError
from tdml.core import TdmlError
from tdml.core.proxies import proxy_for, tunnel_for
from tdml.rpc import PeerUnreachableError
from tdml.rpc.bucket_http import UnusableBucketError
from tests.chain.fixtures import dev_url, eventually  # noqa: F401
from tests.chain.proxy import Proxy
from tests.rpc.calls import ECHO, Node, Note
from tests.rpc.test_bucket_http import Server, get
from tests.rpc.tunnel import Tunnel


@pytest.fixture
def tunnel(monkeypatch, caplog):
    """Loopback stands in for other machines."""
    caplog.set_level(logging.DEBUG)
    for module in ("tdml.core.proxies", "tdml.chain.jsonrpc.endpoint"):
        monkeypatch.setattr(f"{module}.is_loopback", lambda _: False)
    with Tunnel() as tunnel:
        tunnel.name_in(monkeypatch, "HTTP_PROXY", "HTTPS_PROXY")
        yield tunnel
    assert not any("SECRET" in record.getMessage() for record in caplog.get_records("call"))


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """For a server called localhost, which this process trusts."""
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=node"
    command += " -addext subjectAltName=DNS:localhost"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr("tdml.rpc.bucket_http._tls_context", ssl.create_default_context)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


@pytest.fixture
def bucket():
    with closing(Server()) as server:
        server.answer = [b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"]
        yield server


def test_rpc_calls_and_the_subscription_go_through_it(tunnel, dev_url):  # noqa: F811
    with Proxy(dev_url) as chain:
        connection = Connection(chain.url)
        assert connection.chain_id == 1337
        eventually(lambda: connection.heads.wait(None, 1))
    assert {verb for verb, _ in tunnel.asked} == {"POST", "CONNECT"}


def test_an_https_node_is_reached_by_connect_unless_no_proxy_lists_it(tunnel, tls, monkeypatch):
    with Proxy(tls=tls) as chain:
        chain.faults["eth_chainId"] = lambda *_: {"result": "0x1"}
        url = chain.url.replace("127.0.0.1", "localhost")
        assert Connection(url).chain_id == 1
        monkeypatch.setenv("NO_PROXY", "example.org, localhost")
        assert Connection(url).chain_id == 1
        assert tunnel.asked == [("CONNECT", url.removeprefix("https://"))]

        monkeypatch.setattr("tdml.chain.jsonrpc.provider._RETRY_SECONDS", 0)
        tunnel.name_in(monkeypatch, "https_proxy", password="WRONG-SECRET")
        with pytest.raises(UnreachableError, match=f"proxy http://{tunnel.endpoint}.*407") as error:
            Connection(url).head()
        assert "SECRET" not in str(error.value)


def test_a_channel_to_a_peer_goes_through_it(tunnel, monkeypatch):
    with Node() as node:
        assert node.peer().call(ECHO, Note("hi"), timeout=5).text == "hi"
        assert tunnel.asked == [("CONNECT", node.endpoint)]
        tunnel.name_in(monkeypatch, "HTTPS_PROXY", password="WRONG-SECRET")
        with pytest.raises(PeerUnreachableError, match="407") as error:
            node.peer().call(ECHO, Note(), timeout=5)
        assert "SECRET" not in str(error.value)


def test_it_is_asked_only_for_a_bucket_address_that_was_checked(tunnel, bucket, tls, monkeypatch):
    bucket.tls, host = tls, f"localhost:{bucket.port}"
    with pytest.raises(UnusableBucketError, match="private address"):
        get(f"https://{host}/blob")
    with pytest.raises(UnusableBucketError, match="does not use TLS"):
        get(f"http://{host}/blob")
    assert not tunnel.asked
    assert get(f"https://{host}/blob", host) == b"ok"
    monkeypatch.setattr("tdml.rpc.bucket_http.is_public", lambda _: True)
    assert get(f"https://{host}/blob") == b"ok"
    assert tunnel.asked[0][1] == host and tunnel.asked[1][1] in (
        bucket.host,
        f"[::1]:{bucket.port}",
    )


def test_a_local_proxy_that_cannot_reach_a_local_chain_is_skipped(dev_url, monkeypatch):  # noqa: F811
    with Tunnel() as tunnel:
        tunnel.name_in(monkeypatch, "HTTP_PROXY", password="wrong")
        assert Connection(dev_url).chain_id == 1337


def test_which_addresses_take_the_proxy(monkeypatch):
    with Tunnel() as tunnel:
        tunnel.name_in(monkeypatch)
    monkeypatch.setenv("HTTPS_PROXY", "me:SECRET@proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", ".inside.invalid,10.0.0.0/8")
    assert "SECRET" not in repr(proxy_for("https://rpc.invalid"))
    assert tunnel_for("node.invalid", 7000).origin == "http://proxy.invalid:3128"
    direct = "localhost 127.0.0.2 [::1] a.inside.invalid 10.1.2.3"
    assert not any(proxy_for(f"https://{host}:1") for host in direct.split())
    assert proxy_for("http://rpc.invalid") is None
    for unusable in ("socks5://me:SECRET@proxy.invalid", "http://me:SECRET/1@proxy.invalid"):
        monkeypatch.setenv("HTTPS_PROXY", unusable)
        with pytest.raises(TdmlError, match="HTTPS_PROXY does not name") as error:
            proxy_for("https://rpc.invalid")
        assert "SECRET" not in str(error.value)
