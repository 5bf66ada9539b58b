"""The first release's wire format. tests/end_to_end/test_previous_release.py has its own code."""

import random
import threading
from contextlib import suppress

import grpc
import pytest

from tdml.core import digest_of, records
from tdml.crypto.keys import Identity
from tdml.rpc import PeerUnreachableError, RefusedError, legacy, limits
from tdml.rpc.errors import UnauthenticatedError
from tdml.rpc.legacy import Challenges
from tdml.rpc.transport import open_channel
from tests.rpc.calls import ECHO, MIB, MIRROR, Node, Note, wait_until
from tests.wallets import seeded_wallet

OK = grpc.StatusCode.OK
REFUSED = grpc.StatusCode.PERMISSION_DENIED
STALE = grpc.StatusCode.UNAUTHENTICATED


@pytest.fixture
def node():
    with Node(first_release=True) as node:
        yield node


def send(node, messages):
    """The status and its text, for messages written by hand."""
    with open_channel(node.endpoint, node.identity.certificate) as channel:
        call = channel.stream_stream(legacy.PATH)(iter(messages), timeout=10)
        try:
            list(call)
        except grpc.RpcError as error:
            return error.code(), error.details()
        return OK, ""


def opening(node, method=ECHO, *, certificate=None, has_payload=False):
    def sign(challenge, certificate):
        request, listener = records.encode(Note("pay 1")), digest_of(certificate)
        return legacy.write_opening(
            node.wallet, listener, method.name, request, challenge, has_payload
        )

    code, challenge = send(node, [sign("", node.identity.certificate)])
    assert code == STALE
    return sign(challenge, certificate or node.identity.certificate)


def test_a_caller_cannot_claim_another_address(node):
    impostor = seeded_wallet()
    impostor.address = node.wallet.address
    with pytest.raises(RefusedError, match="did not sign"):
        node.peer(wallet=impostor).call(ECHO, Note(), timeout=5)
    assert node.heard == []


@pytest.mark.parametrize(
    ("signed", "altered"),
    [(b"pay 1", b"pay 9"), (b'"echo"', b'"mirror"'), (b'"nonce"', b'"has_payload":true,"nonce"')],
)
def test_an_altered_opening_is_refused(node, signed, altered):
    code, text = send(node, [opening(node).replace(signed, altered)])
    assert code == REFUSED and "did not sign" in text and node.heard == []


def test_a_node_cannot_pass_on_a_call_that_was_made_to_it(node):
    code, text = send(node, [opening(node, certificate=Identity(seeded_wallet()).certificate)])
    assert code == REFUSED and "did not sign" in text and node.heard == []


def test_a_replayed_call_is_refused_even_after_a_restart(node):
    message = opening(node)
    assert send(node, [message])[0] == OK
    assert send(node, [message]) == (REFUSED, "This call is a replay of an earlier one.")
    node.restart()
    assert send(node, [message])[0] == STALE
    assert len(node.heard) == 1


def test_a_nonce_is_remembered_for_as_long_as_its_challenge_is_accepted(monkeypatch):
    monkeypatch.setattr(legacy, "MAX_NONCES_PER_CHALLENGE", 1)
    challenges = Challenges()
    with pytest.raises(UnauthenticatedError) as stale:
        challenges.admit("", b"a")
    challenges.admit(str(stale.value), b"a")
    with pytest.raises(RefusedError, match="replay"):
        challenges.admit(str(stale.value), b"a")
    challenges.admit(str(stale.value), b"b")
    with pytest.raises(UnauthenticatedError):
        challenges.admit(str(stale.value), b"a")


def test_callers_follow_a_changing_challenge_and_each_call_runs_once(node, monkeypatch):
    monkeypatch.setattr(legacy, "MAX_NONCES_PER_CHALLENGE", 1)
    peer, data = node.peer(), random.randbytes(3 * MIB)
    for _ in range(6):
        assert b"".join(peer.stream(MIRROR, Note(), iter([data]), timeout=5)[1]) == data
    assert len(node.heard) == 6


def test_a_payload_without_its_end_mark_is_not_whole(node):
    assert send(node, [opening(node, MIRROR, has_payload=True), b"half"])[0] == REFUSED
    assert node.heard == []
    assert send(node, [opening(node, MIRROR, has_payload=True), b"all", legacy.MARK])[0] == OK


def test_an_opening_of_an_unknown_version_gets_a_clear_refusal(node):
    code, text = send(node, [opening(node).replace(b'"version":1', b'"version":2', 1)])
    assert code == REFUSED and "format version 2" in text


def test_a_caller_that_never_speaks_loses_its_place(node, monkeypatch):
    monkeypatch.setattr(limits, "OPENING_SECONDS", 0.1)
    done = threading.Event()
    node.callback(done.set)
    assert send(node, iter(done.wait, True))[0] == grpc.StatusCode.CANCELLED


def test_a_peer_follows_a_node_from_one_release_to_the_other(node):
    peer, data = node.peer(), random.Random(0).randbytes(3 * MIB)

    def mirrored():
        with suppress(PeerUnreachableError):
            return b"".join(peer.stream(MIRROR, Note(), iter([data]), timeout=5)[1]) == data

    for node.first_release in (False, True, False):
        node.restart()
        wait_until(mirrored)
    assert len(node.heard) == 3
