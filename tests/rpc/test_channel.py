import random
import threading
from itertools import repeat

import pytest
import torch

from tdml.core import FormatError, JobError, MissingBlobError, tensors
from tdml.core.streams import collect
from tdml.rpc import (
    Method,
    NotYetError,
    PeerUnreachableError,
    RefusedError,
    limits,
)
from tests.rpc.calls import CUSTOM, ECHO, MIB, MIRROR, Node, Note, wait_until


@pytest.fixture(params=[False, True], ids=["current", "first release"])
def node(request):
    with Node(first_release=request.param) as node:
        yield node


def fail(error):
    raise error


def test_the_handler_learns_who_called(node):
    assert node.peer().call(ECHO, Note("two\nlines"), timeout=5) == Note("two\nlines")
    assert node.heard == [(node.wallet.address, Note("two\nlines"))]


@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, MIB + 1, 2 * MIB, 5 * MIB + 3])
def test_a_payload_that_can_be_read_only_once_comes_back_whole(node, size):
    data = random.randbytes(size)
    payload = iter([data[:7], b"", memoryview(data)[7:]])
    reply, pieces = node.peer().stream(MIRROR, Note("hi"), payload, timeout=5)
    assert (reply, b"".join(pieces)) == (Note("hi"), data)
    assert len(node.heard) == 1


@pytest.mark.parametrize("letters", [1, limits.MAX_RECORD_BYTES - 100])
def test_a_lone_piece_is_told_apart_from_a_request_of_any_size(node, letters):
    note, data = Note("\n" + "x" * letters), b"\n" * (MIB // 2)
    reply, pieces = node.peer().stream(MIRROR, note, [data], timeout=30)
    assert (reply, b"".join(pieces)) == (note, data)


@pytest.mark.parametrize("size", [0, 9, 3 * MIB])
def test_a_payload_can_go_one_way_alone(node, size):
    put = Method("blob.put", Note, int, uploads=True)
    get = Method("blob.get", int, Note, downloads=True)
    node.listener.serve_stream(put, lambda caller, _, payload: (sum(map(len, payload)), ()))
    node.listener.serve_stream(get, lambda caller, wanted, _: (Note(), [bytes(wanted)]))
    peer = node.peer()
    assert peer.stream(put, Note(), [bytes(size)], timeout=5)[0] == size
    assert b"".join(peer.stream(get, size, timeout=5)[1]) == bytes(size)


def test_a_tensor_larger_than_a_message_is_streamed(node):
    weight = torch.randn(2048, 1024).T
    assert weight.nbytes > limits.MAX_MESSAGE_BYTES
    _, pieces = node.peer().stream(MIRROR, Note(), tensors.pack({"w": weight}), timeout=5)
    assert torch.equal(tensors.unpack(collect(pieces, limit_bytes=9 * MIB))["w"], weight)


def test_a_reply_can_flow_while_the_payload_does(node):
    node.listener.serve_stream(CUSTOM, lambda caller, note, payload: (note, payload))
    _, pieces = node.peer().stream(CUSTOM, Note(), repeat(bytes(MIB), 40), timeout=5)
    assert sum(map(len, pieces)) == 40 * MIB


def test_a_handler_need_not_read_the_payload(node):
    node.listener.serve(CUSTOM, lambda caller, note: note)
    reply, pieces = node.peer().stream(CUSTOM, Note("hi"), repeat(bytes(MIB)), timeout=5)
    assert (reply, list(pieces)) == (Note("hi"), [])


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (RefusedError, RefusedError),
        (JobError, RefusedError),
        (MissingBlobError, MissingBlobError),
        (NotYetError, NotYetError),
    ],
)
def test_a_refusal_reaches_the_caller_with_its_text(node, raised, seen):
    node.listener.serve(CUSTOM, lambda *_: fail(raised("Not 100% yours, Zoë.")))
    peer = node.peer()
    with pytest.raises(seen, match=r"^Not 100% yours, Zoë\.$"):
        peer.call(CUSTOM, Note(), timeout=5)
    with pytest.raises(seen, match=r"^Not 100% yours, Zoë\.$"):
        peer.stream(CUSTOM, Note(), repeat(bytes(MIB)), timeout=5)


def test_a_refusal_is_cut_short_and_cannot_drive_a_terminal(node):
    node.listener.serve(CUSTOM, lambda *_: fail(RefusedError("\x1b[2J" + "é" * 50_000)))
    with pytest.raises(RefusedError, match=r"^ \[2Jé{900,1000}$"):
        node.peer().call(CUSTOM, Note(), timeout=5)


def test_a_bug_in_a_handler_is_logged_and_not_leaked(node, caplog):
    node.listener.serve(CUSTOM, lambda *_: fail(KeyError("hunter2")))
    with pytest.raises(RefusedError, match="Its log has the cause") as refusal:
        node.peer().call(CUSTOM, Note(), timeout=5)
    assert "hunter2" in caplog.text and "hunter2" not in str(refusal.value)


def test_a_failure_partway_through_a_reply_is_raised_by_its_pieces(node):
    def pieces():
        yield bytes(2 * MIB)
        raise MissingBlobError("Gone.")

    node.listener.serve_stream(CUSTOM, lambda *_: (Note(), pieces()))
    _, payload = node.peer().stream(CUSTOM, Note(), timeout=5)
    with pytest.raises(MissingBlobError, match="Gone"):
        list(payload)


def test_a_payload_that_fails_is_never_taken_for_a_whole_one(node):
    outcomes = []

    def handler(caller, note, payload):
        try:
            outcomes.append(len(b"".join(payload)))
        except PeerUnreachableError:
            outcomes.append("cut")
        return note, ()

    def payload():
        yield bytes(3 * MIB)
        raise ValueError("my own fault")

    node.listener.serve_stream(CUSTOM, handler)
    with pytest.raises(ValueError, match="my own fault"):
        node.peer().stream(CUSTOM, Note(), payload(), timeout=5)
    wait_until(lambda: outcomes)
    assert outcomes == ["cut"]


def test_dropping_a_reply_stops_its_sender(node):
    stopped = threading.Event()

    def endless():
        try:
            yield from repeat(bytes(MIB))
        finally:
            stopped.set()

    node.listener.serve_stream(CUSTOM, lambda *_: (Note(), endless()))
    peer = node.peer()
    next(peer.stream(CUSTOM, Note(), timeout=5)[1])
    assert stopped.wait(5)


def test_an_unknown_method_or_a_wrong_record_is_refused(node):
    with pytest.raises(RefusedError, match="does not serve 'custom'"):
        node.peer().call(CUSTOM, Note(), timeout=5)
    with pytest.raises(RefusedError, match="Not a valid Note"):
        node.peer().call(ECHO, Note(7), timeout=5)
    with pytest.raises(FormatError, match="Not a valid int"):
        node.peer().call(Method("echo", Note, int), Note(), timeout=5)


def test_a_record_travels_up_to_its_limit_and_no_further(node):
    peer, large = node.peer(), Note("x" * (limits.MAX_RECORD_BYTES - 100))
    assert peer.call(ECHO, large, timeout=5) == large
    with pytest.raises(FormatError, match="as a payload or a blob"):
        peer.call(ECHO, Note("x" * limits.MAX_RECORD_BYTES), timeout=5)
