"""Reads signed transactions: legacy with a chain id, EIP-2930 and EIP-1559."""

from typing import Any

import rlp  # type: ignore[import-untyped]
from eth.validation import validate_is_transaction_access_list
from eth.vm.forks.berlin.transactions import AccessListTransaction
from eth.vm.forks.cancun.transactions import CancunLegacyTransaction, CancunTypedTransaction
from eth.vm.forks.london.transactions import DynamicFeeTransaction
from eth_keys.exceptions import BadSignature
from eth_utils.exceptions import ValidationError

from tdml.chain.dev import DEV_CHAIN_ID
from tdml.core import TdmlError

MAX_TRANSACTION_BYTES = 128 << 10

_TYPED: dict[int, Any] = {1: AccessListTransaction, 2: DynamicFeeTransaction}

Transaction = Any
"""One of py-evm's signed transactions, or a `SpoofTransaction` for a call that nobody signed."""


class RejectedError(TdmlError):
    """The chain will not run this. Messages start with geth's words, which clients look for."""

    revert_data: bytes | None = None


def parse_transaction(raw: bytes) -> Transaction:
    if len(raw) > MAX_TRANSACTION_BYTES:
        raise RejectedError(f"oversized data: {len(raw)} bytes, over {MAX_TRANSACTION_BYTES}")
    if not raw or not (raw[0] in _TYPED or raw[0] >= 0xC0):
        raise RejectedError("transaction type not supported: send type 0, 1 or 2")
    try:
        # Lazily, because py-evm's own decoder takes seconds to descend a deeply nested list.
        if kind := _TYPED.get(raw[0]):
            fields = kind.deserialize(rlp.decode_lazy(raw[1:]))
            transaction: Transaction = CancunTypedTransaction(raw[0], fields)
        else:
            transaction = fields = CancunLegacyTransaction.deserialize(rlp.decode_lazy(raw))
        validate_is_transaction_access_list(transaction.access_list)
        if transaction.encode() != raw:
            raise ValueError  # A second spelling would give one transaction two hashes.
    except Exception:  # The lazy decoder raises many kinds, even AssertionError.
        raise RejectedError("invalid transaction: it is not well-formed RLP") from None
    if any(isinstance(field, int) and field >= 2**256 for field in fields):
        raise RejectedError("invalid transaction: a number is longer than 256 bits")
    if (chain_id := transaction.chain_id) is None:
        raise RejectedError("only replay-protected (EIP-155) transactions are allowed")
    if chain_id != DEV_CHAIN_ID:
        raise RejectedError(f"invalid chain id: signed for {chain_id}, and this is {DEV_CHAIN_ID}")
    try:
        _ = transaction.sender  # Recovered here, and kept.
    except (BadSignature, ValidationError):
        raise RejectedError("invalid sender: the signature is malformed") from None
    return transaction
