import random
import socket
import ssl
import threading
from contextlib import suppress

import grpc
import pytest

from tdml.core import FormatError, digest_of, records
from tdml.crypto.keys import CERTIFICATE_NAME, Identity
from tdml.rpc import Peer, PeerUnreachableError, RefusedError, framing, limits
from tdml.rpc.nonces import Challenges, StaleChallengeError
from tdml.rpc.transport import open_channel
from tests.rpc.calls import CUSTOM, ECHO, MIB, MIRROR, Note
from tests.wallets import seeded_wallet

OK = grpc.StatusCode.OK
REFUSED = grpc.StatusCode.PERMISSION_DENIED
STALE = grpc.StatusCode.UNAUTHENTICATED


def send(node, messages):
    """The status and its text, for messages written by hand."""
    with open_channel(node.endpoint, node.identity.certificate) as channel:
        call = channel.stream_stream(framing.PATH)(iter(messages), timeout=10)
        try:
            list(call)
        except grpc.RpcError as error:
            return error.code(), error.details()
        return OK, ""


def opening(node, method=ECHO, *, certificate=None, has_payload=False):
    def sign(challenge, certificate):
        request, listener = records.encode(Note("pay 1")), digest_of(certificate)
        return framing.write_opening(
            node.wallet, listener, method.name, request, challenge, has_payload
        )

    code, challenge = send(node, [sign("", node.identity.certificate)])
    assert code == STALE
    return sign(challenge, certificate or node.identity.certificate)


def test_a_handler_can_refuse_an_unknown_caller(node):
    def members_only(caller, note):
        if caller != node.wallet.address:
            raise RefusedError(f"{caller} is not hired.")
        return note

    node.listener.serve(CUSTOM, members_only)
    stranger = seeded_wallet()
    assert node.peer().call(CUSTOM, Note(), timeout=5) == Note()
    with pytest.raises(RefusedError, match=f"{stranger.address} is not hired"):
        node.peer(wallet=stranger).call(CUSTOM, Note(), timeout=5)


def test_a_caller_cannot_claim_another_address(node):
    impostor = seeded_wallet()
    impostor.address = node.wallet.address
    with pytest.raises(RefusedError, match="did not sign"):
        node.peer(wallet=impostor).call(ECHO, Note(), timeout=5)
    assert node.heard == []


def test_a_listener_with_the_wrong_certificate_hears_nothing(node):
    expected = Identity(seeded_wallet()).certificate
    with (
        Peer(seeded_wallet(), node.endpoint, expected) as peer,
        pytest.raises(PeerUnreachableError, match="does not hold the expected certificate"),
    ):
        peer.call(ECHO, Note(), timeout=5)
    assert node.heard == []


@pytest.mark.parametrize("certificate", [b"", b"\x30\x03abc"])
def test_a_malformed_certificate_is_refused_before_dialling(node, certificate):
    with pytest.raises(FormatError, match="not a node's certificate"):
        Peer(seeded_wallet(), node.endpoint, certificate)


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_byte_altered_on_the_way_ends_the_call(node, way):
    proxy = node.proxy()
    peer = node.peer(via=proxy)
    # A first call is sent twice, to learn the challenge, and damage to the first copy is harmless.
    peer.call(ECHO, Note(), timeout=5)
    node.heard.clear()
    getattr(proxy, way).flip_after(MIB)
    with pytest.raises(PeerUnreachableError):
        list(peer.stream(MIRROR, Note(), [bytes(3 * MIB)], timeout=5)[1])
    assert getattr(proxy, way).flip_at is None
    assert len(node.heard) == (way == "down")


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
    node.listener.stop()
    node.start()
    assert send(node, [message])[0] == STALE
    assert len(node.heard) == 1


def test_replayed_traffic_runs_nothing(node):
    proxy = node.proxy()
    node.peer(via=proxy).call(ECHO, Note(), timeout=5)
    with socket.create_connection(("127.0.0.1", node.port), timeout=5) as connection:
        connection.sendall(bytes(proxy.up.recorded))
        with suppress(ConnectionResetError):
            while connection.recv(4096):
                pass
    assert len(node.heard) == 1


def test_a_nonce_is_remembered_for_as_long_as_its_challenge_is_accepted(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NONCES_PER_CHALLENGE", 1)
    challenges = Challenges()
    with pytest.raises(StaleChallengeError) as stale:
        challenges.admit("", b"a")
    challenges.admit(stale.value.challenge, b"a")
    with pytest.raises(RefusedError, match="replay"):
        challenges.admit(stale.value.challenge, b"a")
    challenges.admit(stale.value.challenge, b"b")
    with pytest.raises(StaleChallengeError):
        challenges.admit(stale.value.challenge, b"a")


def test_callers_follow_a_changing_challenge_and_each_call_runs_once(node, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NONCES_PER_CHALLENGE", 1)
    peer, data = node.peer(), random.randbytes(3 * MIB)
    for _ in range(6):
        assert b"".join(peer.stream(MIRROR, Note(), iter([data]), timeout=5)[1]) == data
    assert len(node.heard) == 6


def test_a_payload_without_its_end_mark_is_not_whole(node):
    assert send(node, [opening(node, MIRROR, has_payload=True), b"half"])[0] == REFUSED
    assert node.heard == []
    assert send(node, [opening(node, MIRROR, has_payload=True), b"all", framing.MARK])[0] == OK


def test_an_opening_of_an_unknown_version_gets_a_clear_refusal(node):
    code, text = send(node, [opening(node).replace(b'"version":1', b'"version":2', 1)])
    assert code == REFUSED and "format version 2" in text


def test_an_oversized_message_is_refused_and_the_node_goes_on(node):
    code, _ = send(node, [bytes(limits.MAX_MESSAGE_BYTES + 1)])
    assert code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert node.peer().call(ECHO, Note(), timeout=5) == Note()


def test_a_caller_that_never_speaks_loses_its_place(node, monkeypatch):
    monkeypatch.setattr(limits, "OPENING_SECONDS", 0.1)
    done = threading.Event()
    node.callback(done.set)
    assert send(node, iter(done.wait, True))[0] == grpc.StatusCode.CANCELLED


def test_a_listener_speaks_tls_1_3_and_nothing_older(node):
    def handshake(newest):
        context = ssl.create_default_context(cadata=node.identity.certificate)
        context.maximum_version = newest
        context.set_alpn_protocols(["h2"])
        with (
            socket.create_connection(("127.0.0.1", node.port), timeout=5) as connection,
            context.wrap_socket(connection, server_hostname=CERTIFICATE_NAME) as secured,
        ):
            return secured.version()

    assert handshake(ssl.TLSVersion.TLSv1_3) == "TLSv1.3"
    with pytest.raises((ssl.SSLError, ConnectionResetError)):
        handshake(ssl.TLSVersion.TLSv1_2)


def test_peers_agree_on_tls_1_3_and_show_nothing_to_the_network(node):
    proxy, marker = node.proxy(), "planted-marker"
    payload = [marker.encode() * 1000]
    assert list(node.peer(via=proxy).stream(MIRROR, Note(marker), payload, timeout=5)[1]) == payload
    server_hello = proxy.down.recorded[: 5 + int.from_bytes(proxy.down.recorded[3:5])]
    assert bytes.fromhex("002b00020304") in server_hello  # supported_versions: TLS 1.3
    assert len(proxy.traffic) > 2 * len(payload[0])
    assert marker.encode() not in proxy.traffic
    assert node.wallet.address.encode() not in proxy.traffic
