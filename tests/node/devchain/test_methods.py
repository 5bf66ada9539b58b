"""The `tdml_` methods, as clients of TDML 0.1.0 call them, and the limit on logs."""

import json
import time

from websockets.sync.client import connect

from tests.chain.counter import COUNTER


def head(user):
    block = user.eth.get_block("latest")
    return block.number, block.hash.to_0x_hex()


def test_mine_if_successful_returns_the_receipt_once_and_mines_no_failure(user):
    to = user.transact(data=COUNTER).contractAddress
    raw = user.sign(to=to)
    receipt = user.ask("tdml_mineIfSuccessful", raw)
    assert receipt == user.ask("eth_getTransactionReceipt", receipt["transactionHash"])
    assert (receipt["status"], len(receipt["logs"])) == ("0x1", 1)
    before = head(user)
    assert user.ask("tdml_mineIfSuccessful", raw) == receipt
    reverted = user.ask("tdml_mineIfSuccessful", user.sign(to=to, data="0x0102"))
    assert reverted == {"code": 3, "message": "execution reverted", "data": "0x0102"}
    starved = user.ask("tdml_mineIfSuccessful", user.sign(to=to, gas=21_100))
    assert (starved["code"], starved["message"][:8]) == (-32000, "OutOfGas")
    assert head(user) == before


def test_fund_honours_a_ticket_once(user):
    before = user.eth.get_balance(user.address)
    for ticket in ("01", "01", "02"):
        assert user.ask("tdml_fund", user.address, "0x5", "0x" + ticket * 32) is None
    assert user.eth.get_balance(user.address) == before + 10


def test_await_logs_waits_for_a_block_and_tells_another_chain(user, dev_url):
    to = user.transact(data=COUNTER).contractAddress
    number, block_hash = head(user)
    quiet = user.ask("tdml_awaitLogs", [to], number, block_hash, 0.01)
    assert 0 < quiet.pop("time") <= time.time()
    news = {"diverged": False, "block": number, "hash": block_hash, "caughtUp": True, "logs": []}
    assert quiet == news
    assert user.ask("tdml_awaitLogs", [to], number, "0x" + "00" * 32, 0)["diverged"]
    assert user.ask("tdml_awaitLogs", [], -1, None, 0).items() >= news.items()
    with connect(dev_url.replace("http", "ws")) as peer:
        peer.send(
            json.dumps({"method": "tdml_awaitLogs", "params": [[to], number, block_hash, 10]})
        )
        logs = user.ask("tdml_mineIfSuccessful", user.sign(to=to))["logs"]
        news |= {"block": number + 1, "hash": logs[0]["blockHash"], "logs": logs}
        assert json.loads(peer.recv(30))["result"].items() >= news.items()


def test_more_logs_than_one_answer_holds_arrive_whole(user):
    to = user.deploy("3400 again: 0 0 LOG0 1 SWAP1 SUB DUP1 @again JUMPI")
    start = head(user)
    logs = [user.ask("tdml_mineIfSuccessful", user.sign(to=to))["logs"] for _ in range(4)]
    first = user.ask("tdml_awaitLogs", [to], *start, 0)
    second = user.ask("tdml_awaitLogs", [to], first["block"], first["hash"], 0)
    assert (first["caughtUp"], second["caughtUp"]) == (False, True)
    assert first["logs"] + second["logs"] == [log for block in logs for log in block]
    assert len(first["logs"] + second["logs"]) == 4 * 3400
    refusal = user.ask("eth_getLogs", {"address": to, "fromBlock": hex(start[0])})
    assert refusal["message"] == "query returned more than 10000 results"
