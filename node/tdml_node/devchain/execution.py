"""Runs transactions and calls on py-evm, under Cancun's rules."""

from collections.abc import Iterable
from typing import Any

from eth.abc import BlockHeaderAPI, ComputationAPI
from eth.exceptions import Revert
from eth.vm.chain_context import ChainContext
from eth.vm.forks.cancun import CancunVM
from eth.vm.forks.cancun.state import CancunState
from eth.vm.forks.shanghai.constants import MAX_INITCODE_SIZE
from eth_utils.exceptions import ValidationError

from tdml.chain.dev import DEV_CHAIN_ID, DEV_GAS_LIMIT, DEV_GAS_PRICE_WEI
from tdml_node.devchain.accounts import Accounts
from tdml_node.devchain.transactions import RejectedError, Transaction

_STIPEND_GAS = 2_300


class FailedError(RejectedError):
    """A call ran, and hit a fault or reverted."""

    def __init__(self, computation: ComputationAPI) -> None:
        error, reverted = computation.error, isinstance(computation.error, Revert)
        super().__init__("execution reverted" if reverted else f"{type(error).__name__}: {error}")
        self.revert_data = bytes(computation.output) if reverted else None


class State(CancunState):
    """py-evm's state in one block. `ancestors` are block hashes, the parent's first."""

    def __init__(self, accounts: Any, header: BlockHeaderAPI, ancestors: Iterable[Any]) -> None:
        context = CancunVM.create_execution_context(header, ancestors, ChainContext(DEV_CHAIN_ID))
        self.accounts: Accounts = accounts
        super().__init__(accounts, context, header.state_root)

    @classmethod
    def get_account_db_class(cls) -> Any:
        return lambda accounts, _root: accounts

    def transact(self, transaction: Transaction) -> ComputationAPI:
        """Leave the effects in `accounts`: only the fee and the nonce if the transaction fails."""
        if transaction.nonce != (expected := self.get_nonce(transaction.sender)):
            side = "low" if transaction.nonce < expected else "high"
            raise RejectedError(f"nonce too {side}: have {transaction.nonce} want {expected}")
        if transaction.max_fee_per_gas < DEV_GAS_PRICE_WEI:
            raise RejectedError(f"max fee per gas less than block base fee {DEV_GAS_PRICE_WEI}")
        if transaction.max_priority_fee_per_gas > transaction.max_fee_per_gas:
            raise RejectedError("max priority fee per gas higher than max fee per gas")
        self._check(transaction)
        try:
            return self.apply_transaction(transaction)
        except ValidationError as error:
            raise RejectedError(f"invalid transaction: {error}") from None

    def call(self, call: Transaction) -> ComputationAPI:
        """Run with no signature, nonce or fee, and raise if it fails."""
        self._check(call)
        executor = self.get_transaction_executor()
        computation = executor.build_computation(executor.build_evm_message(call), call)
        if computation.is_error:
            raise FailedError(computation)
        return computation

    def estimate_gas(self, call: Transaction) -> int:
        """A gas limit under which the call runs the same way, found from one run."""
        computation = self.call(call)
        headroom = _headroom(computation) if computation.msg.code else 0
        return int(min(call.gas, call.gas_used_by(computation) + headroom))

    def _check(self, call: Transaction) -> None:
        """py-evm has no words that clients know for these, and checks none of them in a call."""
        held, cost = self.get_balance(call.sender), call.gas * call.max_fee_per_gas + call.value
        if held < cost:
            raise RejectedError(
                f"insufficient funds for gas * price + value: have {held} want {cost}"
            )
        if call.gas > DEV_GAS_LIMIT:
            raise RejectedError(f"exceeds block gas limit: {call.gas} is over {DEV_GAS_LIMIT}")
        if call.gas < call.intrinsic_gas:
            raise RejectedError(f"intrinsic gas too low: have {call.gas} want {call.intrinsic_gas}")
        if not call.to and (size := len(call.data)) > MAX_INITCODE_SIZE:
            raise RejectedError(f"max initcode size exceeded: {size} is over {MAX_INITCODE_SIZE}")


def _headroom(computation: ComputationAPI) -> int:
    """Gas that a frame must hold beyond what it spends.

    A store needs a stipend's worth in hand, and a call can pass on only 63/64 of what is left.
    """
    headroom = _STIPEND_GAS + 1
    for child in computation.children:
        inner = _headroom(child)
        headroom = max(headroom, inner + (child.get_gas_used() + inner) // 63 + 1 + _STIPEND_GAS)
    return headroom
