"""What a transaction offers for its gas, within the sender's ceiling."""

import secrets
from dataclasses import dataclass
from typing import Any

from eth_utils.crypto import keccak

from tdml.chain.connection import Connection
from tdml.chain.errors import ChainError, FeeCeilingError, RevertError, RpcRefusedError
from tdml.chain.sending.pending_tx import ContractCall, Fees
from tdml.core.units import format_wei

DEFAULT_MAX_FEE_WEI = 500 * 10**9

_GAS_CAP = 2**24
"""EIP-7825's, for one transaction."""
_FREE_BUMPS = 8
_ODD_WEI = 1 << 20
_OP_FEE_ORACLE = "0x420000000000000000000000000000000000000F"
_L1_FEE_BOUND = keccak(b"getL1FeeUpperBound(uint256)")[:4]
_UNSIGNED_FIELD_BYTES = 80


@dataclass(frozen=True)
class Market:
    base_wei: int
    tip_wei: int

    @classmethod
    def of(cls, connection: Connection, head: Any, tip_wei: int | None) -> "Market":
        if head.get("baseFeePerGas") is None:
            raise ChainError("This chain has no EIP-1559 fees. TDML needs one at Cancun or later.")
        base_wei = int(head["baseFeePerGas"], 16)
        if tip_wei is None:
            tip_wei = max(0, connection.gas_price() - base_wei)
        # The tip is only the provider's word, so no loss at stake lifts it over the ceiling.
        return cls(base_wei, min(tip_wei, ceiling_of(connection)))

    @property
    def cap_wei(self) -> int:
        """Enough for six full blocks in a row."""
        return 2 * self.base_wei + self.tip_wei


def ceiling_of(connection: Connection) -> int:
    """The most that a unit of gas may cost, base fee and tip together."""
    return connection.max_fee_wei or DEFAULT_MAX_FEE_WEI


def raised_ceiling(connection: Connection, loss_wei: int, gas: int) -> int:
    """To avert a loss, a call and the one ahead of it may each cost half of that."""
    return max(ceiling_of(connection), loss_wei // (2 * gas))


def suggested_tip(connection: Connection) -> int | None:
    try:
        return int(connection.request("eth_maxPriorityFeePerGas"), 16)
    except RpcRefusedError:
        return None


def first_offer(market: Market, ceiling_wei: int) -> Fees:
    if market.base_wei > ceiling_wei:
        raise FeeCeilingError(why_held(market, ceiling_wei), ceiling_wei)
    # Without the odd wei, equal calls from two holders of one key would be one transaction.
    fees = _within(Fees(market.tip_wei, market.cap_wei + secrets.randbelow(_ODD_WEI)), ceiling_wei)
    if fees.cap_wei < ceiling_wei:
        return fees
    odd_wei = secrets.randbelow(min(_ODD_WEI, ceiling_wei // 1000) + 1)
    return Fees(min(fees.tip_wei, ceiling_wei - odd_wei) + odd_wei // 2, ceiling_wei)


def next_offer(offers: tuple[Fees, ...], market: Market, ceiling_wei: int) -> Fees | None:
    """A replacement that nodes accept, or None if the last offer is to stand."""
    last = offers[-1]
    # A halted chain must not bid the account dry: past a few bumps, only follow the market.
    if len(offers) > _FREE_BUMPS and market.cap_wei <= last.cap_wei:
        return None
    tip_wei = max(market.tip_wei, last.tip_wei * 5 // 4 + 1)
    dearer = _within(Fees(tip_wei, max(market.cap_wei, last.cap_wei * 5 // 4 + 1)), ceiling_wei)
    return dearer if dearer.cap_wei > last.cap_wei * 11 // 10 else None


def _within(fees: Fees, ceiling_wei: int) -> Fees:
    # A replacement must add a tenth, so an offer just below the ceiling could never reach it.
    cap_wei = ceiling_wei if fees.cap_wei * 9 // 8 >= ceiling_wei else fees.cap_wei
    return Fees(min(fees.tip_wei, cap_wei), cap_wei)


def why_held(market: Market, ceiling_wei: int) -> str:
    return (
        f"Gas costs {format_wei(market.base_wei + market.tip_wei)}, and the ceiling on fees is "
        f"{format_wei(ceiling_wei)}, so a transaction is held back and may miss a deadline. "
        "Wait for gas to fall, or raise --max-fee (max_fee in Python)."
    )


def gas_limit(needed: int, head: Any) -> int:
    """With room, since state can change before a call is mined and take it down a longer path."""
    most = int(head["gasLimit"], 16)
    if needed <= _GAS_CAP:  # A chain that estimates more has no such cap.
        most = min(most, _GAS_CAP)
    return max(needed, min(needed + needed // 4 + 25_000, most))


def l1_fee(connection: Connection, call: ContractCall) -> int | None:
    """The most that an OP Stack chain charges for the call's data. None on any other chain."""
    size = (len(call.data) + _UNSIGNED_FIELD_BYTES).to_bytes(32)
    try:
        answer = connection.call(_OP_FEE_ORACLE, _L1_FEE_BOUND + size)
    except (RevertError, RpcRefusedError):
        return None
    return int.from_bytes(answer) if len(answer) == 32 else None
