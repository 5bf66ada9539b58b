"""A listener on loopback, and ways to call it."""

import time
from contextlib import ExitStack

from tdml.core import Record
from tdml.crypto.keys import Identity
from tdml.rpc import Listener, Method, Peer
from tests.rpc.proxy import Proxy
from tests.wallets import seeded_wallet

MIB = 2**20


class Note(Record, frozen=True):
    text: str = ""


ECHO = Method("echo", Note, Note)
MIRROR = Method("mirror", Note, Note, uploads=True, downloads=True)
CUSTOM = Method("custom", Note, Note, uploads=True, downloads=True)


class FirstReleaseListener(Listener):
    """Has only the first release's one gRPC method."""

    def service(self, details):
        return None


class Node(ExitStack):
    """Serves `ECHO` and `MIRROR`, and keeps in `heard` each call that reached their handlers."""

    def __init__(self, *, first_release=False):
        super().__init__()
        self.first_release = first_release
        self.identity = Identity(seeded_wallet())
        self.wallet = seeded_wallet()
        self.heard = []
        self.port = 0
        self.start()

    def start(self):
        kind = FirstReleaseListener if self.first_release else Listener
        self.listener = kind(self.identity, f"127.0.0.1:{self.port}")
        self.listener.serve(ECHO, self._echo)
        self.listener.serve_stream(MIRROR, self._mirror)
        self.port = self.listener.start()
        self.endpoint = f"127.0.0.1:{self.port}"
        self.callback(self.listener.stop)

    def restart(self):
        self.listener.stop()
        self.start()

    def peer(self, *, via=None, wallet=None):
        endpoint = (via or self).endpoint
        return self.enter_context(Peer(wallet or self.wallet, endpoint, self.identity.certificate))

    def proxy(self):
        return self.enter_context(Proxy(self.port))

    def _echo(self, caller, note):
        self.heard.append((caller, note))
        return note

    def _mirror(self, caller, note, payload):
        pieces = list(payload)
        return self._echo(caller, note), pieces


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
