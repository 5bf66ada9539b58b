import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat

import psutil
import pytest

from tdml.core import FormatError, TdmlError
from tdml.rpc import (
    Listener,
    NotYetError,
    Peer,
    PeerUnreachableError,
    RefusedError,
    limits,
)
from tests.rpc.calls import CUSTOM, ECHO, MIB, MIRROR, Node, Note, wait_until
from tests.wallets import seeded_wallet


def answers(peer):
    try:
        return peer.call(ECHO, Note(), timeout=5) == Note()
    except (PeerUnreachableError, NotYetError):
        return False


class LongPoll:
    def __init__(self, node):
        self.waiting = []
        self.release = threading.Event()
        node.listener.serve(CUSTOM, self)
        self._pool = node.enter_context(ThreadPoolExecutor(200))
        node.callback(self.release.set)

    def __call__(self, caller, note):
        self.waiting.append(note)
        self.release.wait(30)
        return note

    def start(self, peer, count=1):
        total = len(self.waiting) + count
        calls = [self._pool.submit(self._call, peer, Note(str(n))) for n in range(count)]
        wait_until(lambda: len(self.waiting) == total)
        return calls

    def _call(self, peer, note):
        while True:
            with suppress(NotYetError):
                return peer.call(CUSTOM, note, timeout=30)


def test_200_long_polls_hold_up_nobody(node):
    poll, peer = LongPoll(node), node.peer()
    calls = poll.start(peer, 200)
    assert answers(peer)
    poll.release.set()
    assert [call.result().text for call in calls] == [str(n) for n in range(200)]


@pytest.mark.parametrize(
    ("limit", "refusal", "others_are_served"),
    [
        ("MAX_CALLS", "all the calls that it can take", False),
        ("MAX_CALLS_PER_CALLER", "has 4 calls", True),
    ],
)
def test_calls_past_a_limit_are_refused_at_once(monkeypatch, limit, refusal, others_are_served):
    monkeypatch.setattr(limits, limit, 4)
    with Node() as node:
        poll, peer = LongPoll(node), node.peer()
        poll.start(peer, 4)
        with pytest.raises(NotYetError, match=refusal):
            peer.call(ECHO, Note(), timeout=5)
        assert answers(node.peer(wallet=seeded_wallet())) == others_are_served
        poll.release.set()
        wait_until(lambda: answers(peer))


def test_connections_past_the_limit_are_dropped(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    with Node() as node:
        peers = [node.peer() for _ in range(3)]
        assert [answers(peer) for peer in peers] == [True, True, False]
        peers[0].close()
        wait_until(lambda: answers(peers[2]))


def test_a_call_that_gets_no_answer_times_out(node):
    LongPoll(node)
    for send in (node.peer().call, node.peer().stream):
        with pytest.raises(PeerUnreachableError, match=r"did not answer within 0\.1 s"):
            send(CUSTOM, Note(), timeout=0.1)


def test_a_stream_outlasts_its_timeout_while_it_moves_or_the_caller_is_the_slow_one(node):
    def slowly(pauses):
        for pause in pauses:
            time.sleep(pause)
            yield bytes(MIB)

    def handler(caller, note, payload):
        return Note(str(sum(map(len, payload)))), slowly([0.1] * 8)

    node.listener.serve_stream(CUSTOM, handler)
    reply, pieces = node.peer().stream(CUSTOM, Note(), slowly([0, 0, 0, 0.8]), timeout=0.6)
    assert (int(reply.text), sum(map(len, pieces))) == (4 * MIB, 8 * MIB)


def test_a_peer_that_stops_taking_a_payload_times_out(node):
    proxy = node.proxy()

    def payload():
        yield bytes(3 * MIB)
        proxy.freeze()
        yield from repeat(bytes(MIB))

    with pytest.raises(PeerUnreachableError, match="did not answer"):
        node.peer(via=proxy).stream(MIRROR, Note(), payload(), timeout=0.3)


def test_keepalives_spare_a_long_wait_and_notice_a_dead_peer(monkeypatch):
    monkeypatch.setattr(limits, "KEEPALIVE_SECONDS", 0.1)
    monkeypatch.setattr(limits, "KEEPALIVE_ANSWER_SECONDS", 0.6)
    with Node() as node:
        poll, proxy = LongPoll(node), node.proxy()
        [call] = poll.start(node.peer(via=proxy))
        ping_bytes, before = 39, proxy.up.size_bytes
        wait_until(lambda: call.done() or proxy.up.size_bytes > before + 7 * ping_bytes)
        assert not call.done() and proxy.connections == 1
        proxy.freeze()
        assert isinstance(call.exception(timeout=5), PeerUnreachableError)


def test_a_peer_reconnects_after_a_restart(node):
    peer = node.peer()
    assert answers(peer)
    node.listener.stop()
    with pytest.raises(PeerUnreachableError, match=node.endpoint):
        peer.call(ECHO, Note(), timeout=30)
    node.start()
    wait_until(lambda: answers(peer))


def test_redialling_never_backs_off_for_long(node):
    proxy = node.proxy()
    peer = node.peer(via=proxy)
    proxy.on_cut = lambda: proxy.up.cut_after(1)
    proxy.on_cut()
    # Seven attempts take 2.1 s at the capped pace, and 26 s at gRPC's own.
    wait_until(lambda: not answers(peer) and proxy.connections >= 7, seconds=15)


def test_closing_a_peer_ends_its_calls(node):
    peer = node.peer()
    [call] = LongPoll(node).start(peer)
    peer.close()
    assert isinstance(call.exception(timeout=5), PeerUnreachableError)
    for send in (peer.call, peer.stream):
        with pytest.raises(PeerUnreachableError, match="closed"):
            send(ECHO, Note(), timeout=5)


def test_two_listeners_cannot_share_a_port(node):
    with pytest.raises(TdmlError, match="the port is in use"):
        Listener(node.identity, node.endpoint).start()


def test_no_proxy_is_asked_for_a_peer_on_loopback(node, monkeypatch):
    trap = node.proxy()
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{trap.endpoint}")
    monkeypatch.setenv("no_grpc_proxy", "none.invalid")
    assert answers(node.peer()) and trap.connections == 0


@pytest.mark.parametrize("endpoint", ["", "node", "unix:/tmp/x", "http://a:1", "a:70000", "a:1\n"])
def test_only_a_host_and_port_is_an_endpoint(node, endpoint):
    with pytest.raises(FormatError, match="not an endpoint"):
        Peer(seeded_wallet(), endpoint, node.identity.certificate)


def test_calls_leave_no_threads_or_descriptors_behind(node):
    threads, descriptors = threading.active_count(), psutil.Process().num_fds()
    for _ in range(10):
        with node.peer() as peer:
            peer.stream(MIRROR, Note(), [bytes(3 * MIB)], timeout=5)
            with pytest.raises(RefusedError):
                peer.stream(CUSTOM, Note(), repeat(bytes(MIB)), timeout=5)
    wait_until(lambda: threading.active_count() <= threads)
    wait_until(lambda: psutil.Process().num_fds() <= descriptors)


_FORK_AND_EXIT = """
import os, threading, psutil
from tests.rpc.calls import *
from tdml.rpc import transfer
from tdml.rpc import PeerUnreachableError
from tests.wallets import seeded_wallet

assert psutil.Process().num_threads() == 1
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
node = Node()
node.listener.serve(CUSTOM, lambda *_: threading.Event().wait())
assert node.peer().call(ECHO, Note("hi"), timeout=5).text == "hi"
stranger = Identity(seeded_wallet()).certificate
for peer in (node.peer(), Peer(seeded_wallet(), node.endpoint, stranger)):
    try:
        peer.call(CUSTOM, Note(), timeout=0.2)
    except PeerUnreachableError:
        print("unreachable")
assert not [name for name in os.environ if name.startswith("GRPC_")]
"""


def test_a_process_can_fork_after_import_stays_quiet_and_exits_despite_a_long_poll(pytestconfig):
    child = subprocess.run(
        [sys.executable, "-c", _FORK_AND_EXIT],
        cwd=pytestconfig.rootpath,
        env={name: value for name, value in os.environ.items() if not name.startswith("GRPC_")},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (child.returncode, child.stdout.split(), child.stderr) == (0, ["unreachable"] * 2, "")
