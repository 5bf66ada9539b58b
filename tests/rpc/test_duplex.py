import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tdml.core import FormatError
from tdml.rpc import (
    DuplexMethod,
    NotYetError,
    PeerUnreachableError,
    RefusedError,
    StreamClosedError,
    UnknownMethodError,
    limits,
)
from tests.rpc.calls import ECHO, MIB, Node, Note, wait_until

TALK = DuplexMethod("note.talk", Note, int, str)
LIMIT = {"limit_bytes": 8 * MIB}


def mirror(caller, note, stream):
    while True:
        number, payload = stream.receive(**LIMIT)
        stream.send(f"{note.text} {number}", payload)


@pytest.fixture
def dial(node):
    def dial(handler):
        node.listener.serve_duplex(TALK, handler)
        return node.enter_context(node.peer().open(TALK, Note("re"), timeout=5))

    return dial


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def hold(node):
    """A handler that hands its end of the call to the test."""
    ends, release = queue.SimpleQueue(), threading.Event()
    node.callback(release.set)
    return ends, lambda caller, note, stream: (ends.put(stream), release.wait())


def test_messages_from_several_threads_arrive_whole_while_replies_flow(dial, pool):
    stream, sizes = dial(mirror), [0, 1, MIB - 1, MIB, 3 * MIB + 5] * 3
    for number, size in enumerate(sizes):
        pool.submit(stream.send, number, bytes([number]) * size)
    received = dict(stream.receive(**LIMIT, timeout=10) for _ in sizes)
    assert received == {f"re {n}": bytes([n]) * size for n, size in enumerate(sizes)}


def test_what_was_queued_arrives_before_the_end(dial):
    stream = dial(mirror)
    for number in range(50):
        stream.send(number)
    stream.finish()
    assert [stream.receive(**LIMIT)[0] for _ in range(50)] == [f"re {n}" for n in range(50)]
    for step in (lambda: stream.receive(**LIMIT), lambda: stream.send(0)):
        with pytest.raises(StreamClosedError):
            step()


def test_a_refusal_follows_what_the_handler_sent(dial):
    def handler(caller, note, stream):
        stream.send("last words")
        raise RefusedError("Not your pipeline.")

    stream = dial(handler)
    assert stream.receive(**LIMIT)[0] == "last words"
    for step in (lambda: stream.receive(**LIMIT), lambda: stream.send(0)):
        with pytest.raises(RefusedError, match="Not your pipeline"):
            step()


def test_a_sender_waits_for_a_reader_that_does_not_read(node, dial):
    stream, sent = dial(hold(node)[1]), 0
    with pytest.raises(PeerUnreachableError, match="silent"):
        for sent in range(200):
            stream.send(sent, bytes(MIB), timeout=0.3)
    assert sent < 64 and stream.closed


@pytest.mark.parametrize("closer", [0, 1])
def test_closing_either_end_wakes_the_readers_of_both(node, dial, pool, closer):
    ends, handler = hold(node)
    both = dial(handler), ends.get(timeout=5)
    readers = [pool.submit(end.receive, **LIMIT) for end in both]
    both[closer].close()
    assert all(isinstance(each.exception(timeout=5), PeerUnreachableError) for each in readers)
    wait_until(lambda: all(end.closed for end in both))


def test_a_payload_over_the_limit_ends_the_call(dial):
    stream = dial(mirror)
    stream.send(1, bytes(100))
    with pytest.raises(FormatError, match="over its limit"):
        stream.receive(limit_bytes=99)
    assert stream.closed


def test_half_a_message_is_never_taken_for_a_whole_one(node, dial):
    def payload():
        yield bytes(MIB)
        raise ValueError("my own fault")

    ends, handler = hold(node)
    stream, other = dial(handler), ends.get(timeout=5)
    with pytest.raises(ValueError, match="my own fault"):
        stream.send(1, payload())
    with pytest.raises(StreamClosedError):
        other.receive(**LIMIT, timeout=5)


def test_both_ends_notice_a_dead_peer(monkeypatch, pool):
    monkeypatch.setattr(limits, "KEEPALIVE_SECONDS", 0.1)
    monkeypatch.setattr(limits, "KEEPALIVE_ANSWER_SECONDS", 0.6)
    with Node() as node:
        (ends, handler), proxy = hold(node), node.proxy()
        node.listener.serve_duplex(TALK, handler)
        both = node.peer(via=proxy).open(TALK, Note(), timeout=5), ends.get(timeout=5)
        readers = [pool.submit(end.receive, **LIMIT) for end in both]
        proxy.freeze()
        assert all(isinstance(each.exception(timeout=9), PeerUnreachableError) for each in readers)


def test_standing_calls_have_slots_of_their_own(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CALLS", 1)
    monkeypatch.setattr(limits, "MAX_STANDING_CALLS", 3)

    def opened():
        with suppress(NotYetError):
            return node.enter_context(peer.open(TALK, Note(), timeout=5))

    with Node() as node:
        node.listener.serve_duplex(TALK, mirror)
        peer = node.peer()
        streams = [opened() for _ in range(4)]
        assert [stream is not None for stream in streams] == [True, True, True, False]
        wait_until(lambda: answers(peer))
        streams[0].close()
        wait_until(opened)


def answers(peer):
    with suppress(NotYetError):
        return peer.call(ECHO, Note(), timeout=5) == Note()


def test_a_closed_call_leaves_no_thread(node):
    node.listener.serve_duplex(TALK, mirror)
    threads = threading.active_count()
    with node.peer() as peer:
        for _ in range(5):
            peer.open(TALK, Note(), timeout=5).close()
        peer.open(TALK, Note(), timeout=5)
    wait_until(lambda: threading.active_count() <= threads)


@pytest.mark.parametrize("first_release", [False, True])
def test_a_listener_without_the_method_says_so(first_release):
    with Node(first_release=first_release) as node, pytest.raises(UnknownMethodError):
        node.peer().open(TALK, Note(), timeout=5)
