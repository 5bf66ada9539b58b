"""Seals a block, and renders it in the JSON that Ethereum clients expect."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import rlp  # type: ignore[import-untyped]
from eth_utils.crypto import keccak

from tdml.chain.dev import DEV_CHAIN_ID, DEV_GAS_LIMIT, DEV_GAS_PRICE_WEI
from tdml_node.devchain.database import StoredBlock, StoredLog
from tdml_node.devchain.execution import COINBASE, Event, Outcome
from tdml_node.devchain.transactions import Transaction

_EMPTY_ROOT = keccak(b"\x80")
_NO_UNCLES = keccak(b"\xc0")

Fields = Mapping[str, object]


def gas_price_wei(transaction: Transaction) -> int:
    return min(transaction.cap_wei, DEV_GAS_PRICE_WEI + transaction.tip_wei)


def seal(
    parent: StoredBlock | None,
    timestamp: int,
    changes: Mapping[bytes, bytes],
    mined: tuple[Transaction, Outcome] | None,
) -> tuple[StoredBlock, list[StoredLog]]:
    """The header is Cancun's, but its state root is only a digest of the block's changes."""
    number = parent.number + 1 if parent else 0
    bloom, gas_used, body_bytes = bytes(256), 0, 0
    transactions_root = receipts_root = _EMPTY_ROOT
    if mined:
        transaction, outcome = mined
        bloom, gas_used, body_bytes = _bloom(outcome.events), outcome.gas_used, len(transaction.raw)
        events = [(event.address, event.topics, event.data) for event in outcome.events]
        receipt = rlp.encode([int(outcome.failure is None), gas_used, bloom, events])
        transactions_root = _root_of_one(transaction.raw)
        receipts_root = _root_of_one(bytes([transaction.kind]).lstrip(b"\0") + receipt)
    header = {
        "parentHash": parent.hash if parent else bytes(32),
        "sha3Uncles": _NO_UNCLES,
        "miner": COINBASE,
        "stateRoot": keccak(msgspec.msgpack.encode(sorted(changes.items()))),
        "transactionsRoot": transactions_root,
        "receiptsRoot": receipts_root,
        "logsBloom": bloom,
        "difficulty": 0,
        "number": number,
        "gasLimit": DEV_GAS_LIMIT,
        "gasUsed": gas_used,
        "timestamp": timestamp,
        "extraData": b"",
        "mixHash": bytes(32),
        "nonce": bytes(8),
        "baseFeePerGas": DEV_GAS_PRICE_WEI,
        "withdrawalsRoot": _EMPTY_ROOT,
        "blobGasUsed": 0,
        "excessBlobGas": 0,
        "parentBeaconBlockRoot": bytes(32),
    }
    encoded = rlp.encode(list(header.values()))
    block_hash = keccak(encoded)
    extras = {"hash": block_hash, "size": len(encoded) + body_bytes, "totalDifficulty": 0}
    rendered = _render({**header, **extras, "uncles": [], "withdrawals": []})
    if mined is None:
        return StoredBlock(number, block_hash, timestamp, rendered), []
    place = {"blockHash": block_hash, "blockNumber": number, "transactionIndex": 0}
    block = StoredBlock(
        number,
        block_hash,
        timestamp,
        rendered,
        transaction.hash,
        _render({**place, **_transaction_fields(transaction)}),
        _render({**place, **_receipt_fields(transaction, outcome), "logsBloom": bloom}),
    )
    place |= {"transactionHash": transaction.hash, "blockTimestamp": timestamp}
    return block, _logs(number, outcome.events, place)


def _transaction_fields(transaction: Transaction) -> Fields:
    call = transaction.call
    fields = {
        "hash": transaction.hash,
        "type": transaction.kind,
        "chainId": DEV_CHAIN_ID,
        "nonce": transaction.nonce,
        "from": call.sender,
        "to": call.to or None,
        "value": call.value,
        "input": call.data,
        "gas": call.gas,
        "gasPrice": gas_price_wei(transaction),
        "v": transaction.v,
        "r": transaction.r,
        "s": transaction.s,
    }
    if transaction.kind >= 1:
        access = [{"address": address, "storageKeys": slots} for address, slots in call.access_list]
        fields |= {"accessList": access, "yParity": transaction.v}
    if transaction.kind == 2:
        fields |= {"maxFeePerGas": transaction.cap_wei, "maxPriorityFeePerGas": transaction.tip_wei}
    return fields


def _receipt_fields(transaction: Transaction, outcome: Outcome) -> Fields:
    return {
        "transactionHash": transaction.hash,
        "type": transaction.kind,
        "from": transaction.call.sender,
        "to": transaction.call.to or None,
        "contractAddress": outcome.created,
        "status": int(outcome.failure is None),
        "gasUsed": outcome.gas_used,
        "cumulativeGasUsed": outcome.gas_used,
        "effectiveGasPrice": gas_price_wei(transaction),
    }


def _logs(number: int, events: Sequence[Event], place: Fields) -> list[StoredLog]:
    logs = []
    for index, event in enumerate(events):
        fields = {"address": event.address, "topics": event.topics, "data": event.data}
        entry = _render({**place, **fields, "logIndex": index, "removed": False})
        logs.append(StoredLog(number, event.address, entry))
    return logs


def _bloom(events: Iterable[Event]) -> bytes:
    bits = 0
    for item in {item for event in events for item in (event.address, *event.topics)}:
        digest = keccak(item)
        for start in (0, 2, 4):
            bits |= 1 << (int.from_bytes(digest[start : start + 2]) & 2047)
    return bits.to_bytes(256)


def _root_of_one(item: bytes) -> bytes:
    """A trie that holds `item` at index 0 is a single leaf."""
    return keccak(rlp.encode([b"\x20\x80", item]))


def _render(fields: Fields) -> bytes:
    return msgspec.json.encode(_hexed(fields))


def _hexed(value: object) -> object:
    if isinstance(value, bytes):
        return "0x" + value.hex()
    if type(value) is int:
        return hex(value)
    if isinstance(value, dict):
        return {name: _hexed(item) for name, item in value.items()}
    return [_hexed(item) for item in value] if isinstance(value, list | tuple) else value
