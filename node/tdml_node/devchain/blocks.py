"""Builds a block, and renders it in the JSON that Ethereum clients expect."""

from collections.abc import Mapping
from typing import Any

import msgspec
import rlp  # type: ignore[import-untyped]
from eth.abc import ComputationAPI
from eth.db.trie import make_trie_root_and_nodes
from eth.vm.forks.cancun import CancunVM
from eth.vm.forks.cancun.blocks import CancunBlockHeader
from eth_utils.crypto import keccak

from tdml.chain.dev import DEV_GAS_LIMIT, DEV_GAS_PRICE_WEI
from tdml_node.devchain.database import StoredBlock, StoredLog
from tdml_node.devchain.transactions import Transaction

# What JSON-RPC calls the header's fields, in their order.
_HEADER_NAMES = """parentHash sha3Uncles miner stateRoot transactionsRoot receiptsRoot logsBloom
    difficulty number gasLimit gasUsed timestamp extraData mixHash nonce baseFeePerGas
    withdrawalsRoot blobGasUsed excessBlobGas parentBeaconBlockRoot"""

Mined = tuple[Transaction, ComputationAPI]


def build_header(number: Any, timestamp: int, **fields: Any) -> CancunBlockHeader:
    fields |= {"difficulty": 0, "gas_limit": DEV_GAS_LIMIT, "base_fee_per_gas": DEV_GAS_PRICE_WEI}
    return CancunBlockHeader(block_number=number, timestamp=timestamp, nonce=bytes(8), **fields)


def build_block(
    parent: StoredBlock | None, timestamp: int, changes: Mapping[bytes, bytes], mined: Mined | None
) -> tuple[StoredBlock, list[StoredLog]]:
    """The header is Cancun's, but its state root is only a digest of the block's changes."""
    number, body_bytes = parent.number + 1 if parent else 0, 0
    fields: dict[str, Any] = {"state_root": keccak(msgspec.msgpack.encode(sorted(changes.items())))}
    fields["parent_hash"] = parent.hash if parent else bytes(32)
    if mined:
        transaction, computation = mined
        status, gas_used = b"\1" * computation.is_success, CancunVM.finalize_gas_used(*mined)
        receipt = transaction.make_receipt(status, gas_used, computation.get_log_entries())
        fields["transaction_root"], _ = make_trie_root_and_nodes([transaction])
        fields["receipt_root"], _ = make_trie_root_and_nodes([receipt])
        fields |= {"bloom": receipt.bloom, "gas_used": gas_used}
        body_bytes = len(transaction.encode())
    header = build_header(number, timestamp, **fields)
    bloom = {"logsBloom": header.bloom.to_bytes(256)}
    rendered = _render(
        dict(zip(_HEADER_NAMES.split(), header, strict=True)) | bloom,
        {"hash": header.hash, "size": len(rlp.encode(header)) + body_bytes, "totalDifficulty": 0},
        {"uncles": [], "withdrawals": []},
    )
    stored = number, header.hash, timestamp, rendered
    if not mined:
        return StoredBlock(*stored), []

    place = {"blockHash": header.hash, "blockNumber": number, "transactionIndex": 0}
    both = place | {"type": transaction.type_id or 0, "from": transaction.sender}
    both["to"], price_wei = transaction.to or None, computation.transaction_context.gas_price
    transaction_json = _render(both, _transaction_fields(transaction), {"gasPrice": price_wei})
    receipt_json = _render(
        both | bloom | {"transactionHash": transaction.hash, "status": int(computation.is_success)},
        {"gasUsed": gas_used, "cumulativeGasUsed": gas_used, "effectiveGasPrice": price_wei},
        {"contractAddress": None if transaction.to else computation.msg.storage_address},
    )
    place |= {"transactionHash": transaction.hash, "blockTimestamp": timestamp, "removed": False}
    logs = []
    for index, log in enumerate(receipt.logs):
        topics = [topic.to_bytes(32) for topic in log.topics]
        fields = {"address": log.address, "topics": topics, "data": log.data, "logIndex": index}
        logs.append(StoredLog(number, log.address, _render(place, fields)))
    return StoredBlock(*stored, transaction.hash, transaction_json, receipt_json), logs


def _transaction_fields(transaction: Transaction) -> dict[str, Any]:
    names = ("hash", "nonce", "value", "gas", "r", "s")
    fields = {name: getattr(transaction, name) for name in names}
    fields |= {"chainId": transaction.chain_id, "input": transaction.data}
    if not transaction.type_id:
        return fields | {"v": transaction.v}
    fields["v"] = fields["yParity"] = transaction.y_parity
    fields["accessList"] = [
        {"address": address, "storageKeys": [slot.to_bytes(32) for slot in slots]}
        for address, slots in transaction.access_list
    ]
    if transaction.type_id == 2:
        fields["maxFeePerGas"] = transaction.max_fee_per_gas
        fields["maxPriorityFeePerGas"] = transaction.max_priority_fee_per_gas
    return fields


def _render(*parts: dict[str, Any]) -> bytes:
    return msgspec.json.encode({name: _hexed(part[name]) for part in parts for name in part})


def _hexed(value: object) -> object:
    if isinstance(value, bytes):
        return "0x" + value.hex()
    if type(value) is int:
        return hex(value)
    if isinstance(value, dict):
        return {name: _hexed(item) for name, item in value.items()}
    return [_hexed(item) for item in value] if isinstance(value, list) else value
