import socket

import pytest

from tdml.core import TdmlError
from tdml_node.runtime.endpoints import advertised_endpoint, choose_bind


@pytest.fixture(autouse=True)
def no_real_lookups(monkeypatch):
    def look_up(host, _):
        if host.endswith(".invalid"):
            raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.mark.parametrize(
    ("bind", "advertise", "bound", "dialled"),
    [
        (None, None, "127.0.0.1:0", "127.0.0.1:99"),
        ("[::1]", None, "[::1]:0", "[::1]:99"),
        (None, "node.example:7000", "0.0.0.0:7000", "node.example:7000"),
        (None, "node.example", "0.0.0.0:0", "node.example:99"),
        (None, "[2001:db8::1]", "[::]:0", "[2001:db8::1]:99"),
        (None, "localhost:7000", "localhost:7000", "localhost:7000"),
        ("127.0.0.1:7000", "tunnel.example:443", "127.0.0.1:7000", "tunnel.example:443"),
    ],
)
def test_the_bound_address_follows_the_advertised_one(bind, advertise, bound, dialled):
    assert choose_bind(bind, advertise) == bound
    assert advertised_endpoint(bound, advertise, 99) == dialled


@pytest.mark.parametrize(
    ("bind", "advertise", "cause"),
    [
        ("[::]:7000", None, "Nobody can dial"),
        (None, "0.0.0.0:7000", "Nobody can dial"),
        (None, "node.example:0", "port 0"),
        (None, "https://node.example/", "no scheme"),
        ("7000", None, "a host and a port"),
        ("127.0.0.1:70000", None, "up to 65535"),
        ("0.0.0.0:0", "node.example:7000", "at random"),
        ("127.0.0.1:7000", "node.example", "listens on 127.0.0.1 alone"),
        (None, "node.invalid:7000", "does not resolve"),
    ],
)
def test_an_address_that_nobody_could_dial_is_refused(bind, advertise, cause):
    with pytest.raises(TdmlError, match=cause):
        choose_bind(bind, advertise)
