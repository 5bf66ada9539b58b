import base64
import random
import socket
import ssl
import threading
from contextlib import suppress
from types import SimpleNamespace

import grpc
import pytest
from eth_account import Account
from eth_account.messages import encode_defunct

from tdml.core import FormatError, digest_of, records
from tdml.crypto.keys import CERTIFICATE_NAME, Identity
from tdml.rpc import Method, Peer, PeerUnreachableError, RefusedError, credentials, framing, limits
from tdml.rpc.transport import open_channel
from tests.rpc.calls import CUSTOM, ECHO, MIB, MIRROR, Note
from tests.wallets import seeded_wallet

OK = grpc.StatusCode.OK
REFUSED = grpc.StatusCode.PERMISSION_DENIED
UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED


class Connection:
    """A plain gRPC channel, for calls written by hand."""

    def __init__(self, endpoint, certificate):
        self.channel, self.certificate = open_channel(endpoint, certificate), certificate

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def sign_in(self, wallet, certificate=None):
        reply = self.channel.unary_unary("/tdml.Auth/GetNonce")(b"", timeout=10)
        nonce = records.decode(framing.next_part(iter([reply])).record, credentials.Nonce).nonce
        return credentials.sign_in(wallet, certificate or self.certificate, nonce)

    def send(self, credential, method=ECHO, messages=None):
        """The status and its text."""
        messages = framing.write(Note()) if messages is None else iter(messages)
        metadata = [("authorization", credential)] if credential else []
        try:
            list(self.channel.stream_stream(method.path)(messages, 10, metadata))
        except grpc.RpcError as error:
            return error.code(), error.details()
        return OK, ""


def connect(node):
    return node.enter_context(Connection(node.endpoint, node.identity.certificate))


@pytest.fixture
def clock(monkeypatch):
    """The listener's, in seconds."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(credentials, "time", clock)
    return clock


def test_each_method_has_a_path_of_its_own():
    assert Method("job.offer", Note, Note).path == "/tdml.Job/Offer"
    assert credentials.GET_NONCE.path == "/tdml.Auth/GetNonce"


def test_a_credential_is_a_sign_in_with_ethereum_that_any_library_can_check(node):
    token = connect(node).sign_in(node.wallet).removeprefix("Bearer ")
    said = records.decode(base64.urlsafe_b64decode(token), credentials.Credential)
    domain = f"{digest_of(node.identity.certificate)}.tdml.invalid"
    text = (
        f"{domain} wants you to sign in with your Ethereum account:\n{said.address}\n\n"
        "Call the TDML node that holds this certificate.\n\n"
        f"URI: https://{domain}\nVersion: 1\nChain ID: 1\n"
        f"Nonce: {said.nonce}\nIssued At: {said.issued_at}"
    )
    signer = Account.recover_message(encode_defunct(text=text), signature=said.signature)
    assert signer == node.wallet.address


@pytest.mark.parametrize(
    ("credential", "code"),
    [("", UNAUTHENTICATED), ("Bearer " + "A" * 600, UNAUTHENTICATED), ("Bearer A", REFUSED)],
)
def test_a_call_without_a_credential_runs_nothing(node, credential, code):
    assert connect(node).send(credential)[0] == code and node.heard == []


def test_a_node_cannot_use_a_credential_that_was_made_for_it_with_anothers_nonce(node):
    connection, other = connect(node), Identity(seeded_wallet()).certificate
    code, text = connection.send(connection.sign_in(node.wallet, other))
    assert code == REFUSED and "did not sign" in text and node.heard == []


def test_a_credential_serves_one_connection_for_a_while(node, clock):
    connection = connect(node)
    credential = connection.sign_in(node.wallet)
    assert connect(node).send(credential)[0] == UNAUTHENTICATED
    for clock.now in (0, 1.9 * limits.NONCE_SECONDS):
        assert connection.send(credential)[0] == OK
    clock.now = 2 * limits.NONCE_SECONDS
    assert connection.send(credential)[0] == UNAUTHENTICATED
    assert len(node.heard) == 2


def test_a_restart_voids_every_nonce(node, clock):
    before, after = (credentials.Verifier(node.identity.certificate) for _ in range(2))
    assert before.nonce("ipv4:127.0.0.1:1") != after.nonce("ipv4:127.0.0.1:1")


def test_many_calls_cost_one_signature_and_one_recovery(node, clock, monkeypatch):
    recovered, recover = [], credentials.recover_hash
    monkeypatch.setattr(credentials, "recover_hash", lambda *a: recovered.append(a) or recover(*a))
    peer = node.peer()
    for _ in range(5):
        peer.call(ECHO, Note(), timeout=5)
    assert (len(node.heard), len(recovered)) == (5, 1)


@pytest.mark.parametrize("size", [9, 5 * MIB])
def test_a_caller_signs_in_again_and_each_call_runs_once(node, clock, size):
    peer, data = node.peer(), random.Random(0).randbytes(size)
    for _ in range(3):
        clock.now += 2 * limits.NONCE_SECONDS
        assert b"".join(peer.stream(MIRROR, Note(), iter([data]), timeout=5)[1]) == data
    assert len(node.heard) == 3


def test_a_payload_without_its_last_part_is_not_whole(node):
    connection, parts = connect(node), list(framing.write(Note(), bytes(MIB + 1)))
    credential = connection.sign_in(node.wallet)
    assert connection.send(credential, MIRROR, parts[:-1])[0] == REFUSED and node.heard == []
    assert connection.send(credential, MIRROR, parts)[0] == OK


def test_a_unary_method_takes_no_payload(node):
    with pytest.raises(RefusedError, match="takes no payload"):
        node.peer().stream(ECHO, Note(), [b"x"], timeout=5)


@pytest.mark.parametrize(
    ("size", "code"),
    [(9, REFUSED), (limits.MAX_MESSAGE_BYTES + 1, grpc.StatusCode.RESOURCE_EXHAUSTED)],
)
def test_a_malformed_or_oversized_message_is_refused_and_the_node_goes_on(node, size, code):
    connection = connect(node)
    assert connection.send(connection.sign_in(node.wallet), ECHO, [bytes(size)])[0] == code
    assert node.peer().call(ECHO, Note(), timeout=5) == Note()


def test_a_caller_that_never_speaks_loses_its_place(node, monkeypatch):
    monkeypatch.setattr(limits, "OPENING_SECONDS", 0.1)
    connection, done = connect(node), threading.Event()
    node.callback(done.set)
    code, _ = connection.send(connection.sign_in(node.wallet), ECHO, iter(done.wait, True))
    assert code == grpc.StatusCode.CANCELLED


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
    getattr(proxy, way).flip_after(MIB)
    with pytest.raises(PeerUnreachableError):
        list(peer.stream(MIRROR, Note(), [bytes(3 * MIB)], timeout=5)[1])
    assert getattr(proxy, way).flip_at is None
    assert len(node.heard) == (way == "down")


def test_replayed_traffic_runs_nothing(node):
    proxy = node.proxy()
    node.peer(via=proxy).call(ECHO, Note(), timeout=5)
    with socket.create_connection(("127.0.0.1", node.port), timeout=5) as connection:
        connection.sendall(bytes(proxy.up.recorded))
        with suppress(ConnectionResetError):
            while connection.recv(4096):
                pass
    assert len(node.heard) == 1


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
