"""The JSON-RPC methods: the standard ones that wallets and libraries need, and three of TDML's."""

import asyncio
import contextlib
from typing import Any

import msgspec
from eth_utils.crypto import keccak
from eth_utils.hexadecimal import encode_hex

from tdml.chain.dev import DEV_CHAIN_CLIENT, DEV_CHAIN_ID, DEV_GAS_LIMIT, DEV_GAS_PRICE_WEI
from tdml_node.devchain.chain import Chain
from tdml_node.devchain.database import StoredBlock
from tdml_node.devchain.execution import State
from tdml_node.devchain.jsonrpc import Table
from tdml_node.devchain.parameters import LogFilter, as_address, as_bytes, as_call, as_number
from tdml_node.devchain.transactions import RejectedError, parse_transaction

MAX_LOGS = 10_000

_MAX_WAIT_SECONDS = 10.0
_MAX_FEE_BLOCKS = 1024
_PRESENT = ("latest", "pending", "safe", "finalized", None)


class Methods:
    def __init__(self, chain: Chain) -> None:
        self._chain, self._database, state = chain, chain.database, self._state
        self.table: Table = {
            "web3_clientVersion": lambda: DEV_CHAIN_CLIENT,
            "web3_sha3": lambda data: encode_hex(keccak(as_bytes(data))),
            "net_version": lambda: str(DEV_CHAIN_ID),
            "net_listening": lambda: True,
            "eth_chainId": lambda: hex(DEV_CHAIN_ID),
            "eth_syncing": lambda: False,
            "eth_accounts": list,
            "eth_blockNumber": lambda: hex(chain.head.number),
            "eth_gasPrice": lambda: hex(DEV_GAS_PRICE_WEI),
            "eth_maxPriorityFeePerGas": lambda: "0x0",
            "eth_feeHistory": self._fee_history,
            "eth_getBalance": lambda a, at=None: hex(state(at).get_balance(as_address(a))),
            "eth_getCode": lambda a, at=None: encode_hex(state(at).get_code(as_address(a))),
            "eth_getTransactionCount": lambda a, at=None: hex(state(at).get_nonce(as_address(a))),
            "eth_getStorageAt": lambda a, slot, at=None: encode_hex(
                state(at).get_storage(as_address(a), as_number(slot)).to_bytes(32)
            ),
            "eth_getBlockByNumber": self._block,
            "eth_getBlockByHash": lambda h, full=False: self._block({"blockHash": h}, full),
            "eth_getBlockReceipts": self._block_receipts,
            "eth_getTransactionByHash": self._transaction,
            "eth_getTransactionReceipt": lambda h: self._receipt(self._block_of(h)),
            "eth_getLogs": self._logs,
            "eth_call": lambda call, at=None: encode_hex(state(at).call(as_call(call)).output),
            "eth_estimateGas": lambda call, at=None: hex(state(at).estimate_gas(as_call(call))),
            "eth_sendRawTransaction": self._send,
            "evm_mine": lambda: self._skip(0),
            "evm_increaseTime": self._skip,
            "tdml_mineIfSuccessful": self._mine_if_successful,
            "tdml_awaitLogs": self._await_logs,
            "tdml_fund": self._fund,
        }

    def _find(self, at: Any) -> StoredBlock | None:
        if isinstance(at, dict) and "blockHash" in at:
            return self._database.block_with_hash(as_bytes(at["blockHash"], 32))
        at = at.get("blockNumber") if isinstance(at, dict) else at
        if isinstance(at, str) and len(at) == 66:
            return self._database.block_with_hash(as_bytes(at))
        return self._database.block(self._height(at))

    def _height(self, at: Any) -> int:
        head = self._chain.head.number
        return head if at in _PRESENT else 0 if at == "earliest" else as_number(at)

    def _require(self, at: Any) -> StoredBlock:
        if block := self._find(at):
            return block
        raise RejectedError(f"no such block: the head is {self._chain.head.number}")

    def _block_of(self, transaction_hash: Any) -> StoredBlock | None:
        return self._database.block_with_transaction(as_bytes(transaction_hash, 32))

    def _state(self, at: Any) -> State:
        return self._chain.state(None if at in _PRESENT else self._require(at))

    def _block(self, at: Any, full: Any = False) -> object:
        if (block := self._find(at)) is None:
            return None
        held = []
        if block.transaction and block.transaction_hash:
            held = [msgspec.Raw(block.transaction) if full else encode_hex(block.transaction_hash)]
        return {**msgspec.json.decode(block.header), "transactions": held}

    def _send(self, raw: Any) -> str:
        self._chain.mine(transaction := parse_transaction(as_bytes(raw)))
        return encode_hex(transaction.hash)

    def _mine_if_successful(self, raw: Any) -> object:
        transaction = parse_transaction(as_bytes(raw))
        return self._receipt(self._chain.mine(transaction, only_if_successful=True))

    def _fund(self, address: Any, wei: Any, ticket: Any) -> None:
        self._chain.fund(as_address(address), as_number(wei), as_bytes(ticket, 32))

    def _skip(self, seconds: Any) -> str:
        self._chain.skip(as_number(seconds))
        return hex(as_number(seconds))

    def _transaction(self, transaction_hash: Any) -> msgspec.Raw | None:
        block = self._block_of(transaction_hash)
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
        if (query := dict(query)).get("blockHash"):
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

    async def _await_logs(self, addresses: Any, after: Any, after_hash: Any, wait: Any) -> object:
        """The logs past block `after` as soon as there is such a block, or none after the wait."""
        chain, wanted = self._chain, {as_address(address) for address in addresses}
        after = -1 if after == -1 else as_number(after)
        if after_hash is not None:
            known = self._database.block(after)
            if known is None or known.hash != as_bytes(after_hash, 32):
                return {"diverged": True, "time": chain.now()}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(wait, _MAX_WAIT_SECONDS)):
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
            after, after_hash = last, encode_hex(self._require(last).hash)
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
