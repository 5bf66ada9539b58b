import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import DOMAIN
from tdml.core import FormatError
from tdml.proof.executor import WorkerDiedError
from tdml.serving.limits import batches_in_flight
from tests.rpc.calls import wait_until
from tests.serving.loopback import BATCH_ROWS, Loopback, exchange, packed, receive
from tests.wallets import seeded_wallet


@pytest.fixture
def net(tmp_path):
    with Loopback(tmp_path) as net:
        yield net


@pytest.fixture
def owner(net):
    net.connect()
    return net.dial(net.owner)


def test_a_stage_computes_nothing_that_the_owner_did_not_sign_for_it(net, owner):
    frame, _ = net.batch()
    for batch, why in [
        (net.batch(signer=seeded_wallet()), "did not sign"),
        (net.batch(job=2), "did not sign"),
        (net.batch(pipeline=1), "did not sign"),
        (net.batch(BATCH_ROWS + 1), "at most 4 rows"),
        ((frame, net.batch(columns=packed(1, 5.0))[1]), "not the one that was signed"),
        ((frame, b"junk"), "not the one that was signed"),
    ]:
        assert why in exchange(owner, *batch).refusal
    assert net.stages[0].begun == 0


@pytest.mark.parametrize("flaw", ["unsigned", "a stranger's", "another batch's"])
def test_a_later_stage_takes_only_the_signed_output_of_the_one_before(net, flaw):
    net.connect(0)
    [answer] = exchange(net.dial(net.owner), *(batch := net.batch())).answers
    net.connect(1)
    first, owner = net.dial(net.wallets[0]), net.dial(net.owner)
    sound, output = replace(batch[0], stage=1, answers=(answer,)), packed(1, 1.0)
    changes = {
        "unsigned": {"answers": ()},
        "a stranger's": {"answers": (answer.answer.sign(DOMAIN, seeded_wallet()),)},
        "another batch's": {"request": net.batch()[0].request},
    }
    for frame, refused in [(replace(sound, **changes[flaw]), True), (sound, False)]:
        first.send(frame, net.vault.encrypt([output]))
        assert ("no signed output" in receive(owner)[0].refusal) == refused


@pytest.mark.parametrize("error", [WorkerDiedError, FormatError])
def test_only_the_graphs_own_failure_is_signed(net, owner, error):
    def fail(*_):
        raise error

    net.stages[0].forward = fail
    refused = exchange(owner, *net.batch())
    assert refused.refusal
    assert not refused.answers
    net.stages[0].forward = lambda *_: None
    failed = exchange(owner, *net.batch())
    assert (failed.refusal, [each.answer.output for each in failed.answers]) == ("", [None])
    assert net.stages[1].begun == 0


def test_an_owner_that_does_not_acknowledge_is_refused_until_it_does(net, owner):
    net.stages[0].credit.open_window(0, 1000, 8)
    refusals = [exchange(owner, *net.batch(4)).refusal for _ in range(3)]
    assert refusals == ["", "", "stage 0 has answered 8 rows that the owner has not acknowledged"]
    assert not exchange(owner, *net.batch(4, accepted_rows=4)).refusal
    assert [each.credit.tally.request.accepted_rows for each in net.stages] == [4, 4]


def test_a_stage_with_a_full_queue_refuses_batches_and_still_answers_pings(net, owner):
    net.stages[0].running.clear()
    owner.send(*net.batch())
    wait_until(lambda: net.stages[0].begun)
    for _ in range(room := batches_in_flight(2)):
        owner.send(*net.batch())
    assert exchange(owner, *net.batch()).refusal == "stage 0 is busy"
    assert exchange(owner, ping := net.batch(0)[0]) == replace(ping, stage=2)
    net.stages[0].running.set()
    assert [len(receive(owner)[0].answers) for _ in range(room + 1)] == [2] * (room + 1)


def test_a_stage_outside_a_window_does_no_work(net, owner):
    net.stages[1].credit.close_window()
    for rows in (0, 1):
        assert exchange(owner, *net.batch(rows)).refusal == "stage 1 is not in an open window"
