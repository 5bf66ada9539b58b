import base64
import logging
import multiprocessing
import socket
import ssl
import subprocess
import threading
import traceback
from urllib.parse import unquote

import pytest

from tdml.chain.connection import (
    ChainError,
    Connection,
    RevertError,
    RpcRefusedError,
    UnreachableError,
)
from tdml.chain.dev import dev_wallet, fund, refuse_dev_key
from tests.chain.counter import Counter, counts, new_wallet
from tests.chain.fixtures import eventually
from tests.chain.proxy import Proxy, error


def test_a_node_that_is_down_is_reported_without_the_urls_secrets():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        origin = f"127.0.0.1:{bound.getsockname()[1]}"
        connection = Connection(f"http://me:SECRET1@{origin}/v3/SECRET2?key=SECRET3")
        with pytest.raises(UnreachableError, match=f"{origin}: Connection refused") as caught:
            connection.head()
    assert "SECRET" not in "".join(traceback.format_exception(caught.value)) + repr(connection)


def test_credentials_reach_the_node_but_not_its_echo_of_them():
    with Proxy() as proxy:
        proxy.fail("eth_chainId", error("bad key SECRET2"))
        with pytest.raises(RpcRefusedError, match=r"bad key \*\*\*"):
            Connection(proxy.url.replace("//", "//me:p%40ss@") + "/SECRET2/").request("eth_chainId")
        path, headers, _ = proxy.last_request
    assert path == "/SECRET2"
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()


def test_no_library_logs_the_urls_secrets(anvil_url, caplog):
    caplog.set_level(logging.DEBUG)
    connection = Connection(anvil_url.replace("//", "//me:SECRET1@") + "/?key=SECRET2")
    eventually(lambda: connection.heads.wait(None, 1))
    assert {"web3", "urllib3"} <= {record.name.split(".")[0] for record in caplog.records}
    assert "SECRET" not in caplog.text
    assert base64.b64encode(b"me:SECRET1").decode() not in caplog.text


@pytest.mark.parametrize("key", ["SECRET%2fa", "SECRET%7Eb", "SECRETé", "SECRET|d"])
def test_a_key_is_hidden_however_it_is_escaped(key, caplog):
    caplog.set_level(logging.DEBUG)
    with Proxy() as proxy, pytest.raises(RpcRefusedError) as caught:
        proxy.fail("eth_chainId", error(f"bad key {unquote(key)}"))
        Connection(f"{proxy.url}/v2/{key}").request("eth_chainId")
    assert "POST /v2/***" in caplog.text
    assert "SECRET" not in caplog.text + str(caught.value)


def test_an_endless_answer_is_cut_off(monkeypatch):
    monkeypatch.setattr("tdml.chain.jsonrpc.endpoint._MAX_ANSWER_BYTES", 1000)
    with Proxy() as proxy:
        proxy.fail("eth_chainId", {"result": "0" * 2000})
        connection = Connection(proxy.url)
        with pytest.raises(RpcRefusedError, match="over 1000 bytes"):
            connection.request("eth_chainId")


@pytest.mark.parametrize("url", ["", "localhost:8545", "ws://SECRET", "http://h:SECRET", "http://"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ChainError, match="not an http") as caught:
        Connection(url)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    "fault", [None, 429, 502, error("internal error", -32603), error("header not found")]
)
def test_passing_errors_are_retried(dev_url, fault):
    with Proxy(dev_url) as proxy:
        proxy.fail("eth_chainId", fault, times=2)
        connection = Connection(proxy.url + "/")
        assert connection.chain_id == connection.chain_id == 1337
        assert len(proxy.methods) == 3


def test_a_gateways_own_error_is_retried(dev_url):
    with Proxy(dev_url) as proxy:
        proxy.fail("eth_chainId", (503, {"jsonrpc": "2.0", "error": "no upstream"}))
        assert Connection(proxy.url).chain_id == 1337
        proxy.fail("eth_call", (400, {"jsonrpc": "2.0"} | error("execution reverted", 3)))
        with pytest.raises(RevertError):
            Connection(proxy.url).request("eth_call")


def test_https_trusts_the_systems_authorities_and_no_other(dev_url, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=node"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Proxy(dev_url, tls=tls) as proxy:
        with pytest.raises(UnreachableError, match="certificate verify failed"):
            Connection(proxy.url).head()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert Connection(proxy.url).chain_id == 1337


def test_a_silent_node_is_given_up_on():
    released = threading.Event()
    with Proxy() as proxy:
        proxy.faults["eth_chainId"] = lambda *_: released.wait() and None
        with pytest.raises(UnreachableError, match=r"no answer in 1\.5 s"):
            Connection(proxy.url, answer_seconds=1.5).request("eth_chainId")
        released.set()


@pytest.mark.parametrize(
    ("answer", "kind"),
    [(404, RpcRefusedError), (200, RpcRefusedError), ({"result": 7}, UnreachableError)],
)
def test_something_other_than_a_node_gets_a_chain_error(answer, kind):
    with Proxy() as proxy:
        proxy.fail("eth_getBlockByNumber", answer)
        with pytest.raises(kind):
            Connection(proxy.url).head()


def test_a_revert_carries_its_data(chain):
    counter = Counter(chain)
    counter.add()
    with pytest.raises(RevertError) as caught:
        chain.call(counter.address, b"\x01why")
    assert caught.value.data == b"\x01why"
    assert chain.code(counter.address) and not chain.code(new_wallet().address)


@pytest.mark.parametrize(
    "refusal", [error("query returned more than 10000 results", -32005), error("nope"), 413]
)
def test_logs_come_once_each_from_a_node_that_limits_ranges_and_omits_times(dev, refusal):
    def limited(params, forward):
        if int(params[0]["toBlock"], 16) - int(params[0]["fromBlock"], 16) >= 3:
            return refusal
        return {"result": [log | {"blockTimestamp": None} for log in forward()["result"]]}

    counter = Counter(dev)
    span = (counter.addresses, counter.first_block, counter.add(11).block)
    with Proxy(dev.origin) as proxy:
        proxy.faults["eth_getLogs"] = limited
        logs = Connection(proxy.url).logs(*span)
    assert counts(logs) == list(range(1, 12))
    assert logs == dev.logs(*span)


def test_a_forked_child_opens_its_own_socket(dev_url):
    with Proxy(dev_url) as proxy:
        connection = Connection(proxy.url)
        connection.head()
        parent = proxy.last_request[2]
        child = multiprocessing.get_context("fork").Process(target=connection.head)
        child.start()
        child.join()
        assert child.exitcode == 0 and proxy.last_request[2] != parent
        connection.head()
        assert proxy.last_request[2] == parent


def test_funding_adds_to_a_balance(chain):
    address = new_wallet().address
    fund(chain, address, 5)
    fund(chain, address, 7)
    assert chain.balance(address) == 12
    refuse_dev_key(dev_wallet(0), chain)


def test_a_real_chain_gets_neither_dev_keys_nor_play_money():
    with Proxy() as proxy:
        proxy.fail("eth_chainId", {"result": "0x1"})
        proxy.fail("web3_clientVersion", error("no such method", -32601))
        connection = Connection(proxy.url)
        refuse_dev_key(new_wallet(), connection)
        with pytest.raises(ChainError, match="key is public"):
            refuse_dev_key(dev_wallet(1023), connection)
        with pytest.raises(ChainError, match="no play money"):
            fund(connection, new_wallet().address, 1)
