import contextlib
import http.client
import json
import socket
import sqlite3
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import rlp
from eth_account import Account
from web3.exceptions import ContractLogicError

from tdml.chain.dev import DEV_CHAIN_ID, dev_wallet
from tdml.core import FormatError, StorageError, TdmlError
from tdml_node.devchain import serve
from tdml_node.devchain.chain import Chain
from tdml_node.devchain.database import Database
from tdml_node.devchain.parameters import as_call
from tdml_node.devchain.server import MAX_CONNECTIONS, MAX_REQUEST_BYTES
from tdml_node.devchain.transactions import RejectedError, parse_transaction
from tests.chain.counter import COUNTER, assemble
from tests.chain.devchain import DevChain
from tests.chain.fixtures import eventually
from tests.node.devchain.wallets import User


def test_nothing_acknowledged_is_lost_to_kill_9_and_sigterm_is_a_clean_exit(tmp_path):
    def keep_adding():
        for nonce in range(1, 41):
            raw = user.sign(to=counter, nonce=nonce)
            receipts.append(eventually(lambda raw=raw: send(raw), 120))

    def send(raw):
        with contextlib.suppress(OSError):
            return user.ask("eth_getTransactionReceipt", user.ask("eth_sendRawTransaction", raw))

    receipts = []
    with DevChain(tmp_path) as chain, ThreadPoolExecutor() as pool:
        user = User(chain.url)
        counter = user.transact(data=COUNTER).contractAddress
        adding = pool.submit(keep_adding)
        eventually(lambda: len(receipts) >= 5)
        chain.kill()
        chain.start()
        adding.result()
        logs = user.ask("eth_getLogs", {"fromBlock": "earliest"})
        assert logs == [receipt["logs"][0] for receipt in receipts]
        assert [int(log["data"], 16) for log in logs] == list(range(1, 41))
        assert user.eth.get_block("latest").timestamp <= time.time()
        chain.process.terminate()
        assert chain.process.wait(30) == 0


def test_a_released_chain_opens_whole_and_carries_on(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "saved" / "format-1.tar.xz") as archive:
        archive.extractall(
            tmp_path, [m for m in archive if "chain.sqlite" in m.name], filter="data"
        )
    (path,) = tmp_path.rglob("chain.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as sql:
        blocks = sql.execute("SELECT hash, receipt FROM blocks ORDER BY number").fetchall()
        logs = [json.loads(entry) for (entry,) in sql.execute("SELECT entry FROM logs")]
        slots = sql.execute("SELECT * FROM state WHERE length(key) = 53 LIMIT 50").fetchall()
    with DevChain(path.parent) as chain:
        user = User(chain.url)
        assert logs and user.ask("eth_getLogs", {"fromBlock": "earliest"}) == logs
        for number, (block_hash, receipt) in enumerate(blocks):
            assert user.eth.get_block(number + 1).parentHash == block_hash
            for served in user.ask("eth_getBlockReceipts", hex(number)) if receipt else ():
                assert served.items() >= json.loads(receipt).items()
        assert slots
        for key, number, value in slots:
            place = "0x" + key[1:21].hex(), "0x" + key[21:].hex(), hex(number)
            assert int(user.ask("eth_getStorageAt", *place), 16) == int.from_bytes(value)
        assert user.transact(data=COUNTER).blockNumber == len(blocks) + 1


def test_a_full_disk_is_an_error_that_changes_nothing(tmp_path):
    with contextlib.closing(Database(tmp_path)) as database:
        chain, address = Chain(database), b"a" * 20
        database._sql.execute("PRAGMA max_page_count = 1")
        with pytest.raises(StorageError, match="full"):
            for ticket in range(100):
                chain.fund(address, 1, bytes([ticket]))
        assert chain.state().get_balance(address) == chain.head.number == ticket
        database._sql.execute("PRAGMA max_page_count = 1000")
        for _ in range(2):
            chain.fund(address, 1, bytes([ticket]))
        assert chain.state().get_balance(address) == ticket + 1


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


def test_web3_can_use_the_chain(user):
    eth, wallet, counter = user.eth, user.wallet, user.transact(data=COUNTER).contractAddress
    call = {"from": wallet.address, "to": counter, "chainId": eth.chain_id}
    styles = [{}, {"accessList": []}]
    for kind, style in enumerate(styles):
        fields = call | style | {"nonce": kind + 1, "gasPrice": eth.gas_price}
        signed = Account.sign_transaction(fields | {"gas": eth.estimate_gas(call)}, wallet.secret)
        receipt = eth.wait_for_transaction_receipt(eth.send_raw_transaction(signed.raw_transaction))
        assert (receipt.status, receipt.type, receipt["from"]) == (1, kind, wallet.address)
    block = eth.get_block(receipt.blockHash, full_transactions=True)
    assert block.transactions == [eth.get_transaction(signed.hash)]
    assert block.parentHash == eth.get_block(block.number - 1).hash
    assert eth.get_block_receipts(block.number) == [receipt]
    history = [eth.get_storage_at(counter, 0, block.number - age) for age in (2, 1, 0)]
    assert [int.from_bytes(value) for value in history] == [0, 1, 2]
    User(user.web3.provider.endpoint_uri, "other").transact(to=counter)
    mine = eth.get_logs({"fromBlock": 0, "topics": [receipt.logs[0].topics[0].to_0x_hex()]})
    assert len(mine) == 2 and mine[-1] == receipt.logs[0]
    assert eth.fee_history(2, "latest", [50]).baseFeePerGas == [eth.gas_price] * 3
    assert eth.get_balance(dev_wallet(1).address) > 10**24
    with pytest.raises(ContractLogicError):
        eth.call(call | {"data": "0x01020304"})


def test_calls_run_at_the_present_time_and_not_the_last_blocks(tmp_path, monkeypatch):
    clock = as_call({"data": "0x" + assemble("TIMESTAMP 0 MSTORE 32 0 RETURN").hex()})
    with contextlib.closing(Database(tmp_path)) as database:
        chain = Chain(database)
        genesis = chain.head.timestamp
        for wall, expected in [(genesis + 500, genesis + 500), (genesis - 500, genesis)]:
            monkeypatch.setattr("tdml_node.devchain.chain.time.time", lambda wall=wall: wall)
            assert int.from_bytes(chain.state().call(clock).output) == expected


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
        ({"data": bytes(50_000), "to": None, "gas": 10**6}, "max initcode size"),
        ({"value": 2**256, "accessList": []}, "longer than 256 bits"),
    ],
)
def test_an_invalid_transaction_is_refused_and_mines_nothing(user, change, reason):
    raw = user.sign(**{"gas": 21_000, "gasPrice": 10**9, "to": user.address} | change)
    head = user.eth.block_number
    assert reason in user.ask("eth_sendRawTransaction", raw)["message"]
    assert user.eth.block_number == head


@pytest.mark.parametrize("style", [{}, {"gasPrice": 10**9}, {"gasPrice": 10**9, "accessList": []}])
def test_the_mirror_image_of_a_signature_is_refused(user, style):
    curve_order = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
    raw = bytes.fromhex(user.sign(to=user.address, **style)[2:])
    prefix = raw[:1] if raw[0] < 0xC0 else b""
    *fields, v, r, s = rlp.decode(raw[len(prefix) :])
    v = (1 if prefix else 4 * DEV_CHAIN_ID + 71) - int.from_bytes(v)
    mirror = prefix + rlp.encode([*fields, v, r, curve_order - int.from_bytes(s)])
    assert (
        "invalid transaction" in user.ask("eth_sendRawTransaction", "0x" + mirror.hex())["message"]
    )


def test_truncated_padded_and_deeply_nested_transactions_are_refused_at_once():
    fields = {"chainId": DEV_CHAIN_ID, "nonce": 0, "gas": 60_000, "gasPrice": 10**9}
    raw = bytes(Account.sign_transaction(fields, dev_wallet(2).secret).raw_transaction)
    assert parse_transaction(raw).sender.hex() == dev_wallet(2).address[2:].lower()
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


def post(url, body, **headers):
    with contextlib.closing(http.client.HTTPConnection(url[7:])) as client:
        client.request("POST", "/", body, {"Content-Type": "application/json"} | headers)
        response = client.getresponse()
        return response.status, json.load(response)


def test_malformed_and_oversized_requests_are_refused(dev_url):
    assert post(dev_url, b"", **{"Content-Length": str(MAX_REQUEST_BYTES + 1)})[0] == 413
    assert post(dev_url, b"", **{"Content-Type": "text/plain"})[0] == 415
    call = {"id": 1, "method": "eth_chainId"}
    nested = '{"method": "eth_call", "params": ' + "[" * 400_000
    for body in ["{", "7", "[]", json.dumps([call] * 101), nested, nested[:4000]]:
        assert post(dev_url, body)[1]["error"]["code"] in (-32600, -32700)
    assert [a["result"] for a in post(dev_url, json.dumps([call] * 2))[1]] == ["0x539"] * 2


def test_connections_past_the_limit_are_closed_and_the_rest_are_served(tmp_path):
    with DevChain(tmp_path) as chain, contextlib.ExitStack() as cleanup:
        first, *_, last = [
            cleanup.enter_context(socket.create_connection(("127.0.0.1", chain.port), 30))
            for _ in range(MAX_CONNECTIONS + 1)
        ]
        assert last.recv(1) == b""
        first.sendall(b"POST / HTTP/1.1\r\nHost: chain\r\n\r\n")
        assert b" 411 " in first.recv(100)
