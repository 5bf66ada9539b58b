import pytest

from tdml.crypto.keys import Identity
from tdml.rpc import Listener, Method, Peer, RefusedError
from tests.wallets import seeded_wallet

ASK = Method("ask", str, str)


def test_one_port_answers_each_scope_with_its_own_handlers():
    identity = Identity(seeded_wallet())
    first, second = (Listener(identity, "127.0.0.1:0") for _ in range(2))
    first.serve(ASK, lambda *_: "first")
    second.serve(ASK, lambda *_: "second")
    first.mount("later", second)
    endpoint = f"127.0.0.1:{first.start()}"

    def ask(scope):
        with Peer(seeded_wallet(), endpoint, identity.certificate, scope) as peer:
            return peer.call(ASK, "", timeout=60)

    try:
        assert (ask(""), ask("later")) == ("first", "second")
        with pytest.raises(RefusedError, match="does not serve 'unknown/ask'"):
            ask("unknown")
    finally:
        first.stop()
