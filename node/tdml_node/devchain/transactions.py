"""Signed transactions: legacy with a chain id, EIP-2930 and EIP-1559."""

from typing import Any

import rlp  # type: ignore[import-untyped]
from eth_utils.crypto import keccak
from rlp.sedes import Binary, CountableList, List, big_endian_int  # type: ignore[import-untyped]

from tdml.chain.dev import DEV_CHAIN_ID
from tdml.errors import TdmlError
from tdml.records import Record
from tdml.wallet import recover_hash

MAX_TRANSACTION_BYTES = 128 << 10

_CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
_INT = big_endian_int
_CALL = [_INT, Binary.fixed_length(20, allow_empty=True), _INT, Binary()]
_ACCESS = CountableList(List([Binary.fixed_length(20), CountableList(Binary.fixed_length(32))]))
_LAYOUTS = {
    0: List([_INT] * 2 + _CALL + [_INT] * 3),
    1: List([_INT] * 3 + _CALL + [_ACCESS] + [_INT] * 3),
    2: List([_INT] * 4 + _CALL + [_ACCESS] + [_INT] * 3),
}

AccessList = tuple[tuple[bytes, tuple[bytes, ...]], ...]


class RejectedError(TdmlError):
    """The chain will not run this. Messages start with geth's words, which clients look for."""


class Call(Record, frozen=True):
    """What the EVM needs of a transaction. An empty `to` creates a contract."""

    sender: bytes
    to: bytes
    value: int
    data: bytes
    gas: int
    access_list: AccessList = ()


class Transaction(Record, frozen=True):
    raw: bytes
    hash: bytes
    kind: int
    call: Call
    nonce: int
    tip_wei: int
    cap_wei: int
    v: int
    r: int
    s: int


def parse_transaction(raw: bytes) -> Transaction:
    if len(raw) > MAX_TRANSACTION_BYTES:
        raise RejectedError(
            f"oversized data: {len(raw)} bytes, and the limit is {MAX_TRANSACTION_BYTES}"
        )
    if not raw or not (raw[0] in (1, 2) or raw[0] >= 0xC0):
        raise RejectedError("transaction type not supported: send type 0, 1 or 2")
    kind, prefix = (raw[0], raw[:1]) if raw[0] < 0xC0 else (0, b"")
    try:
        # Lazily, because an eager parse takes seconds to descend a deeply nested list.
        *fields, v, r, s = _LAYOUTS[kind].deserialize(rlp.decode_lazy(raw[len(prefix) :]))
        if prefix + rlp.encode([*fields, v, r, s], _LAYOUTS[kind]) != raw:
            raise ValueError  # A second spelling would give one transaction two hashes.
    except Exception:  # The lazy decoder raises many kinds, even AssertionError.
        raise RejectedError("invalid transaction: it is not well-formed RLP") from None
    access: Any = ()
    if kind == 0:
        nonce, cap_wei, gas, to, value, data = fields
        if v < 35:
            raise RejectedError("only replay-protected (EIP-155) transactions are allowed")
        (chain_id, parity), tip_wei = divmod(v - 35, 2), cap_wei
        fields += [chain_id, 0, 0]
    else:
        chain_id, nonce, *prices, gas, to, value, data, access = fields
        parity, tip_wei, cap_wei = v, prices[0], prices[-1]
    if max(chain_id, nonce, tip_wei, cap_wei, gas, value) >= 2**256:
        raise RejectedError("invalid transaction: a number is longer than 256 bits")
    if chain_id != DEV_CHAIN_ID:
        raise RejectedError(f"invalid chain id: signed for {chain_id}, and this is {DEV_CHAIN_ID}")
    sender = None
    if parity in (0, 1) and 0 < r < _CURVE_ORDER and 0 < s <= _CURVE_ORDER // 2:
        signature = r.to_bytes(32) + s.to_bytes(32) + bytes([27 + parity])
        sender = recover_hash(keccak(prefix + rlp.encode(fields)), signature)
    if sender is None:
        raise RejectedError("invalid sender: the signature is malformed")
    call = Call(bytes.fromhex(sender[2:]), to, value, data, gas, access)
    return Transaction(raw, keccak(raw), kind, call, nonce, tip_wei, cap_wei, v, r, s)
