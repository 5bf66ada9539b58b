import asyncio
import json
import socket

import pytest
from web3 import AsyncWeb3, WebSocketProvider
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from tdml_node.devchain.server import MAX_REQUEST_BYTES
from tdml_node.devchain.subscriptions import MAX_SUBSCRIPTIONS
from tests.chain.devchain import DevChain

TWO_LOGS = "1 0 0 LOG1 2 0 0 LOG1"


@pytest.fixture
def ws_url(dev_url):
    return dev_url.replace("http", "ws")


def ask(peer, method, *params):
    peer.send(json.dumps({"id": 1, "method": method, "params": params}))
    return receive(peer)


def receive(peer):
    return json.loads(peer.recv(30))


def test_web3_gets_heads_and_matching_logs_and_can_transact(user, ws_url):
    async def follow():
        async with AsyncWeb3(WebSocketProvider(ws_url)) as web3:
            heads = await web3.eth.subscribe("newHeads")
            query = {"address": wanted, "topics": ["0x" + (2).to_bytes(32).hex()]}
            logs = await web3.eth.subscribe("logs", query)
            ignored = user.transact(to=other)
            sent = await web3.eth.send_raw_transaction(user.sign(to=wanted))
            receipt = await web3.eth.get_transaction_receipt(sent)
            stream = web3.socket.process_subscriptions()
            news = [await anext(stream) for _ in range(3)]
            assert [item["subscription"] for item in news] == [heads, heads, logs]
            assert [n["result"].hash for n in news[:2]] == [ignored.blockHash, receipt.blockHash]
            assert news[2]["result"] == receipt.logs[1]
            assert await web3.eth.unsubscribe(heads)

    wanted, other = user.deploy(TWO_LOGS), user.deploy(TWO_LOGS)
    asyncio.run(asyncio.wait_for(follow(), 60))


def test_a_subscription_runs_from_its_start_to_its_end(user, ws_url):
    to = user.deploy(TWO_LOGS)
    with connect(ws_url) as peer:
        user.transact(to=to)
        heads = ask(peer, "eth_subscribe", "newHeads")["result"]
        user.ask("evm_mine")
        assert int(receive(peer)["params"]["result"]["number"], 16) == user.eth.block_number
        assert [ask(peer, "eth_unsubscribe", heads)["result"] for _ in range(2)] == [True, False]
        ask(peer, "eth_subscribe", "logs")
        user.transact(to=to)
        logs = [receive(peer)["params"]["result"] for _ in range(2)]
        assert logs == user.ask("eth_getLogs", {})
        assert ask(peer, "eth_chainId")["result"] == "0x539"


def test_a_subscriber_that_stops_reading_holds_nobody_up_and_misses_nothing(user, ws_url):
    to = user.deploy("100000 0 LOG0")
    line = socket.create_connection(("127.0.0.1", int(ws_url.rpartition(":")[2])))
    line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    with connect(ws_url, sock=line, max_queue=1) as slow, connect(ws_url) as quick:
        for _ in range(16):  # 32 MB in all, which no socket's buffers hold.
            ask(slow, "eth_subscribe", "logs", {"address": to})
        ask(quick, "eth_subscribe", "newHeads")
        blocks = [hex(user.transact(to=to).blockNumber) for _ in range(10)]
        assert [receive(quick)["params"]["result"]["number"] for _ in blocks] == blocks
        late = [receive(slow)["params"]["result"]["blockNumber"] for _ in range(16 * len(blocks))]
        assert late[::16] == blocks


def test_bad_requests_and_web_pages_are_refused(user, ws_url):
    assert user.ask("eth_subscribe", "newHeads")["code"] == -32601
    with pytest.raises(InvalidStatus, match="403"):
        connect(ws_url, origin="https://example.org").close()
    with connect(ws_url) as peer:
        for params in ([], ["syncing"], [{}], ["logs", 7], ["logs", {"topics": [1]}]):
            assert ask(peer, "eth_subscribe", *params)["error"]["code"] == -32602
        for body in ("{", b"\xff", "[" * 400_000, json.dumps([{"method": "eth_chainId"}] * 101)):
            peer.send(body)
            assert receive(peer)["error"]["code"] in (-32600, -32700)
        answers = [ask(peer, "eth_subscribe", "logs") for _ in range(MAX_SUBSCRIPTIONS + 1)]
        assert ["error" in answer for answer in answers] == [False] * MAX_SUBSCRIPTIONS + [True]
        with pytest.raises(ConnectionClosedError):
            peer.send(" " * (MAX_REQUEST_BYTES + 1))
            receive(peer)


def test_sigterm_is_a_clean_exit_with_a_subscriber_connected(tmp_path, capfd):
    with DevChain(tmp_path) as chain, connect(chain.url.replace("http", "ws")) as peer:
        ask(peer, "eth_subscribe", "newHeads")
        chain.process.terminate()
        assert chain.process.wait(30) == 0
    assert capfd.readouterr().err == ""
