"""Error answers as nodes and providers word them, and what each is taken for."""

import email.utils
import time

import pytest

from tdml.chain.connection import ChainError, Connection
from tdml.chain.errors import RateLimitedError, RevertError, RpcRefusedError, UnreachableError
from tdml.chain.jsonrpc.log_range import LogRange
from tests.chain.proxy import Proxy, error

LIMITS = [
    429,
    402,
    (403, "You are being rate limited"),
    (429, error("Your app has exceeded its compute units per second capacity.", 429)),
    (429, error("Monthly capacity limit exceeded.", 429)),
    (429, {"code": -32007, "message": "100/second request limit reached"}),
    (429, error("something new", -1)),
    (402, {"error": "Payment Required"}),
    (503, error("Too many requests", -32005)),
    error("25/second request limit reached - reduce calls per second", -32007),
    error("request limit reached", -32011),
    error("credits limited to 6000/sec", -32012),
    error("over rate limit", -32016),
    error("daily request count exceeded, request rate limited", -32005),
    error("project ID request rate exceeded", -32005),
    error("Too many requests, reason: call rate limit exhausted, retry in 10s", -32090),
    error("You've exceeded the RPS limit available on the current plan.", -32005),
    error("Exceeded the quota usage", -32001),
    error("You have reached the usage limit for your current plan", -32001),
    error("node is under too much load"),
]
RANGES = [
    413,
    (413, error("eth_getLogs is limited to a 10,000 range", -32614)),
    (
        400,
        error(
            "Under the Free tier plan, use up to a 10 block range. Upgrade to PAYG.",
            -32600,
        ),
    ),
    (429, error("block range is too wide", -32600)),
    error("query returned more than 10000 results", -32005),
    error("Log response size exceeded.", -32602),
    error("ranges over 10000 blocks are not supported on freetier", 35),
    error("range limit exceeded", -32005),
    error("exceed maximum block range: 5000"),
    error("limit exceeded", -32005),
    error("query timeout exceeded", -32002),
]
SPAN = {"fromBlock": "0x1", "toBlock": "0xffff"}


@pytest.fixture(scope="module")
def failure():
    with Proxy() as proxy:
        endpoint = Connection(proxy.url).endpoint

        def failure(answer, method="eth_getLogs"):
            proxy.fail(method, answer)
            with pytest.raises(ChainError) as caught:
                endpoint.request(method, [SPAN])
            return caught.value

        yield failure
        proxy.fail("eth_chainId", {"result": "0x1"})
        endpoint.request("eth_chainId")  # which ends the pause for whoever gets the port next


@pytest.mark.parametrize("method", ["eth_getLogs", "eth_sendRawTransaction"])
def test_every_wording_of_a_rate_limit_is_known(failure, method):
    assert [x for x in LIMITS if type(failure(x, method)) is not RateLimitedError] == []


def test_no_refusal_of_a_range_is_taken_for_a_rate_limit(failure):
    assert [x for x in RANGES if type(failure(x)) is not RpcRefusedError] == []
    assert type(failure(error("limit exceeded", -32005), "eth_call")) is RateLimitedError


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (error("exceeds block gas limit"), RpcRefusedError),
        (error("gas limit reached", -32005), RpcRefusedError),
        (error("in-flight transaction limit reached for delegated accounts"), RpcRefusedError),
        (error("execution reverted: rate limit", 3), RevertError),
        (error("VM execution error.", -32015, data="Out of gas"), RpcRefusedError),
        (error("transaction indexing is in progress"), UnreachableError),
    ],
)
def test_other_limits_are_not_rate_limits(failure, answer, kind):
    assert type(failure(answer, "eth_sendRawTransaction")) is kind


@pytest.mark.parametrize(
    "data", ["err: 0x7a933234 (supplied gas 100000000)", "Reverted 0x7a933234"]
)
def test_netherminds_reverts_carry_their_data(failure, data):
    found = failure(error("VM execution error.", -32015, data=data), "eth_estimateGas")
    assert (type(found), found.data.hex()) == (RevertError, "7a933234")


def test_the_wait_that_a_provider_asks_for_is_read_in_each_form(failure):
    in_a_minute = email.utils.formatdate(time.time() + 60, usegmt=True)
    asked = [
        (429, "", {"Retry-After": "60"}),
        (200, error("over rate limit"), {"Retry-After": in_a_minute}),
        error("rate limited", -32005, data={"rate": {"backoff_seconds": 60}}),
        error("RPS limit", -32005, data={"try_again_in": "60000.5ms"}),
        error("call rate limit exhausted, retry in 1m0s", -32090),
    ]
    assert [failure(each).retry_seconds for each in asked] == [pytest.approx(60, abs=10)] * 5
    assert failure((429, "", {"Retry-After": "soon"})).retry_seconds == 0


def read(learnt, blocks, limit, reason):
    """The calls, and how many of them were refused."""
    calls = refused = 0
    while blocks:
        span, calls = min(blocks, learnt.blocks), calls + 1
        if span > limit:
            assert learnt.note_refusal(span, reason)
            refused += 1
        else:
            learnt.note_success(span)
            blocks -= span
    return calls, refused


@pytest.mark.parametrize("limit", [1, 10, 500, 2000, 9999])
@pytest.mark.parametrize(
    "reason", ["no", "limited to a {:,} range", "max block range 10000", "range [0x0, 0x2] works"]
)
def test_a_learnt_range_is_used_nearly_in_full_and_seldom_overshot(limit, reason):
    if "works" in reason:
        reason = f"this block range should work: [0x10, {hex(15 + limit)}]"
    calls, refused = read(LogRange(), 2000 * limit, limit, reason.format(limit))
    assert refused <= 25 and calls <= 2000 * 1.15 + refused


def test_one_crowded_stretch_does_not_slow_the_rest():
    learnt = LogRange()
    read(learnt, 50, 5, "query returned more than 10000 results")
    assert read(learnt, 10**6, 10**6, "")[0] < 100
