"""The JSON-RPC methods: the standard ones that wallets and libraries need, and three of TDML's."""

import asyncio
import contextlib
from typing import Any

import msgspec
from eth_utils.crypto import keccak

from tdml.chain.connection import DEV_CHAIN_CLIENT
from tdml.chain.dev import DEV_CHAIN_ID, DEV_GAS_LIMIT, DEV_GAS_PRICE_WEI
from tdml_node.devchain.accounts import Accounts
from tdml_node.devchain.chain import Chain
from tdml_node.devchain.database import StoredBlock
from tdml_node.devchain.execution import Outcome
from tdml_node.devchain.jsonrpc import Table
from tdml_node.devchain.parameters import LogFilter, as_bytes, as_number
from tdml_node.devchain.transactions import Call, RejectedError, parse_transaction

MAX_LOGS = 10_000

_MAX_WAIT_SECONDS = 10.0
_MAX_FEE_BLOCKS = 1024
_PRESENT = ("latest", "pending", "safe", "finalized", None)


class Methods:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._database = database = chain.database
        self.table: Table = {
            "web3_clientVersion": lambda: DEV_CHAIN_CLIENT,
            "web3_sha3": lambda data: _hex(keccak(as_bytes(data))),
            "net_version": lambda: str(DEV_CHAIN_ID),
            "net_listening": lambda: True,
            "eth_chainId": lambda: hex(DEV_CHAIN_ID),
            "eth_syncing": lambda: False,
            "eth_accounts": list,
            "eth_blockNumber": lambda: hex(chain.head.number),
            "eth_gasPrice": lambda: hex(DEV_GAS_PRICE_WEI),
            "eth_maxPriorityFeePerGas": lambda: "0x0",
            "eth_feeHistory": self._fee_history,
            "eth_getBalance": lambda a, at=None: hex(self._state(at).get_balance(as_bytes(a, 20))),
            "eth_getCode": lambda a, at=None: _hex(self._state(at).get_code(as_bytes(a, 20))),
            "eth_getTransactionCount": lambda a, at=None: hex(
                self._state(at).get_nonce(as_bytes(a, 20))
            ),
            "eth_getStorageAt": lambda a, slot, at=None: _hex(
                self._state(at).get_storage(as_bytes(a, 20), as_number(slot)).to_bytes(32)
            ),
            "eth_getBlockByNumber": lambda at, full=False: _block(self._find(at), full),
            "eth_getBlockByHash": lambda h, full=False: _block(
                database.block_with_hash(as_bytes(h, 32)), full
            ),
            "eth_getBlockReceipts": self._block_receipts,
            "eth_getTransactionByHash": self._transaction,
            "eth_getTransactionReceipt": lambda h: self._receipt(
                database.block_with_transaction(as_bytes(h, 32))
            ),
            "eth_getLogs": self._logs,
            "eth_call": lambda call, at=None: _hex(self._run(call, at).output),
            "eth_estimateGas": lambda call, at=None: hex(self._run(call, at).gas_needed),
            "eth_sendRawTransaction": self._send,
            "evm_mine": lambda: self._skip(0),
            "evm_increaseTime": self._skip,
            "tdml_mineIfSuccessful": lambda raw: self._receipt(self._mine(raw, True)),
            "tdml_awaitLogs": self._await_logs,
            "tdml_fund": self._fund,
        }

    def _find(self, at: Any) -> StoredBlock | None:
        if isinstance(at, dict) and "blockHash" not in at:
            at = at.get("blockNumber")
        if isinstance(at, dict) or (isinstance(at, str) and len(at) == 66):
            block_hash = at["blockHash"] if isinstance(at, dict) else at
            return self._database.block_with_hash(as_bytes(block_hash, 32))
        return self._database.block(self._height(at))

    def _height(self, at: Any) -> int:
        return (
            self._chain.head.number if at in _PRESENT else 0 if at == "earliest" else as_number(at)
        )

    def _require(self, at: Any) -> StoredBlock:
        if block := self._find(at):
            return block
        raise RejectedError(f"no such block: the head is {self._chain.head.number}")

    def _state(self, at: Any) -> Accounts:
        return self._chain.accounts(self._require(at).number)

    def _run(self, fields: Any, at: Any) -> Outcome:
        given = {name: value for name, value in dict(fields).items() if value is not None}
        call = Call(
            sender=as_bytes(given["from"], 20) if "from" in given else bytes(20),
            to=as_bytes(given["to"], 20) if "to" in given else b"",
            value=as_number(given.get("value", 0)),
            data=as_bytes(given.get("input") or given.get("data") or "0x"),
            gas=min(as_number(given.get("gas", 0)) or DEV_GAS_LIMIT, DEV_GAS_LIMIT),
            access_list=tuple(
                (
                    as_bytes(entry["address"], 20),
                    tuple(as_bytes(k, 32) for k in entry["storageKeys"]),
                )
                for entry in given.get("accessList", ())
            ),
        )
        return self._chain.call(call, None if at in _PRESENT else self._require(at))

    def _mine(self, raw: Any, only_if_successful: bool) -> StoredBlock:
        transaction = parse_transaction(as_bytes(raw))
        return self._chain.mine(transaction, only_if_successful=only_if_successful)

    def _send(self, raw: Any) -> str:
        self._mine(raw, False)
        return _hex(keccak(as_bytes(raw)))

    def _fund(self, address: Any, wei: Any, ticket: Any) -> None:
        self._chain.fund(as_bytes(address, 20), as_number(wei), as_bytes(ticket, 32))

    def _skip(self, seconds: Any) -> str:
        self._chain.skip(as_number(seconds))
        return hex(as_number(seconds))

    def _transaction(self, transaction_hash: Any) -> msgspec.Raw | None:
        block = self._database.block_with_transaction(as_bytes(transaction_hash, 32))
        return msgspec.Raw(block.transaction) if block and block.transaction else None

    def _receipt(self, block: StoredBlock | None) -> object:
        if block is None or block.receipt is None:
            return None
        logs = [msgspec.Raw(log.entry) for log in self._database.logs(block.number, block.number)]
        return {**msgspec.json.decode(block.receipt), "logs": logs}

    def _block_receipts(self, at: Any) -> object:
        block = self._find(at)
        return block and ([self._receipt(block)] if block.receipt else [])

    def _logs(self, query: Any) -> list[msgspec.Raw]:
        query = dict(query)
        if query.get("blockHash"):
            first = last = self._require(query).number
        else:
            first, last = self._height(query.get("fromBlock")), self._height(query.get("toBlock"))
        head, wanted, found = self._chain.head.number, LogFilter(query), []
        for log in self._database.logs(min(first, head + 1), min(last, head)):
            if wanted(log):
                found.append(msgspec.Raw(log.entry))
                if len(found) > MAX_LOGS and first < last:
                    raise RejectedError(f"query returned more than {MAX_LOGS} results")
        return found

    async def _await_logs(
        self, addresses: Any, after: Any, after_hash: Any, seconds: Any
    ) -> object:
        """The logs past block `after` as soon as there is such a block, or none after the wait."""
        chain = self._chain
        wanted = {as_bytes(address, 20) for address in addresses}
        after = -1 if after == -1 else as_number(after)
        if after_hash is not None:
            known = self._database.block(after)
            if known is None or known.hash != as_bytes(after_hash, 32):
                return {"diverged": True, "time": chain.now()}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _MAX_WAIT_SECONDS)):
                await chain.wait_for_block(after + 1)
        last = head = chain.head.number
        logs: list[msgspec.Raw] = []
        for log in self._database.logs(min(after, head) + 1, head):
            if log.block > last:
                break
            if log.address in wanted:
                logs.append(msgspec.Raw(log.entry))
                last = log.block if len(logs) >= MAX_LOGS else last
        if last > after:
            after, after_hash = last, _hex(self._require(last).hash)
        news = {"block": after, "hash": after_hash, "caughtUp": last == head, "logs": logs}
        return {"diverged": False, "time": chain.now(), **news}

    def _fee_history(self, count: Any, newest: Any, percentiles: Any = None) -> object:
        if len(percentiles or ()) > 100:
            raise ValueError("at most 100 percentiles")
        last = self._require(newest).number
        numbers = range(max(0, last + 1 - min(as_number(count), _MAX_FEE_BLOCKS)), last + 1)
        headers = [msgspec.json.decode(self._require(number).header) for number in numbers]
        return {
            "oldestBlock": hex(numbers.start),
            "baseFeePerGas": [hex(DEV_GAS_PRICE_WEI)] * (len(numbers) + 1),
            "gasUsedRatio": [int(header["gasUsed"], 16) / DEV_GAS_LIMIT for header in headers],
            # No tip is ever needed, which is what callers ask this to learn.
            "reward": [["0x0"] * len(percentiles or ())] * len(numbers),
        }


def _block(block: StoredBlock | None, full: bool) -> object:
    if block is None:
        return None
    transactions = []
    if block.transaction and block.transaction_hash:
        transactions = [msgspec.Raw(block.transaction) if full else _hex(block.transaction_hash)]
    return {**msgspec.json.decode(block.header), "transactions": transactions}


def _hex(data: bytes) -> str:
    return "0x" + data.hex()
