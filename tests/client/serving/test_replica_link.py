import asyncio
import time

import pytest
import torch
from msgspec.structs import replace

from tdml_client.serving import replica_link
from tdml_client.serving.backend import GraphError, QuotaError, ReplicaError
from tdml_node.server.batch_relay import BatchRelay
from tests.rpc.calls import wait_until
from tests.serving.loopback import Loopback, infer, packed


class AlteringRelay(BatchRelay):
    """`alter` gets each answer on its way to the owner."""

    alter = None

    def _send(self, hop, frame, payload):
        if self.alter and hop == self._owner_hop and frame.answers:
            frame, payload = self.alter(frame, payload)
        return super()._send(hop, frame, payload)


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.setattr(replica_link, "PING_SECONDS", 0.05)
    with Loopback(tmp_path, relay=AlteringRelay) as net:
        yield net


def totals(net):
    return [each.credit.tally.request.accepted_rows for each in net.stages]


def test_a_batch_comes_back_signed_and_is_logged_sampled_and_acknowledged(net):
    reply = infer(net.ready_link(audit_rate=1), rows=3, value=5.0, ids=("a", "b"))
    assert torch.equal(reply.outputs["x"], torch.full((3, 3), 7.0))
    [drawn] = net.samples
    assert (drawn.sample.answers, drawn.columns) == (reply.answers, packed(3, 5.0))
    assert net.log.read() == ([(reply.answers[1].answer.number, ("a", "b"))], True)
    wait_until(lambda: totals(net) == [3, 3])


def test_a_replica_joins_the_gateway_only_once_all_its_stages_answer(net):
    net.connect(0)
    link = net.link()
    wait_until(lambda: "stage 1 is not connected" in link.health.problem)
    with pytest.raises(ReplicaError, match="not connected"):
        infer(link)
    assert not net.gateway
    net.connect(1)
    wait_until(lambda: link in net.gateway)


def test_a_batch_in_a_stage_that_dies_fails_at_once_and_the_link_comes_back(net):
    stream, link = net.connect(), net.link()
    wait_until(lambda: link in net.gateway)
    net.stages[1].running.clear()

    def kill(_):
        wait_until(lambda: net.stages[1].begun)
        stream.close()

    with pytest.raises(ReplicaError, match="cut off"):
        infer(link, meanwhile=kill)
    assert (net.gateway, net.account.accepted_rows) == (set(), 0)
    net.stages[1].running.set()
    net.connect(1)
    wait_until(lambda: link in net.gateway)
    assert infer(link).outputs["x"][0, 0] == 2


def test_an_answer_whose_caller_has_gone_is_still_paid_for_and_open_to_audit(net):
    link = net.ready_link(audit_rate=1)
    with pytest.raises(asyncio.CancelledError):
        infer(link, rows=2, meanwhile=lambda task: task.cancel())
    wait_until(lambda: totals(net) == [2, 2])
    assert len(net.samples) == 1


@pytest.mark.parametrize(
    ("alter", "why"),
    [
        (lambda frame, payload: (frame, payload[:-1]), "output does not check out"),
        (lambda f, payload: (replace(f, answers=f.answers[:1]), payload), "lacks a stage"),
        (lambda f, payload: (replace(f, answers=f.answers[::-1]), payload), "another request"),
        (
            lambda frame, payload: (
                replace(frame, answers=tuple(replace(a, signature=b"") for a in frame.answers)),
                payload,
            ),
            "did not sign",
        ),
    ],
)
def test_an_altered_answer_is_never_passed_on_or_paid_for(net, alter, why):
    link, net.relay.alter = net.ready_link(), alter
    with pytest.raises(ReplicaError, match=why):
        infer(link)
    assert (net.gateway, net.account.accepted_rows) == (set(), 0)
    wait_until(lambda: link.health.is_failing(online_since=time.monotonic()))


def test_a_signed_output_of_another_shape_is_refused_and_sent_for_audit(net):
    link = net.ready_link()
    net.stages[1].forward = lambda *_: packed(2)
    with pytest.raises(ReplicaError, match=r"should be float32\[1, 3\]"):
        infer(link)
    assert [len(each.sample.answers) for each in net.samples] == [2]


def test_a_signed_failure_is_paid_for_and_sent_for_audit(net):
    link = net.ready_link()
    net.stages[0].forward = lambda *_: None
    with pytest.raises(GraphError):
        infer(link, rows=2)
    assert (len(net.samples), net.account.accepted_rows, link.ready) == (1, 2, True)


def test_a_refused_batch_is_not_paid_for_and_the_answers_before_it_are_audited(net):
    link = net.ready_link()
    net.stages[0].forward = lambda *_: b"no tensors"
    with pytest.raises(ReplicaError, match="stage 1 was sent tensors that are not its input"):
        infer(link)
    assert ([len(each.sample.answers) for each in net.samples], net.account.accepted_rows) == (
        [1],
        0,
    )


def test_no_more_is_sent_than_the_window_can_pay_for(net):
    link = net.ready_link(payable_rows=5)
    infer(link, rows=4)
    with pytest.raises(QuotaError) as refused:
        infer(link, rows=2)
    assert 1 < refused.value.retry_seconds <= 30
    assert net.stages[0].begun == 1
    net.account.open_window(10, 30)
    infer(link, rows=2)


def test_a_replica_that_answers_pings_and_holds_a_batch_is_cut_off(net):
    link = net.ready_link(answer_seconds=0.1)
    net.stages[0].running.clear()
    with pytest.raises(ReplicaError, match="unanswered"):
        infer(link)


def test_a_retired_link_finishes_its_batches_and_a_closed_one_does_not(net):
    link = net.ready_link()
    assert infer(link, meanwhile=lambda _: link.retire()).outputs["x"][0, 0] == 2
    assert (net.gateway, link.idle, net.samples) == (set(), True, [])
    link.close()
    assert len(net.samples) == 1
    link = net.ready_link()
    net.stages[0].running.clear()
    with pytest.raises(ReplicaError, match="left the service"):
        infer(link, meanwhile=lambda _: link.close())
