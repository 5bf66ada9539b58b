import threading
from contextlib import suppress

import pytest
from msgspec.structs import replace

from tdml.core import TdmlError
from tdml.rpc import PeerUnreachableError, RefusedError
from tdml_node.server import batch_relay
from tests.rpc.calls import MIB
from tests.serving.loopback import LIMIT_BYTES, Loopback, exchange, receive
from tests.wallets import seeded_wallet


@pytest.fixture
def net(tmp_path):
    with Loopback(tmp_path, stages=3) as net:
        yield net


def test_a_batch_whose_next_stage_is_not_connected_comes_back_at_once(net):
    net.connect(0)
    refused = exchange(net.dial(net.owner), *net.batch())
    assert (refused.refusal, len(refused.answers)) == ("stage 1 is not connected", 1)


def test_the_owner_cannot_skip_a_stage(net):
    frame, payload = net.batch()
    with pytest.raises(RefusedError, match="first stage"):
        exchange(net.dial(net.owner), replace(frame, stage=1), payload)


@pytest.mark.parametrize("to", [0, 2, 4])
def test_a_stage_can_reach_only_the_next_one_and_the_owner(net, to):
    with pytest.raises(RefusedError, match="next one or the owner"):
        exchange(net.dial(net.wallets[0]), replace(net.batch()[0], stage=to))


def test_a_payload_over_the_limit_ends_its_stream_and_goes_nowhere(net):
    net.connect()
    with pytest.raises(TdmlError):
        exchange(net.dial(net.owner), net.batch()[0], bytes(LIMIT_BYTES + 1))
    assert len(exchange(net.dial(net.owner), *net.batch()).answers) == 3
    assert net.stages[0].begun == 1


def test_a_party_has_one_stream_and_the_owner_hears_when_a_stage_loses_its_own(net):
    first, owner = net.dial(net.wallets[1]), net.dial(net.owner)
    net.dial(net.wallets[1])
    for stream in (first, owner):
        with pytest.raises(PeerUnreachableError):
            receive(stream)


def test_a_stage_that_reads_nothing_is_cut_off_and_little_is_taken_in_for_it(net, monkeypatch):
    monkeypatch.setattr(batch_relay, "STALL_SECONDS", 0.3)
    net.dial(net.wallets[0])
    owner, frame, sent = net.dial(net.owner), net.batch()[0], []

    def flood():
        with suppress(TdmlError):
            while len(sent) < 200:
                sent.append(owner.send(frame, bytes(MIB)))

    def read_refusals():
        """gRPC tells of a call's end only after what came before it has been read."""
        while True:
            assert receive(owner).refusal == "stage 0 is not connected"

    threading.Thread(target=flood, daemon=True).start()
    with pytest.raises(PeerUnreachableError) as cut:
        read_refusals()
    assert "silent" not in str(cut.value)
    assert len(sent) < 200
    net.connect()
    assert len(exchange(net.dial(net.owner), *net.batch()).answers) == 3


def test_the_server_claims_only_a_total_that_the_owner_signed(net):
    owner = net.dial(net.owner)
    for total in (7, 5):
        exchange(owner, *net.batch(accepted_rows=total))
    assert net.relay.tally().request.accepted_rows == 7
    exchange(owner, *net.batch(accepted_rows=9, signer=seeded_wallet()))
    assert net.relay.tally() is None
