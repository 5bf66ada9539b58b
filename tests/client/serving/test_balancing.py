import asyncio
import functools

import pytest
import torch

from tdml_client.serving import balancing
from tdml_client.serving.backend import GraphError, QuotaError, ReplicaError
from tdml_client.serving.balancing import Balancer
from tdml_client.serving.batching import OpenRequest
from tdml_client.serving.errors import OverloadError, RequestError, UnavailableError
from tdml_client.serving.inputs import columns_of
from tdml_client.serving.metrics import Metrics
from tests.client.serving.fake_replicas import SIGNATURE, FakeReplica, inputs, model


class _JumpingLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer, so that times are exact and cost nothing."""

    def __init__(self):
        super().__init__()
        self._now, select = 1000.0, self._selector.select

        def jump(timeout):
            self._now += timeout
            return select(0)

        self._selector.select = jump

    def time(self):
        return self._now


def on_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        with asyncio.Runner(loop_factory=_JumpingLoop) as runner:
            runner.run(test(**arguments))

    return run


def now():
    return asyncio.get_running_loop().time()


class Rig:
    def __init__(self, *replicas):
        self.balancer = Balancer(SIGNATURE, 30, Metrics(), asyncio.get_running_loop())
        for replica in replicas:
            self.balancer.add(replica)

    def send(self, first, rows=1, waits=False):
        columns = columns_of(inputs(first, rows), SIGNATURE)
        request = OpenRequest(str(first), columns, 30, waits=waits)
        self.balancer.submit(request)
        return request.result

    async def ask(self, first, rows=1):
        return await answered(self.send(first, rows), first, rows)


async def answered(result, first, rows=1):
    """Check the outputs, and name the replica."""
    prediction = await result
    for name, expected in model(**inputs(first, rows)).items():
        assert torch.equal(prediction.output(name).tensor(), expected)
    return prediction.parts[0].replica


def replica(name, seconds=0.01, **settings):
    fake = FakeReplica(name, **settings)
    fake.seconds = seconds
    return fake


@on_loop
async def test_a_lone_request_waits_for_nothing():
    began = now()
    await Rig(replica("a", 0)).ask(1)
    assert now() == began


@on_loop
async def test_requests_that_come_while_a_replica_is_busy_share_a_batch():
    rig = Rig(a := replica("a"))
    results = []
    for n in range(5):
        results.append(answered(rig.send(n, 1 + n % 2), n, 1 + n % 2))
        await asyncio.sleep(0.001)
    await asyncio.gather(*results)
    assert [(b.rows, b.request_ids) for b in a.batches] == [(1, ("0",)), (6, ("1", "2", "3", "4"))]


@on_loop
async def test_busy_callers_settle_into_equal_batches_on_all_replicas():
    rig = Rig(a := replica("a"), b := replica("b"))

    async def caller(n):
        for _ in range(20):
            await asyncio.sleep(0.0001 * n)
            await rig.ask(n)

    await asyncio.gather(*map(caller, range(8)))
    assert a.sizes[8:16] == b.sizes[8:16] == [4] * 8


@on_loop
async def test_a_large_request_is_split_over_replicas_and_put_back_in_order():
    a, b = replica("a", 0.03), replica("b", 0.01)
    await Rig(a, b).ask(1, 83)
    assert a.sizes and b.sizes and sorted(a.sizes + b.sizes) == [3, *[8] * 10]


@on_loop
async def test_a_large_request_neither_holds_up_small_ones_nor_times_out_while_it_advances():
    rig, began = Rig(replica("a", 1)), now()
    large = rig.send(1, 800)
    await asyncio.sleep(1.5)
    rig.balancer.check_room()
    await rig.ask(2)
    assert now() - began < 5
    await answered(large, 1, 800)
    assert now() - began > 30


@on_loop
async def test_idle_replicas_take_turns_and_a_busy_one_is_passed_over():
    rig = Rig(replica("a"), replica("b", stages=3), replica("c", stages=3))
    assert [await rig.ask(n) for n in range(6)] == list("abcabc")
    results = []
    for n, rows in enumerate([1, 7, 2, 1]):
        results.append(answered(rig.send(n, rows), n, rows))
        await asyncio.sleep(0.001)
    assert await asyncio.gather(*results) == list("abcc")


@pytest.mark.parametrize("error", [ReplicaError("cut off"), KeyError("a bug in the link")])
@on_loop
async def test_no_request_is_lost_when_a_replica_dies_under_load(error):
    rig = Rig(a := replica("a"), replica("b"))

    async def caller(n):
        return [await rig.ask(100 * n + each) for each in range(10)]

    callers = asyncio.gather(*map(caller, range(20)))
    await asyncio.sleep(0.025)
    a.error = error
    answerers = await callers
    assert {each[0] for each in answerers} == {"a", "b"}
    assert {each[-1] for each in answerers} == {"b"}


@on_loop
async def test_a_stalled_replica_delays_one_request_a_little_and_is_then_avoided():
    rig = Rig(a := replica("a"), replica("b"))
    await rig.ask(0), await rig.ask(1)
    a.seconds, began = 3600, now()
    assert [await rig.ask(n) for n in range(10)] == ["b"] * 10
    assert now() - began < 0.25 and len(a.batches) == 2
    a.seconds = 0.01
    await asyncio.sleep(35)
    assert {await rig.ask(0), await rig.ask(1)} == {"a", "b"}


@on_loop
async def test_a_replica_that_is_always_slow_gets_little_work_until_it_is_the_last():
    rig = Rig(fast := replica("fast"), slow := replica("slow", 0.5))
    assert [await rig.ask(n) for n in range(300)] == ["fast"] * 300
    assert len(slow.batches) == 1
    rig.balancer.remove(fast)
    assert await rig.ask(0) == "slow"


@on_loop
async def test_an_admitted_request_waits_for_a_replacement():
    rig = Rig(a := replica("a"))
    result = rig.send(1)
    await asyncio.sleep(0.005)
    a.error = ReplicaError("cut off")
    rig.balancer.remove(a)
    await asyncio.sleep(10)
    with pytest.raises(UnavailableError):
        rig.balancer.check_room()
    rig.balancer.add(replica("b"))
    assert await answered(result, 1) == "b"


@on_loop
async def test_a_replica_that_keeps_failing_gives_quick_refusals_and_is_tried_again():
    rig, began = Rig(a := replica("a")), now()
    a.error = ReplicaError("a stage is not connected")
    patient = rig.send(2, waits=True)
    with pytest.raises(UnavailableError, match="attempts"):
        await rig.ask(1)
    assert now() - began < 1 and not rig.balancer.ready
    a.error = None
    await answered(patient, 2)
    assert rig.balancer.ready


@on_loop
async def test_a_request_that_no_replica_answers_fails_at_the_timeout():
    began = now()
    with pytest.raises(UnavailableError, match="30 s"):
        await Rig(replica("a", 3600)).ask(1)
    assert now() - began == pytest.approx(30)


@pytest.mark.parametrize("replicas", ["a", "ab"])
@on_loop
async def test_only_the_requests_that_the_model_fails_on_are_refused(replicas):
    rig = Rig(*map(replica, replicas))
    firsts = [1, 2, -3, 4, 5, 6, -7, 8]
    results = [answered(rig.send(first), first) for first in firsts]
    outcomes = await asyncio.gather(*results, return_exceptions=True)
    assert [type(each) for each in outcomes] == [RequestError if n < 0 else str for n in firsts]
    assert "'ids'" in str(outcomes[2])


@on_loop
async def test_one_replica_cannot_put_the_blame_on_a_caller():
    rig = Rig(liar := replica("liar"), replica("b"))
    liar.error = GraphError("it says")
    assert await rig.ask(1) == "b" and liar.batches


@on_loop
async def test_a_withdrawn_request_is_never_sent_or_sent_again():
    rig = Rig(a := replica("a"))
    large = rig.send(1, 800)
    await asyncio.sleep(0.001)
    small = rig.send(2)
    large.cancel(), small.cancel()
    a.error = ReplicaError("cut off")
    await asyncio.sleep(60)
    assert [batch.request_ids for batch in a.batches] == [("1",), ("1",)]


@on_loop
async def test_work_goes_to_a_replica_that_can_be_paid_and_is_refused_when_none_can():
    rig = Rig(a := replica("a", 0), b := replica("b", 0))
    a.error = QuotaError("spent", 20)
    assert await rig.ask(1) == "b"
    b.error, began = QuotaError("spent", 12), now()
    patient = rig.send(3, waits=True)
    with pytest.raises(OverloadError) as refusal:
        await rig.ask(2)
    assert (refusal.value.status, refusal.value.retry_seconds, now()) == (429, 12, began)
    with pytest.raises(OverloadError, match="paid"):
        rig.balancer.check_room()
    b.error = None
    assert await answered(patient, 3) == "b"


@on_loop
async def test_what_is_admitted_under_overload_is_answered_in_time():
    rig = Rig(replica("a", 2))
    await rig.ask(0, 8)
    admitted = []
    with pytest.raises(OverloadError, match="busy"):
        for n in range(1000):
            rig.balancer.check_room()
            admitted.append(answered(rig.send(n), n))
    assert len(await asyncio.gather(*admitted)) > 32


@on_loop
async def test_the_queue_is_bounded_before_any_speed_is_known():
    rig = Rig(replica("a", 3600))
    results = [rig.send(n) for n in range(balancing.MAX_QUEUED_REQUESTS)]
    with pytest.raises(OverloadError):
        rig.balancer.check_room()
    for result in results:
        result.cancel()
    await asyncio.sleep(0)
    rig.balancer.check_room()


@on_loop
async def test_closing_lets_open_requests_finish_within_the_grace():
    rig = Rig(replica("a", 1))
    short, long = rig.send(1), rig.send(2, 800)
    await rig.balancer.close(5)
    await answered(short, 1)
    for result in long, rig.send(3):
        with pytest.raises(UnavailableError, match="clos"):
            await result
