"""Sends one key's transactions so that each call lands once, whatever fails on the way.

A call is tied to one nonce, and written to the journal, before any node sees it. It moves to
another nonce only on proof that a different transaction took the first.
"""

import contextlib
import re
import secrets
import threading
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tdml.chain.connection import (
    ChainError,
    Connection,
    RevertError,
    RpcRefusedError,
    TransactionReceipt,
    UnreachableError,
    expecting_answers,
)
from tdml.chain.dev import DEV_GAS_LIMIT, DEV_GAS_PRICE_WEI
from tdml.chain.outstanding import Call, Fees, Outstanding
from tdml.files import write_atomically
from tdml.records import decode, encode
from tdml.wallet import Address, Wallet, parse_address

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


class _Attempt:
    """An outstanding call, and what became of it once that is known."""

    def __init__(self, outstanding: Outstanding) -> None:
        self.outstanding = outstanding
        self.receipt: TransactionReceipt | None = None


class Sender:
    """Safe to share between threads, whose calls take turns.

    A transaction that waits `bump_seconds` is replaced by a dearer one. After `timeout_seconds`
    the caller gets `UnreachableError`, and the transaction stays outstanding.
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
        self._journal = journal
        self._bump_seconds = bump_seconds
        self._timeout_seconds = timeout_seconds
        self._turn = threading.Lock()
        self._interrupted = threading.local()
        self._open: _Attempt | None = None
        if journal and journal.exists():
            self._open = _Attempt(decode(journal.read_bytes(), Outstanding))
        self._inherited = self._open

    def send(self, to: Address | None, data: bytes, value: int = 0) -> TransactionReceipt:
        """Return once the call is mined. `to=None` deploys a contract.

        After `UnreachableError` or a crash the call may still land. If it is the next one that
        the thread (or the restarted process) sends, it is seen through and not sent again.
        """
        if not 0 <= value < 2**256:
            raise ChainError(f"Cannot send {value} wei: give an amount from 0 to 2**256 - 1.")
        call = Call(to and parse_address(to), bytes(data), value)
        with self._turn:
            self._settle_leftover()
            earlier = getattr(self._interrupted, "attempt", None) or self._inherited
            attempt = earlier if earlier and earlier.outstanding.call == call else None
            self._inherited = None
            while attempt is None or attempt.receipt is None:
                attempt = self._interrupted.attempt = _Attempt(self._prepare(call))
                self._record(attempt)
                self._settle(attempt)
            self._interrupted.attempt = None
            return attempt.receipt

    def recover(self) -> TransactionReceipt | None:
        """See the outstanding transaction through, and give its receipt if it took effect.

        Call this at start-up, before reading the chain to decide what is left to do.
        """
        with self._turn:
            attempt = self._open
            self._settle_leftover()
            self._inherited = self._interrupted.attempt = None
            return attempt.receipt if attempt else None

    def _settle_leftover(self) -> None:
        if self._open is None:
            return
        left = self._open.outstanding
        if (left.chain_id, left.address) != (self._connection.chain_id, self.address):
            raise ChainError(
                f"{self._journal} holds a transaction of {left.address} on chain {left.chain_id}, "
                f"and this is {self.address} on chain {self._connection.chain_id}. "
                "Give each account and chain a folder of its own."
            )
        with contextlib.suppress(RevertError, InsufficientFundsError, _NotSentError):
            self._settle(self._open)

    @expecting_answers()
    def _prepare(self, call: Call) -> Outstanding:
        connection = self._connection
        if connection.is_dev_chain:
            # It mines only what succeeds, so there is nothing to learn from an estimate.
            after_block, gas, fees = 0, DEV_GAS_LIMIT, Fees(0, DEV_GAS_PRICE_WEI)
        else:
            head = connection.request("eth_getBlockByNumber", ["latest", False])
            after_block, fees = int(head["number"], 16), self._market_fees(head)
            needed = self._estimate(call)
            # State can change before the call is mined, and take it down a longer path.
            gas = max(needed, min(needed + needed // 4 + 25_000, int(head["gasLimit"], 16)))
        # Without the odd wei, equal calls from two holders of one key would be one transaction.
        fees = replace(fees, cap_wei=fees.cap_wei + secrets.randbelow(1 << 20))
        balance = connection.balance(self.address)
        if connection.is_dev_chain and balance < call.value + gas * fees.cap_wei:
            gas = self._estimate(call)
        if balance < call.value + gas * fees.cap_wei:
            raise self._cannot_pay(call, gas * fees.cap_wei)
        nonce = self._count("pending")
        return Outstanding(
            connection.chain_id, self.address, call, nonce, gas, (fees,), after_block
        )

    def _estimate(self, call: Call) -> int:
        try:
            return int(
                self._connection.request(
                    "eth_estimateGas", [call.as_json(self.address), "pending"]
                ),
                16,
            )
        except RpcRefusedError as error:
            if (
                _NO_FUNDS.search(error.reason)
                and self._connection.balance(self.address) <= call.value
            ):
                raise self._cannot_pay(call, None) from None
            raise

    def _market_fees(self, head: Any) -> Fees:
        if head.get("baseFeePerGas") is None:
            raise ChainError("This chain has no EIP-1559 fees. TDML needs one at Cancun or later.")
        base_wei = int(head["baseFeePerGas"], 16)
        try:
            tip_wei = int(self._connection.request("eth_maxPriorityFeePerGas"), 16)
        except RpcRefusedError:
            tip_wei = max(0, int(self._connection.request("eth_gasPrice"), 16) - base_wei)
        return Fees(tip_wei, 2 * base_wei + tip_wei)

    @expecting_answers()
    def _settle(self, attempt: _Attempt) -> None:
        """Close the attempt: with a receipt, with none if its nonce was taken, or by raising."""
        deadline = time.monotonic() + self._timeout_seconds
        try:
            if self._connection.is_dev_chain:
                mined = self._mine_at_once(attempt.outstanding, deadline)
            else:
                mined = self._await_mining(attempt, deadline)
            if mined is not None:
                if int(mined["status"], 16) != 1:
                    raise self._explain_revert(attempt.outstanding.call, mined)
                attempt.receipt = self._connection.parse_receipt(mined)
        except (RevertError, InsufficientFundsError, _NotSentError):
            self._record(None)
            raise
        self._record(None)

    def _mine_at_once(self, outstanding: Outstanding, deadline: float) -> Any:
        deadline = min(deadline, time.monotonic() + _OUTAGE_SECONDS)
        signed = outstanding.signed(self._wallet)
        while True:
            try:
                return self._connection.request("tdml_mineIfSuccessful", [signed])
            except RpcRefusedError as error:
                if "nonce too low" in error.reason:  # Our own would have got its receipt.
                    return None
                # The refusal may be a gateway's, made after the chain took the transaction.
                hashes = outstanding.hashes(self._wallet)
                if mined := self._connection.request("eth_getTransactionReceipt", hashes):
                    return mined
                raise self._refusal(outstanding, error) from None
            except UnreachableError as error:
                if time.monotonic() > deadline:
                    raise _still_outstanding(outstanding, str(error)) from None

    def _await_mining(self, attempt: _Attempt, deadline: float) -> Any:
        answered = offered = time.monotonic()
        broadcast, pause_seconds = False, 0.01
        while True:
            try:
                if broadcast and time.monotonic() - offered > self._bump_seconds:
                    self._bump(attempt)
                    broadcast, offered = False, time.monotonic()
                hashes = attempt.outstanding.hashes(self._wallet)
                if not broadcast:
                    self._broadcast(attempt.outstanding, hashes)
                    broadcast = True
                for transaction in reversed(hashes):
                    mined = self._connection.request("eth_getTransactionReceipt", [transaction])
                    if mined and mined.get("blockNumber"):
                        return mined
                if self._nonce_was_taken(attempt.outstanding, hashes):
                    return None
                answered, cause = time.monotonic(), "The chain is slow to mine a transaction."
            except _NotSentError:
                raise
            except (UnreachableError, RpcRefusedError) as error:
                broadcast, cause = False, str(error)  # A restarted node has forgotten its pool.
            if time.monotonic() > min(deadline, answered + _OUTAGE_SECONDS):
                raise _still_outstanding(attempt.outstanding, cause)
            time.sleep(pause_seconds)
            pause_seconds = min(1.5 * pause_seconds, 1.0)

    def _broadcast(self, outstanding: Outstanding, hashes: list[str]) -> None:
        signed = outstanding.signed(self._wallet)
        try:
            self._connection.request("eth_sendRawTransaction", [signed])
        except RpcRefusedError as error:
            # The refusal may be of a repeat, whose first copy was taken.
            if (
                _CONTESTED.search(error.reason)
                or any(self._connection.request("eth_getTransactionByHash", [h]) for h in hashes)
                or self._count("latest") > outstanding.nonce
            ):
                return
            raise self._refusal(outstanding, error) from None

    def _bump(self, attempt: _Attempt) -> None:
        offers = attempt.outstanding.offers
        head = self._connection.request("eth_getBlockByNumber", ["latest", False])
        market, last = self._market_fees(head), offers[-1]
        # A halted chain must not bid the account dry: past a few bumps, only follow the market.
        if len(offers) > _FREE_BUMPS and market.cap_wei <= last.cap_wei:
            return
        dearer = Fees(
            max(market.tip_wei, last.tip_wei * 5 // 4 + 1),
            max(market.cap_wei, last.cap_wei * 5 // 4 + 1),
        )
        attempt.outstanding = replace(attempt.outstanding, offers=(*offers, dearer))
        self._record(attempt)

    def _nonce_was_taken(self, outstanding: Outstanding, hashes: list[str]) -> bool:
        """Read the blocks themselves: a missing receipt proves nothing, as nodes index late."""
        head = int(self._connection.request("eth_blockNumber"), 16)
        if self._count(hex(head)) <= outstanding.nonce:
            return False
        for number in range(min(outstanding.after_block, head), head + 1):
            block = self._connection.request("eth_getBlockByNumber", [hex(number), True])
            if block is None:
                return False
            for entry in block["transactions"]:
                ours = entry["from"].lower() == self.address.lower()
                if ours and int(entry["nonce"], 16) == outstanding.nonce:
                    return entry["hash"] not in hashes
        # It was spent before this call was signed, unless a reorg is under way.
        return self._count(hex(min(outstanding.after_block, head))) > outstanding.nonce

    def _explain_revert(self, call: Call, mined: Any) -> RevertError:
        message = f"Transaction {mined['transactionHash']} was mined, and reverted."
        try:
            self._connection.request("eth_call", [call.as_json(self.address), mined["blockNumber"]])
        except RevertError as error:
            return RevertError(f"{message} {error}", error.data)
        except ChainError:
            pass
        return RevertError(message)

    def _refusal(self, outstanding: Outstanding, error: RpcRefusedError) -> ChainError:
        if _NO_FUNDS.search(error.reason):
            gas_wei = outstanding.gas * outstanding.offers[-1].cap_wei
            return self._cannot_pay(outstanding.call, gas_wei)
        return _NotSentError(str(error), error.reason)

    def _cannot_pay(self, call: Call, gas_wei: int | None) -> InsufficientFundsError:
        gas = "gas" if gas_wei is None else f"up to {_ether(gas_wei)} for gas"
        return InsufficientFundsError(
            f"Insufficient funds: {self.address} holds "
            f"{_ether(self._connection.balance(self.address))}, and the transaction needs "
            f"{_ether(call.value)} plus {gas}. Send the account more ether."
        )

    def _record(self, attempt: _Attempt | None) -> None:
        if self._journal and attempt:
            write_atomically(self._journal, encode(attempt.outstanding))
        elif self._journal:
            self._journal.unlink(missing_ok=True)
        self._open = attempt

    def _count(self, block: str) -> int:
        return int(self._connection.request("eth_getTransactionCount", [self.address, block]), 16)


def _still_outstanding(outstanding: Outstanding, cause: str) -> UnreachableError:
    return UnreachableError(
        f"{cause} Transaction {outstanding.nonce} of {outstanding.address} may still land: "
        "it is settled before the next one is sent."
    )


def _ether(wei: int) -> str:
    whole, fraction = divmod(wei, 10**18)
    return f"{whole}.{fraction:018}".rstrip("0").rstrip(".") + " ether"
