import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from tdml.core import AbandonedError, StorageError, TdmlError, digest_of
from tdml.proof.trace import Envelope, Leaf, Message
from tdml.rpc import NotYetError, RefusedError
from tdml.services import messages
from tdml.services.relay_frames import RELAY_STREAM, WINDOW, Frame, Parcel, StreamRequest, Want
from tdml.storage.vault import Vault
from tdml_node.compute import background_writer, inbox
from tdml_node.compute.parameter_server_transport import ParameterServerTransport
from tdml_node.compute.playback_transport import PlaybackTransport
from tdml_node.compute.relay_link import RelayLink
from tdml_node.server.mailboxes import MAX_STREAMS
from tests.node.compute.relays import ATTEMPT, LIMIT_BYTES, SCOPE, Group, payload
from tests.rpc.calls import MIB, wait_until
from tests.storage.damage import flip

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def group(tmp_path):
    with Group(tmp_path) as group:
        yield group


def one_forward_one_backward(group, count, size_bytes=3000, meanwhile=lambda _: None):
    """Run every stage of the group. Each checks what it gets, and that all is stored at the end."""
    last = len(group.seats) - 1
    data = partial(payload, size_bytes=size_bytes)

    def run(rank):
        stage, seen = group.stage(rank), []

        def step(sender, receiver, number):
            if 0 <= sender <= last:
                seen.append(data(sender, rank, number))
                assert stage.receive(sender, number) == seen[-1]
            if 0 <= receiver <= last:
                seen.append(data(rank, receiver, number))
                stage.send(receiver, number, seen[-1])

        for number in range(count + last - rank):
            if number < count:
                step(rank - 1, rank + 1, number)
            if number >= last - rank:
                step(rank + 1, rank - 1, number - last + rank)
            if rank == 0:
                meanwhile(number)
        stage.transport.flush()
        assert all(stage.vault.get(digest_of(each)) == each for each in seen)

    with ThreadPoolExecutor(last + 1) as pool:
        try:
            for future in [pool.submit(run, rank) for rank in range(last + 1)]:
                future.result(40)
        finally:
            group.open = False


def test_each_stage_keeps_one_stream_and_the_relay_stores_nothing(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with Group(tmp_path, trainers=3) as group:
        one_forward_one_backward(group, 3 * WINDOW)
        assert group.server.proxy.connections == 3
    assert not group.server.folder.exists()
    assert not [each for each in caplog.messages if "again" in each]


def test_a_relay_holds_only_ciphertext_and_only_until_it_is_stored(group):
    first, second, data = group.stage(0), group.stage(1), b"a secret row " * 1000
    first.send(1, 0, data)
    first.transport.flush()
    assert b"secret" not in b"".join(group.server.mailboxes.find(0, 1, 0).pieces)
    assert second.receive(0, 0) == data
    second.transport.flush()
    second.send(0, 0, b"reply")
    wait_until(lambda: 0 < group.server.memory.used_bytes < len(data))


def test_a_message_goes_out_and_is_used_before_it_is_stored(group, monkeypatch):
    disk, put = threading.Event(), Vault.put_ciphertext
    monkeypatch.setattr(Vault, "put_ciphertext", lambda *call: disk.wait() and put(*call))
    first, second = group.stage(0), group.stage(1)
    try:
        message = first.send(1, 0, payload())
        assert second.receive(0, 0) == payload()
        assert not any(message.payload in each.vault for each in (first, second))
    finally:
        disk.set()
    for stage in (first, second):
        stage.transport.flush()
        assert stage.vault.get(message.payload) == payload()


@pytest.mark.parametrize("fault", ["cut going up", "cut going down", "restart"])
def test_stages_go_on_after_a_fault_of_the_stream(group, fault):
    proxy = group.server.proxy
    strike = {
        "cut going up": partial(proxy.up.cut_after, 1_700_000),
        "cut going down": partial(proxy.down.cut_after, 1_700_000),
        "restart": group.server.restart,
    }[fault]
    one_forward_one_backward(group, 6, 1_200_000, lambda number: number == 2 and strike())
    assert proxy.connections > 2


def test_with_no_room_anywhere_stages_still_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_HELD_BYTES", 0)
    monkeypatch.setattr("tdml_node.compute.relay_transport.MAX_HELD_BYTES", 0)
    monkeypatch.setattr(background_writer, "MAX_PENDING_BYTES", 1)
    with Group(tmp_path, trainers=3, memory_bytes=0, disk_bytes=0) as group:
        one_forward_one_backward(group, 2 * WINDOW)


def test_a_sender_that_runs_ahead_fills_neither_the_relay_nor_its_receiver(tmp_path):
    with Group(tmp_path, memory_bytes=MIB, disk_bytes=MIB) as group:
        first, second, server = group.stage(0), group.stage(1), group.server
        rows = [payload(number, size_bytes=100_000) for number in range(40)]
        for number, data in enumerate(rows):
            first.send(1, number, data)
        first.transport.flush()
        assert all(MIB / 4 < each.used_bytes <= MIB / 2 for each in (server.memory, server.disk))

        assert second.receive(0, 0) == rows[0]
        wait_until(lambda: digest_of(rows[WINDOW - 1]) in second.vault)
        second.transport.flush()
        assert digest_of(rows[WINDOW + 1]) not in second.vault
        assert [second.receive(0, number) for number in range(1, 40)] == rows[1:]
        server.mailboxes.close()
        assert (server.memory.used_bytes, server.disk.used_bytes) == (0, 0)


def test_a_sender_that_runs_ahead_leaves_the_others_memory(tmp_path):
    with Group(tmp_path, trainers=3, memory_bytes=MIB, disk_bytes=0) as group:
        greedy, modest = group.stage(0), group.stage(1)
        for number in range(12):
            greedy.send(1 + number % 2, number // 2, payload(number, size_bytes=100_000))
        greedy.transport.flush()
        modest.send(2, 0, payload(size_bytes=200_000))
        modest.transport.flush()
        assert group.server.mailboxes.find(1, 2, 0)


@pytest.mark.parametrize("other", [0, 1, 3], ids=["itself", "another trainer", "no seat"])
def test_a_relay_keeps_no_mailbox_that_the_round_does_not_need(tmp_path, other):
    with Group(tmp_path, servers_compute=True) as group:
        envelope = Envelope.sign(Message(0, other, 0, digest_of(b"")), SCOPE, group.wallets[0])
        for frame, piece in (Frame(envelope, 5), b"short"), (Frame(wants=(Want(other),)), b""):
            with group.peer(0).open(RELAY_STREAM, StreamRequest(ATTEMPT), timeout=10) as stream:
                stream.send(frame, piece)
                with pytest.raises(RefusedError, match=r"only its own|carries nothing"):
                    stream.receive(limit_bytes=0)
        assert group.server.memory.used_bytes == 0


def parcel(group, sequence, pieces):
    message = Message(0, 1, sequence, digest_of(b""))
    return Parcel(Envelope.sign(message, SCOPE, group.wallets[0]), MIB, pieces)


def test_a_seat_that_awaits_messages_backwards_cannot_fill_the_disk(tmp_path):
    with Group(tmp_path, memory_bytes=0, disk_bytes=0) as group:
        mailboxes = group.server.mailboxes
        for sequence in reversed(range(3 * WINDOW)):
            mailboxes.note_stored(0, 1, sequence)
            assert mailboxes.find(0, 1, sequence) is None
            mailboxes.put(0, parcel(group, sequence, [bytes(MIB)]))
        assert group.server.disk.used_bytes // MIB == WINDOW
        assert len(list(group.server.folder.glob("*.envelope"))) == WINDOW


def test_a_full_relay_takes_one_copy_of_an_awaited_message_at_a_time(tmp_path):
    with Group(tmp_path, memory_bytes=0, disk_bytes=0) as group:
        mailboxes = group.server.mailboxes

        def pieces():
            with pytest.raises(NotYetError, match="full"):
                mailboxes.put(0, parcel(group, 0, [bytes(MIB)]))
            yield bytes(MIB)

        assert mailboxes.find(0, 1, 0) is None
        mailboxes.put(0, parcel(group, 0, pieces()))
        assert mailboxes.find(0, 1, 0)


@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()], ids=["flipped", "deleted"])
@pytest.mark.parametrize("to_server", [False, True])
def test_a_message_that_is_damaged_on_its_relay_is_sent_again(tmp_path, harm, to_server):
    with Group(tmp_path, 2 - to_server, servers_compute=to_server, memory_bytes=0) as group:
        first, second = group.stage(0), group.stage(1)
        for number in range(3):
            first.send(1, number, payload(number))
        first.transport.flush()
        harm(group.server.folder / "0-1-1")
        assert [second.receive(0, n) for n in range(3)] == [payload(n) for n in range(3)]


def test_a_server_with_no_room_in_its_relay_still_hears_and_answers_a_trainer(tmp_path):
    with Group(tmp_path, 1, servers_compute=True, memory_bytes=0, disk_bytes=0) as group:
        one_forward_one_backward(group, 2 * WINDOW)


def test_a_full_disk_is_waited_out(group, monkeypatch):
    put, failures = Vault.put_ciphertext, [StorageError("No space left.")] * 2

    def put_or_fail(*call):
        if failures:
            raise failures.pop()
        put(*call)

    monkeypatch.setattr(Vault, "put_ciphertext", put_or_fail)
    one_forward_one_backward(group, 3)
    assert not failures


def test_nothing_is_signed_until_the_inputs_before_it_are_logged(group, monkeypatch):
    disk, write = threading.Event(), inbox.write_record
    monkeypatch.setattr(inbox, "write_record", lambda *call: disk.wait() and write(*call))
    signed, sign = [], Envelope.sign

    def note(message, *rest):
        signed.append((message.sender, disk.is_set()))
        return sign(message, *rest)

    monkeypatch.setattr(Envelope, "sign", note)
    first, second = group.stage(0), group.stage(1)
    try:
        first.send(1, 0, payload(0))
        second.send(0, 0, second.receive(0, 0)[::-1])
        first.send(1, 1, payload(1))  # its way through the relay is longer than that to a signature
        second.receive(0, 1)
    finally:
        disk.set()
    assert first.receive(1, 0) == payload(0)[::-1]
    assert signed == [(0, False), (0, False), (1, True)]


@pytest.mark.parametrize("payload_survives", [True, False])
def test_a_restarted_stage_takes_no_other_input_than_the_first_time(
    group, caplog, payload_survives
):
    first, second = group.stage(0), group.stage(1)
    message = first.send(1, 0, payload("true"))
    second.receive(0, 0)
    second.transport.flush()
    for stage in (first, second):
        stage.transport.close()
    if not payload_survives:
        second.vault.delete(message.payload)
    group.server.restart()

    group.stage(0).send(1, 0, payload("other"))
    second = group.stage(1)
    if payload_survives:
        assert second.receive(0, 0) == payload("true")
        return
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(second.receive, 0, 0)
        try:
            wait_until(lambda: "signed two messages with one number" in caplog.text)
        finally:
            group.open = False
        with pytest.raises(AbandonedError):
            waiting.result()


def test_a_finished_stage_gives_a_lost_input_to_one_that_runs_its_round_again(group):
    first, second = group.stage(0), group.stage(1)
    sent = [first.send(1, number, payload(number)) for number in range(3)]
    heard = tuple(second.transport.receive_any({0: number}) for number in range(3))
    for stage in (first, second):
        stage.transport.flush()
        stage.transport.close()
    group.server.restart()
    second.vault.delete(sent[1].payload)

    RelayLink(group.node(0), group.context, group.seats[0], lambda: group.open).offer(sent)
    trace = SimpleNamespace(leaves=[Leaf("", received=heard)])
    place = group.node(1), group.context, group.seats[1]
    with closing(PlaybackTransport(*place, trace, lambda: True)) as playback:
        assert tuple(playback.receive_any({0: number}) for number in range(3)) == heard
    assert second.vault.get(sent[1].payload) == payload(1)


def test_a_message_with_another_seats_signature_is_not_taken(group, caplog):
    true = Message(0, 1, 0, digest_of(payload()))
    forged = Envelope.sign(true, SCOPE, group.wallets[1])
    request, ciphertext = messages.SendRequest(ATTEMPT, forged), group.vault(0).encrypt([payload()])
    group.peer(0).stream(messages.SEND_MESSAGE, request, ciphertext, timeout=10)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(group.stage(1).transport.receive_any, {0: 0})
        try:
            wait_until(lambda: "stage 0 did not sign it" in caplog.text)
            wait_until(lambda: group.server.mailboxes.lacking(0))
        finally:
            group.stage(0).send(1, 0, payload())
        assert waiting.result().signer(SCOPE) == group.wallets[0].address


@pytest.mark.parametrize(
    ("sender", "size_bytes", "cause"),
    [(1, 5, "only its own"), (0, 2 * LIMIT_BYTES, "No message of this job"), (0, 9, "declared")],
)
def test_a_relay_ends_a_stream_that_breaks_its_rules(group, sender, size_bytes, cause):
    envelope = Envelope.sign(Message(sender, 1, 0, digest_of(b"")), SCOPE, group.wallets[0])
    with group.peer(0).open(RELAY_STREAM, StreamRequest(ATTEMPT), timeout=10) as stream:
        stream.send(Frame(envelope, size_bytes), b"short")
        with pytest.raises(RefusedError, match=cause):
            stream.receive(limit_bytes=0)
    assert group.server.memory.used_bytes == 0


@pytest.mark.parametrize("signature_bytes", [0, MIB])
def test_a_relay_holds_no_message_that_would_break_its_receivers_stream(group, signature_bytes):
    envelope = Envelope(Message(0, 1, 0, digest_of(b"")), bytes(signature_bytes))
    request = messages.SendRequest(ATTEMPT, envelope)
    with pytest.raises(RefusedError, match="signature"):
        group.peer(0).stream(messages.SEND_MESSAGE, request, [b"short"], timeout=10)
    assert group.server.mailboxes.find(0, 1, 0) is None


def test_a_seats_oldest_stream_gives_way_and_all_end_with_the_attempt(group):
    def opened(peer):
        stream = group.enter_context(peer.open(RELAY_STREAM, StreamRequest(ATTEMPT), timeout=10))
        stream.send(Frame(ping=1))
        assert stream.receive(limit_bytes=0)[0].ping == 1
        return stream

    oldest, *others = map(opened, [group.peer(0)] * (MAX_STREAMS + 1))
    wait_until(lambda: oldest.closed)
    assert not any(each.closed for each in others)
    group.server.mailboxes.close()
    wait_until(lambda: all(each.closed for each in others))


def test_a_trainer_pushes_to_the_leader_only_once_the_replica_holds_the_push(tmp_path):
    with Group(tmp_path, trainers=1, servers=2, servers_compute=True) as group:
        trainer, leader, replica = (group.stage(n, ParameterServerTransport) for n in range(3))
        trainer.send(2, 0, payload())
        assert replica.receive(0, 0) == payload()
        trainer.transport.flush()

        group.servers[1].proxy.freeze()
        trainer.send(2, 1, payload(2))
        trainer.send(1, 0, payload(1))
        leader.send(0, 0, payload(0))  # its way is as long as a push's that did not wait
        assert trainer.receive(1, 0) == payload(0)
        assert group.servers[0].mailboxes.find(0, 1, 0) is None
        group.servers[1].proxy.thaw()
        assert leader.receive(0, 0) == payload(1)
        assert group.servers[1].mailboxes.find(0, 2, 1)


def test_stages_go_through_a_server_of_the_first_release_and_its_restart(tmp_path):
    with Group(tmp_path, trainers=3, first_release=True) as group:
        one_forward_one_backward(group, 12, meanwhile=lambda n: n == 5 and group.server.restart())


def test_a_stage_of_the_first_release_has_its_messages_kept_over_a_restart(group):
    old, new, vault = group.peer(0), group.stage(1), group.vault(0)
    envelope = Envelope.sign(Message(0, 1, 0, digest_of(payload(0))), SCOPE, group.wallets[0])
    request = messages.SendRequest(ATTEMPT, envelope)
    old.stream(messages.SEND_MESSAGE, request, vault.encrypt([payload(0)]), timeout=10)
    message = new.send(0, 0, payload(1))
    new.transport.flush()
    group.server.restart()
    assert new.receive(0, 0) == payload(0)

    def collect():
        try:
            request = messages.ReceiveRequest(ATTEMPT, 1, 0)
            envelope, pieces = old.stream(messages.RECEIVE_MESSAGE, request, timeout=10)
        except TdmlError:
            return False
        return (envelope.message, vault.decrypt(message.payload, list(pieces))) == (
            message,
            payload(1),
        )

    wait_until(collect)
