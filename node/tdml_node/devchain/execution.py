"""Runs one call on py-evm under Cancun's rules, and charges for it."""

from collections.abc import Iterable
from typing import Any

from eth._utils.address import generate_contract_address
from eth.exceptions import Revert
from eth.vm.execution_context import ExecutionContext
from eth.vm.forks.cancun.state import CancunState
from eth.vm.message import Message

from tdml.chain.dev import DEV_CHAIN_ID, DEV_GAS_LIMIT, DEV_GAS_PRICE_WEI
from tdml.records import Record
from tdml_node.devchain.accounts import Accounts
from tdml_node.devchain.interpreter import Computation
from tdml_node.devchain.transactions import Call, RejectedError

COINBASE = bytes(20)

_MAX_INITCODE_BYTES = 49_152
_STIPEND_GAS = 2_300


class Event(Record, frozen=True):
    address: bytes
    topics: tuple[bytes, ...]
    data: bytes


class Outcome(Record, frozen=True):
    """`gas_needed` is a limit under which the same call would run the same way."""

    output: bytes
    failure: str | None
    reverted: bool
    gas_used: int
    gas_needed: int
    events: tuple[Event, ...]
    created: bytes | None


class _State(CancunState):
    computation_class = Computation

    def __init__(self, accounts: Accounts, context: ExecutionContext) -> None:
        self._accounts = accounts
        self._account_db = accounts  # type: ignore[assignment]
        self.execution_context = context

    def snapshot(self) -> Any:
        return self._accounts.record()

    def revert(self, snapshot: Any) -> None:
        self._accounts.discard(snapshot)

    def commit(self, snapshot: Any) -> None:
        """Changes are made in place, and stay unless reverted."""

    def get_transient_storage(self, address: bytes, slot: int) -> bytes:
        return self._accounts.get_transient(address, slot)

    def set_transient_storage(self, address: bytes, slot: int, value: bytes) -> None:
        self._accounts.set_transient(address, slot, value)


def block_context(number: int, timestamp: int, ancestors: Iterable[bytes]) -> ExecutionContext:
    """`ancestors` are block hashes, the parent's first. They are read only if asked for."""
    values: dict[str, Any] = {"coinbase": COINBASE, "block_number": number, "mix_hash": bytes(32)}
    values |= {"prev_hashes": ancestors, "base_fee_per_gas": DEV_GAS_PRICE_WEI}
    return ExecutionContext(
        timestamp=timestamp,
        difficulty=0,
        gas_limit=DEV_GAS_LIMIT,
        chain_id=DEV_CHAIN_ID,
        excess_blob_gas=0,
        **values,
    )


def execute(accounts: Accounts, context: ExecutionContext, call: Call, price_wei: int) -> Outcome:
    """Leave the call's effects in `accounts`: only its fee and nonce if it fails."""
    upfront_gas = _intrinsic_gas(call)
    _check(call, upfront_gas)
    require_funds(accounts, call, price_wei)
    state: Any = _State(accounts, context)
    sender: Any = call.sender
    created: Any = (
        None if call.to else generate_contract_address(sender, accounts.get_nonce(sender))
    )
    state.delta_balance(sender, -call.gas * price_wei)
    accounts.increment_nonce(sender)
    for address, slots in ((sender, ()), (created or call.to, ()), *call.access_list):
        accounts.mark_address_warm(address)
        for slot in slots:
            accounts.mark_storage_warm(address, int.from_bytes(slot))

    to: Any = call.to
    data, code = (b"", call.data) if created else (call.data, accounts.get_code(to))
    message = Message(
        call.gas - upfront_gas, to, sender, call.value, data, code, create_address=created
    )
    origin = state.transaction_context_class(gas_price=price_wei, origin=sender)
    apply = Computation.apply_create_message if created else Computation.apply_message
    computation: Any = apply(state, message, origin)

    spent_gas = call.gas - computation.get_gas_remaining()
    gas_used = spent_gas - min(computation.get_gas_refund(), spent_gas // 5)
    if price_wei:
        state.delta_balance(sender, (call.gas - gas_used) * price_wei)
    if price_wei > DEV_GAS_PRICE_WEI:
        state.delta_balance(COINBASE, gas_used * (price_wei - DEV_GAS_PRICE_WEI))
    for address in computation.get_accounts_for_deletion():
        accounts.delete_account(address)
    error = computation.error if computation.is_error else None
    return Outcome(
        output=bytes(computation.output),
        failure=None if error is None else _describe(error),
        reverted=isinstance(error, Revert),
        gas_used=gas_used,
        gas_needed=min(call.gas, spent_gas + (_headroom(computation) if code else 0)),
        events=tuple(
            Event(address, tuple(topic.to_bytes(32) for topic in topics), data)
            for address, topics, data in computation.get_log_entries()
        ),
        created=created,
    )


def require_funds(accounts: Accounts, call: Call, price_wei: int) -> None:
    held_wei, wanted_wei = accounts.get_balance(call.sender), call.gas * price_wei + call.value
    if held_wei < wanted_wei:
        raise RejectedError(
            f"insufficient funds for gas * price + value: have {held_wei} want {wanted_wei}"
        )


def _intrinsic_gas(call: Call) -> int:
    data_gas = 16 * len(call.data) - 12 * call.data.count(0)
    access_gas = sum(2_400 + 1_900 * len(slots) for _, slots in call.access_list)
    return (21_000 if call.to else 53_000) + data_gas + access_gas


def _check(call: Call, upfront_gas: int) -> None:
    if call.gas > DEV_GAS_LIMIT:
        raise RejectedError(f"exceeds block gas limit: {call.gas} is over {DEV_GAS_LIMIT}")
    if call.gas < upfront_gas:
        raise RejectedError(f"intrinsic gas too low: have {call.gas} want {upfront_gas}")
    if not call.to and len(call.data) > _MAX_INITCODE_BYTES:
        raise RejectedError(
            f"max initcode size exceeded: {len(call.data)} bytes, over {_MAX_INITCODE_BYTES}"
        )


def _headroom(computation: Any) -> int:
    """Gas that a frame must hold beyond what it spends.

    A store needs a stipend's worth in hand, and a call can pass on only 63/64 of what is left.
    """
    headroom = _STIPEND_GAS + 1
    for child in computation.children:
        inner = _headroom(child)
        headroom = max(headroom, inner + (child.get_gas_used() + inner) // 63 + 1 + _STIPEND_GAS)
    return headroom


def _describe(error: Exception) -> str:
    return "execution reverted" if isinstance(error, Revert) else f"{type(error).__name__}: {error}"
