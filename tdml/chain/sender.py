"""Sends one key's transactions so that each call lands once, whatever fails on the way.

A call is tied to one nonce, and written to the journal, before any node sees it. It moves to
another nonce only on proof that a different transaction took the first.
"""

import contextlib
import re
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from tdml.chain.connection import Connection, TransactionReceipt, expecting_answers
from tdml.chain.errors import ChainError, RevertError, RpcRefusedError, UnreachableError
from tdml.chain.pending_tx import ContractCall, Fees, PendingTransaction
from tdml.core.retry import retry
from tdml.core.units import format_wei
from tdml.storage.records import RecordFile
from tdml.wallet import Address, Wallet, parse_address

T = TypeVar("T")

_FREE_BUMPS = 8
_OUTAGE_SECONDS = 30.0
_NO_FUNDS = re.compile(r"insufficient (funds|balance)|out ?of ?funds|exceeds allowance", re.I)
_CONTESTED = re.compile(
    r"nonce too low|nonce.*used|underpriced|already|\bknown|fee.*(low|less)", re.I
)


class InsufficientFundsError(ChainError):
    """The account cannot pay for a transaction."""


class _NotSentError(RpcRefusedError):
    """The node refused a transaction, and holds no earlier copy of it."""


class _OutOfGasError(RevertError):
    """A transaction was mined and failed, though the same call succeeds with more gas."""


class _Attempt:
    """A pending transaction, and its receipt once that is known."""

    def __init__(self, pending: PendingTransaction) -> None:
        self.pending = pending
        self.receipt: TransactionReceipt | None = None
        self.hashes: list[str] = []
        """Of every offer, while the node is known to hold the last."""
        self.offered = self.answered = time.monotonic()


def transaction_journal(path: Path) -> RecordFile[PendingTransaction]:
    return RecordFile(
        path,
        PendingTransaction,
        "It held a transaction that may still be mined. Wait until the account has none pending, "
        "which takes minutes, then delete the file and start again.",
    )


class Sender:
    """Safe to share between threads, whose calls take turns.

    A transaction that waits `bump_seconds` is replaced by a dearer one. After `timeout_seconds`
    the caller gets `UnreachableError`, and the transaction stays pending.
    """

    def __init__(
        self,
        connection: Connection,
        wallet: Wallet,
        journal: Path | None = None,
        *,
        bump_seconds: float = 40.0,
        timeout_seconds: float = 600.0,
    ) -> None:
        self.address = wallet.address
        self._connection = connection
        self._wallet = wallet
        self._journal = transaction_journal(journal) if journal else None
        self._bump_seconds = bump_seconds
        self._timeout_seconds = timeout_seconds
        self._turn = threading.Lock()
        self._interrupted = threading.local()
        self._open: _Attempt | None = None
        if self._journal and (pending := self._journal.read()):
            self._open = _Attempt(pending)
        self._inherited = self._open

    @property
    def connection(self) -> Connection:
        return self._connection

    def send(self, to: Address | None, data: bytes, value: int = 0) -> TransactionReceipt:
        """Return once the call is mined. `to=None` deploys a contract.

        After `UnreachableError` or a crash the call may still land. If it is the next one that
        the thread (or the restarted process) sends, it is seen through and not sent again.
        """
        if not 0 <= value < 2**256:
            raise ChainError(f"Cannot send {value} wei: give an amount from 0 to 2**256 - 1.")
        call = ContractCall(to and parse_address(to), bytes(data), value)
        with self._turn:
            self._finish_leftover()
            earlier = getattr(self._interrupted, "attempt", None) or self._inherited
            attempt = earlier if earlier and earlier.pending.call == call else None
            self._inherited = None
            while attempt is None or attempt.receipt is None:
                attempt = retry(lambda: self._send_anew(call), on=_OutOfGasError, attempts=3)
            self._interrupted.attempt = None
            return attempt.receipt

    def recover(self) -> TransactionReceipt | None:
        """See the pending transaction through, and give its receipt if it took effect.

        Call this at start-up, before reading the chain to decide what is left to do.
        """
        with self._turn:
            attempt = self._open
            self._finish_leftover()
            self._inherited = self._interrupted.attempt = None
            return attempt.receipt if attempt else None

    def _send_anew(self, call: ContractCall) -> _Attempt:
        attempt = self._interrupted.attempt = _Attempt(self._prepare(call))
        self._record(attempt)
        self._see_through(attempt)
        return attempt

    def _finish_leftover(self) -> None:
        if self._open is None:
            return
        left = self._open.pending
        own = self._connection.chain_id, self.address
        if self._journal and (left.chain_id, left.address) != own:
            raise ChainError(
                f"{self._journal.path} holds a transaction of {left.address} on chain "
                f"{left.chain_id}, and this is {self.address} on chain {own[0]}. "
                "Give each account and chain a folder of its own."
            )
        with contextlib.suppress(RevertError, InsufficientFundsError, _NotSentError):
            self._see_through(self._open)

    @expecting_answers()
    def _prepare(self, call: ContractCall) -> PendingTransaction:
        connection = self._connection
        # All at once, since each takes a round trip.
        tip, estimate = _begin(self._suggested_tip), _begin(partial(self._estimate, call))
        balance = _begin(partial(connection.balance, self.address))
        nonce = _begin(partial(self._count, "pending"))
        head = connection.request("eth_getBlockByNumber", ["latest", False])
        after_block, fees = int(head["number"], 16), self._market_fees(head, tip.result())
        needed = estimate.result()
        # State can change before the call is mined, and take it down a longer path.
        gas = max(needed, min(needed + needed // 4 + 25_000, int(head["gasLimit"], 16)))
        # Without the odd wei, equal calls from two holders of one key would be one transaction.
        fees = replace(fees, cap_wei=fees.cap_wei + secrets.randbelow(1 << 20))
        if balance.result() < call.value + gas * fees.cap_wei:
            raise self._cannot_pay(call, gas * fees.cap_wei)
        return PendingTransaction(
            connection.chain_id, self.address, call, nonce.result(), gas, (fees,), after_block
        )

    def _estimate(self, call: ContractCall) -> int:
        try:
            params = [call.as_json(self.address), "pending"]
            return int(self._connection.request("eth_estimateGas", params), 16)
        except RpcRefusedError as error:
            no_funds = _NO_FUNDS.search(error.reason)
            if no_funds and self._connection.balance(self.address) <= call.value:
                raise self._cannot_pay(call, None) from None
            raise

    def _suggested_tip(self) -> int | None:
        try:
            return int(self._connection.request("eth_maxPriorityFeePerGas"), 16)
        except RpcRefusedError:
            return None

    def _market_fees(self, head: Any, tip_wei: int | None) -> Fees:
        if head.get("baseFeePerGas") is None:
            raise ChainError("This chain has no EIP-1559 fees. TDML needs one at Cancun or later.")
        base_wei = int(head["baseFeePerGas"], 16)
        if tip_wei is None:
            tip_wei = max(0, int(self._connection.request("eth_gasPrice"), 16) - base_wei)
        return Fees(tip_wei, 2 * base_wei + tip_wei)

    @expecting_answers()
    def _see_through(self, attempt: _Attempt) -> None:
        """Close the attempt: with a receipt, with none if its nonce was taken, or by raising."""
        try:
            if (mined := self._await_mining(attempt)) is not None:
                if int(mined["status"], 16) != 1:
                    raise self._explain_revert(attempt.pending.call, mined)
                attempt.receipt = self._connection.parse_receipt(mined)
        except (RevertError, InsufficientFundsError, _NotSentError):
            self._record(None)
            raise
        self._record(None)

    def _await_mining(self, attempt: _Attempt) -> Any:
        heads = self._connection.heads
        attempt.answered, seen = time.monotonic(), heads.latest
        deadline = attempt.answered + self._timeout_seconds

        def await_block(seconds: float) -> None:
            nonlocal seen
            seen = heads.wait(seen, seconds)

        def given_up(error: Exception) -> bool:
            late = time.monotonic() > min(deadline, attempt.answered + _OUTAGE_SECONDS)
            return late or isinstance(error, _NotSentError)

        try:
            return retry(
                lambda: self._find_receipt(attempt),
                on=(UnreachableError, RpcRefusedError),
                stop_if=given_up,
                pause_seconds=0.02,
                max_pause_seconds=1.0,
                sleep=await_block,
            )
        except _NotSentError:
            raise
        except (UnreachableError, RpcRefusedError) as error:
            raise UnreachableError(
                f"{error} Transaction {attempt.pending.nonce} of {self.address} may still land: "
                "it is seen through before the next one is sent."
            ) from None

    def _find_receipt(self, attempt: _Attempt) -> Any:
        """None if another transaction took the nonce."""
        # After any fault it is broadcast again, since a restarted node has forgotten its pool.
        hashes, attempt.hashes = attempt.hashes, []
        if hashes and time.monotonic() - attempt.offered > self._bump_seconds:
            self._bump(attempt)
            hashes, attempt.offered = [], time.monotonic()
        hashes = hashes or self._broadcast(attempt.pending)
        for transaction in reversed(hashes):
            mined = self._connection.request("eth_getTransactionReceipt", [transaction])
            if mined and mined.get("blockNumber"):
                return mined
        if self._nonce_was_taken(attempt.pending, hashes):
            return None
        attempt.hashes, attempt.answered = hashes, time.monotonic()
        raise UnreachableError("The chain is slow to mine a transaction.")

    def _broadcast(self, pending: PendingTransaction) -> list[str]:
        """Send the latest offer. Returns the hashes of all."""
        signed = [pending.sign(self._wallet, fees) for fees in pending.offers]
        hashes = [each.hash.to_0x_hex() for each in signed]
        request = self._connection.request
        try:
            request("eth_sendRawTransaction", [signed[-1].raw_transaction.to_0x_hex()])
        except RpcRefusedError as error:
            # The refusal may be of a repeat, whose first copy was taken.
            if (
                _CONTESTED.search(error.reason)
                or any(request("eth_getTransactionByHash", [each]) for each in hashes)
                or self._count("latest") > pending.nonce
            ):
                return hashes
            if _NO_FUNDS.search(error.reason):
                gas_wei = pending.gas * pending.offers[-1].cap_wei
                raise self._cannot_pay(pending.call, gas_wei) from None
            raise _NotSentError(str(error), error.reason) from None
        return hashes

    def _bump(self, attempt: _Attempt) -> None:
        offers = attempt.pending.offers
        head = self._connection.request("eth_getBlockByNumber", ["latest", False])
        market, last = self._market_fees(head, self._suggested_tip()), offers[-1]
        # A halted chain must not bid the account dry: past a few bumps, only follow the market.
        if len(offers) > _FREE_BUMPS and market.cap_wei <= last.cap_wei:
            return
        dearer = Fees(
            max(market.tip_wei, last.tip_wei * 5 // 4 + 1),
            max(market.cap_wei, last.cap_wei * 5 // 4 + 1),
        )
        attempt.pending = replace(attempt.pending, offers=(*offers, dearer))
        self._record(attempt)

    def _nonce_was_taken(self, pending: PendingTransaction, hashes: list[str]) -> bool:
        """Read the blocks themselves: a missing receipt proves nothing, as nodes index late."""
        if self._count("latest") <= pending.nonce:
            return False
        head = int(self._connection.request("eth_blockNumber"), 16)
        for number in range(min(pending.after_block, head), head + 1):
            block = self._connection.request("eth_getBlockByNumber", [hex(number), True])
            if block is None:
                return False
            for entry in block["transactions"]:
                ours = entry["from"].lower() == self.address.lower()
                if ours and int(entry["nonce"], 16) == pending.nonce:
                    return entry["hash"] not in hashes
        # It was spent before this call was signed, unless a reorg is under way.
        return self._count(hex(min(pending.after_block, head))) > pending.nonce

    def _explain_revert(self, call: ContractCall, mined: Any) -> RevertError:
        message = f"Transaction {mined['transactionHash']} was mined, and reverted."
        try:
            self._connection.request("eth_call", [call.as_json(self.address), mined["blockNumber"]])
        except RevertError as error:
            return RevertError(f"{message} {error}", error.data)
        except ChainError:
            return RevertError(message)
        return _OutOfGasError(f"{message} It needed more gas than the node estimated.")

    def _cannot_pay(self, call: ContractCall, gas_wei: int | None) -> InsufficientFundsError:
        gas = "gas" if gas_wei is None else f"up to {format_wei(gas_wei)} for gas"
        return InsufficientFundsError(
            f"Insufficient funds: {self.address} holds "
            f"{format_wei(self._connection.balance(self.address))}, and the transaction needs "
            f"{format_wei(call.value)} plus {gas}. Send the account more ether."
        )

    def _record(self, attempt: _Attempt | None) -> None:
        if self._journal and attempt:
            self._journal.write(attempt.pending)
        elif self._journal:
            self._journal.delete()
        self._open = attempt

    def _count(self, block: str) -> int:
        return int(self._connection.request("eth_getTransactionCount", [self.address, block]), 16)


def _begin(read: Callable[[], T]) -> Future[T]:
    """Not on a pool's thread, which would hold up the process's exit while a node is silent."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(read())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
