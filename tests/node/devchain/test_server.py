import contextlib
import http.client
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from eth_account import Account
from web3 import Web3
from web3.exceptions import ContractLogicError

from tdml.chain.connection import Connection, RpcRefusedError, UnreachableError
from tdml.chain.dev import DEV_CHAIN_ID, dev_wallet
from tdml.chain.follower import Follower
from tdml.errors import FormatError, StorageError, TdmlError
from tdml.wallet import Wallet
from tdml_node.devchain import serve
from tdml_node.devchain.chain import Chain
from tdml_node.devchain.database import Database
from tdml_node.devchain.server import MAX_REQUEST_BYTES
from tdml_node.devchain.transactions import Call, RejectedError, parse_transaction
from tests.chain.counter import Counter, assemble, counts, deployment, rich_wallet
from tests.chain.devchain import DevChain
from tests.chain.fixtures import eventually


def test_nothing_acknowledged_is_lost_to_kill_9_and_sigterm_is_a_clean_exit(tmp_path):
    def keep_adding():
        while len(receipts) < 40:
            with contextlib.suppress(UnreachableError):  # the restart can outlast a call's patience
                receipts.append(counter.add())

    receipts = []
    with DevChain(tmp_path) as chain, ThreadPoolExecutor() as pool:
        connection = Connection(chain.url)
        counter = Counter(connection)
        adding = pool.submit(keep_adding)
        eventually(lambda: len(receipts) >= 5)
        chain.kill()
        chain.start()
        adding.result()
        logs = connection.logs(counter.addresses, 0, connection.head().number)
        assert logs == [receipt.logs[0] for receipt in receipts]
        assert counts(logs) == list(range(1, 41))
        assert connection.head().timestamp <= time.time()
        chain.process.terminate()
        assert chain.process.wait(10) == 0


def test_a_full_disk_is_an_error_that_changes_nothing(tmp_path):
    with contextlib.closing(Database(tmp_path)) as database:
        chain, address = Chain(database), b"a" * 20
        database._sql.execute("PRAGMA max_page_count = 1")
        with pytest.raises(StorageError, match="full"):
            for ticket in range(100):
                chain.fund(address, 1, bytes([ticket]))
        assert chain.accounts().get_balance(address) == chain.head.number == ticket
        database._sql.execute("PRAGMA max_page_count = 1000")
        for _ in range(2):
            chain.fund(address, 1, bytes([ticket]))
        assert chain.accounts().get_balance(address) == ticket + 1


def test_a_newer_or_damaged_database_and_a_busy_port_are_explained(tmp_path, dev_url):
    with pytest.raises(TdmlError, match="Cannot listen"):
        serve(tmp_path, "127.0.0.1", int(dev_url.rpartition(":")[2]), print)
    with contextlib.closing(sqlite3.connect(tmp_path / "chain.sqlite")) as sql:
        sql.execute("PRAGMA user_version = 99")
    with pytest.raises(FormatError, match="version 99"):
        serve(tmp_path, "127.0.0.1", 0, print)
    (tmp_path / "chain.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(StorageError, match="Cannot open"):
        serve(tmp_path, "127.0.0.1", 0, print)


def test_web3_can_use_the_chain(dev):
    eth, wallet, counter = Web3(Web3.HTTPProvider(dev.origin)).eth, rich_wallet(dev), Counter(dev)
    call = {"from": wallet.address, "to": counter.address, "chainId": eth.chain_id}
    styles = [{}, {"accessList": []}]
    for nonce, style in enumerate(styles):
        fields = call | style | {"nonce": nonce, "gasPrice": eth.gas_price}
        signed = Account.sign_transaction(fields | {"gas": eth.estimate_gas(call)}, wallet.secret)
        receipt = eth.wait_for_transaction_receipt(eth.send_raw_transaction(signed.raw_transaction))
        assert (receipt.status, receipt.type, receipt["from"]) == (1, nonce, wallet.address)
    block = eth.get_block(receipt.blockHash, full_transactions=True)
    assert block.transactions == [eth.get_transaction(signed.hash)]
    assert block.parentHash == eth.get_block(block.number - 1).hash
    assert eth.get_block_receipts(block.number) == [receipt]
    history = [eth.get_storage_at(counter.address, 0, block.number - age) for age in (2, 1, 0)]
    assert [int.from_bytes(value) for value in history] == [0, 1, 2]
    counter.add()
    mine = eth.get_logs({"fromBlock": 0, "topics": [receipt.logs[0].topics[0].to_0x_hex()]})
    assert len(mine) == 2 and mine[-1] == receipt.logs[0]
    assert eth.fee_history(2, "latest", [50]).baseFeePerGas == [eth.gas_price] * 3
    assert eth.get_balance(dev_wallet(1).address) > 10**24
    with pytest.raises(ContractLogicError):
        eth.call(call | {"data": "0x01020304"})


def test_calls_run_at_the_present_time_and_not_the_last_blocks(tmp_path, monkeypatch):
    clock = Call(bytes(20), b"", 0, assemble("TIMESTAMP 0 MSTORE 32 0 RETURN"), 100_000)
    with contextlib.closing(Database(tmp_path)) as database:
        chain = Chain(database)
        genesis = chain.head.timestamp
        for wall, expected in [(genesis + 500, genesis + 500), (genesis - 500, genesis)]:
            monkeypatch.setattr("tdml_node.devchain.chain.time.time", lambda wall=wall: wall)
            assert int.from_bytes(chain.call(clock).output) == expected


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"chainId": 1}, "invalid chain id"),
        ({"chainId": None}, "replay-protected"),
        ({"nonce": 1}, "nonce too high"),
        ({"gas": 20_999}, "intrinsic gas"),
        ({"gas": 30_000_001}, "block gas limit"),
        ({"gasPrice": 1}, "base fee"),
        ({"value": 10**30}, "insufficient funds"),
        ({"data": bytes(200_000)}, "oversized"),
    ],
)
def test_an_invalid_transaction_is_refused_and_mines_nothing(dev, change, reason):
    fields = {"chainId": DEV_CHAIN_ID, "nonce": 0, "gas": 21_000, "gasPrice": 10**9}
    fields |= {"to": Wallet().address} | change
    signed = Account.sign_transaction(fields, rich_wallet(dev).secret)
    head = dev.head()
    with pytest.raises(RpcRefusedError, match=reason):
        dev.request("eth_sendRawTransaction", [signed.raw_transaction.to_0x_hex()])
    assert dev.head() == head


def test_truncated_padded_and_deeply_nested_transactions_are_refused_at_once():
    fields = {"chainId": DEV_CHAIN_ID, "nonce": 0, "gas": 60_000, "gasPrice": 10**9}
    raw = bytes(Account.sign_transaction(fields, dev_wallet(2).secret).raw_transaction)
    assert parse_transaction(raw).call.sender.hex() == dev_wallet(2).address[2:].lower()
    respelt = raw[:2] + b"\xc0" + raw[3:]  # The nonce as an empty list.
    nested = bytes(300)
    while len(nested) < 130_000:
        size = len(nested).to_bytes(3).lstrip(b"\0")
        nested = bytes([0xF7 + len(size)]) + size + nested
    began = time.process_time()
    for bad in [nested, respelt, raw + b"\0", *(raw[:end] for end in range(len(raw)))]:
        with pytest.raises(RejectedError):
            parse_transaction(bad)
    assert time.process_time() - began < 1


def post(connection, body, **headers):
    with contextlib.closing(http.client.HTTPConnection(connection.origin[7:])) as client:
        client.request("POST", "/", body, {"Content-Type": "application/json"} | headers)
        response = client.getresponse()
        return response.status, json.load(response)


def test_malformed_and_oversized_requests_are_refused(dev):
    assert post(dev, b"", **{"Content-Length": str(MAX_REQUEST_BYTES + 1)})[0] == 413
    assert post(dev, b"", **{"Content-Type": "text/plain"})[0] == 415
    call = {"id": 1, "method": "eth_chainId"}
    nested = '{"method": "eth_call", "params": ' + "[" * 400_000
    for body in ["{", "7", "[]", json.dumps([call] * 101), nested, nested[:4000]]:
        assert post(dev, body)[1]["error"]["code"] in (-32600, -32700)
    assert [a["result"] for a in post(dev, json.dumps([call] * 2))[1]] == ["0x539"] * 2


def test_more_logs_than_one_answer_holds_arrive_whole(dev):
    sender = Counter(dev).sender
    code = deployment(assemble("3400 again: 0 0 LOG0 1 SWAP1 SUB DUP1 @again JUMPI"))
    made = sender.send(None, code)
    last = [sender.send(made.contract_address, b"") for _ in range(4)][-1].block
    follower = Follower(dev, [made.contract_address], made.block)
    first, second = follower.poll(), follower.poll()
    assert (first.caught_up, second.caught_up) == (False, True)
    assert list(first.logs + second.logs) == dev.logs([made.contract_address], made.block, last)
    assert len(first.logs + second.logs) == 4 * 3400
