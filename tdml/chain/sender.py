"""Sends one key's transactions so that each call lands once, whatever fails on the way.

A call is tied to one nonce, and written to the journal, before any node sees it. It moves to
another nonce only on proof that a different transaction took the first.
"""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from tdml.chain.connection import Connection, TransactionReceipt, expecting_answers
from tdml.chain.errors import ChainError, FeeCeilingError, RevertError, RpcRefusedError
from tdml.chain.errors import InsufficientFundsError as InsufficientFundsError
from tdml.chain.sending.delivery import (
    NO_FUNDS,
    Delivery,
    NotSentError,
    OutOfGasError,
    await_block,
    cannot_pay,
    successful_receipt,
    transaction_count,
)
from tdml.chain.sending.fees import (
    Market,
    first_offer,
    gas_limit,
    l1_fee,
    raised_ceiling,
    suggested_tip,
)
from tdml.chain.sending.pending_tx import ContractCall, PendingTransaction
from tdml.core.background import in_background
from tdml.core.retry import retry
from tdml.storage.records import RecordFile
from tdml.wallet import Address, Wallet, parse_address

_HOLD_SECONDS = 120.0
_REMEMBERED = 64
_FINAL = (RevertError, InsufficientFundsError, NotSentError)
_loss_wei = ContextVar("loss_wei", default=0)

_log = logging.getLogger(__name__)


def transaction_journal(path: Path) -> RecordFile[PendingTransaction]:
    return RecordFile(
        path,
        PendingTransaction,
        "It held a transaction that may still be mined. Wait until the account has none pending, "
        "which takes minutes, then delete the file and start again.",
    )


@contextlib.contextmanager
def averting_loss(wei: int) -> Iterator[None]:
    """Missing this thread's calls would lose so much, so they may pass the ceiling on fees.

    So may a call that they wait behind. Together, the two cost no more than the loss.
    """
    token = _loss_wei.set(wei)
    try:
        yield
    finally:
        _loss_wei.reset(token)


class Sender:
    """Safe to share between threads, whose calls take turns.

    A transaction that waits `bump_seconds`, by default three blocks, is replaced by a dearer one,
    up to the connection's `max_fee_wei`. After `timeout_seconds` the caller gets
    `UnreachableError`, and the transaction stays pending.
    """

    def __init__(
        self,
        connection: Connection,
        wallet: Wallet,
        journal: Path | None = None,
        *,
        bump_seconds: float | None = None,
        timeout_seconds: float = 600.0,
    ) -> None:
        self.address = wallet.address
        self._connection = connection
        self._wallet = wallet
        self._journal = transaction_journal(journal) if journal else None
        self._bump_seconds = bump_seconds
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()
        self._queued_losses: list[int] = []
        """What each call that has its turn, or waits for it, is to avert."""
        self._interrupted = threading.local()
        self._mined = deque[Delivery](maxlen=_REMEMBERED)
        self._has_l1_fee = True
        self._open: Delivery | None = None
        if self._journal and (pending := self._journal.read()):
            self._open = Delivery(connection, wallet, pending, self._ceiling_for, fresh=False)
        self._inherited = self._open

    @property
    def connection(self) -> Connection:
        return self._connection

    def send(self, to: Address | None, data: bytes, value: int = 0) -> TransactionReceipt:
        """Return once the call is mined. `to=None` deploys a contract.

        After `UnreachableError` or a crash the call may still land. If it is the next one that
        the thread (or the restarted process) sends, it is seen through and not sent again.

        While gas costs more than the ceiling, the call waits unsigned for up to two minutes, and
        then raises `FeeCeilingError`.
        """
        if not 0 <= value < 2**256:
            raise ChainError(f"Cannot send {value} wei: give an amount from 0 to 2**256 - 1.")
        call = ContractCall(to and parse_address(to), bytes(data), value)
        give_up = time.monotonic() + min(self._timeout_seconds, _HOLD_SECONDS)
        while True:
            try:
                return self._send(call)
            except FeeCeilingError as error:
                _log.warning("%s", error)
                if not self._await_cheaper_gas(error.ceiling_wei, give_up):
                    raise

    def recover(self) -> TransactionReceipt | None:
        """See the pending transaction through, and give its receipt if it took effect.

        Call this at start-up, before reading the chain to decide what is left to do.
        """
        with self._turn():
            delivery = self._open
            self._finish_leftover()
            self._inherited = self._interrupted.delivery = None
            return delivery.receipt if delivery else None

    @expecting_answers()
    def resend(self, transaction: str) -> TransactionReceipt | None:
        """After a reorg dropped a transaction's block: its new receipt, or None if it is lost.

        It goes out again with the same nonce, so it cannot land twice. It does not if the
        contract would now refuse it, which would only cost gas.
        """
        with self._turn():
            delivery = next((each for each in self._mined if transaction in each.hashes), None)
            if delivery is None:
                return successful_receipt(self._connection, transaction)
            if self._would_revert(delivery.pending):
                return None
            self._see_through(delivery, record=lambda: None)
            return delivery.receipt

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self._queued_losses.append(loss_wei := _loss_wei.get())
        try:
            with self._lock:
                yield
        finally:
            self._queued_losses.remove(loss_wei)

    def _ceiling_for(self, gas: int) -> int:
        return raised_ceiling(self._connection, max(self._queued_losses), gas)

    def _would_revert(self, pending: PendingTransaction) -> bool:
        """That can be told only of one that is next in line, and neither mined nor in the pool."""
        try:
            self._estimate(pending.call)
        except RevertError:
            return transaction_count(self._connection, self.address, "pending") == pending.nonce
        except (RpcRefusedError, InsufficientFundsError):
            pass
        return False

    def _send(self, call: ContractCall) -> TransactionReceipt:
        with self._turn():
            self._finish_leftover()
            earlier = getattr(self._interrupted, "delivery", None) or self._inherited
            delivery = earlier if earlier and earlier.pending.call == call else None
            self._inherited = None
            while delivery is None or delivery.receipt is None:
                delivery = retry(lambda: self._send_anew(call), on=OutOfGasError, attempts=3)
            self._interrupted.delivery = None
            return delivery.receipt

    @expecting_answers()
    def _await_cheaper_gas(self, ceiling_wei: int, give_up: float) -> bool:
        connection, began = self._connection, time.monotonic()
        seen = connection.heads.latest
        while time.monotonic() < give_up:
            seen = await_block(connection, seen, 1 + time.monotonic() - began)
            head = connection.request("eth_getBlockByNumber", ["latest", False])
            if int(head["baseFeePerGas"], 16) <= ceiling_wei:
                return True
        return False

    def _send_anew(self, call: ContractCall) -> Delivery:
        pending = self._prepare(call)
        delivery = Delivery(self._connection, self._wallet, pending, self._ceiling_for, fresh=True)
        self._interrupted.delivery = delivery
        self._record(delivery)
        self._close(delivery)
        return delivery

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
        with contextlib.suppress(*_FINAL):
            self._close(self._open)

    @expecting_answers()
    def _prepare(self, call: ContractCall) -> PendingTransaction:
        connection = self._connection
        # All at once, since each takes a round trip.
        tip = in_background(partial(suggested_tip, connection))
        estimate = in_background(partial(self._estimate, call))
        balance = in_background(partial(connection.balance, self.address))
        nonce = in_background(partial(transaction_count, connection, self.address, "pending"))
        for_data = in_background(partial(l1_fee, connection, call)) if self._has_l1_fee else None
        head = connection.request("eth_getBlockByNumber", ["latest", False])
        market, gas = Market.of(connection, head, tip.result()), gas_limit(estimate.result(), head)
        fees = first_offer(market, raised_ceiling(connection, _loss_wei.get(), gas))
        data_wei = for_data and for_data.result()
        self._has_l1_fee = data_wei is not None
        gas_wei = gas * fees.cap_wei + (data_wei or 0)
        if balance.result() < call.value + gas_wei:
            raise cannot_pay(connection, self.address, call, gas_wei)
        after_block = int(head["number"], 16)
        return PendingTransaction(
            connection.chain_id, self.address, call, nonce.result(), gas, (fees,), after_block
        )

    def _estimate(self, call: ContractCall) -> int:
        try:
            params = [call.as_json(self.address), "pending"]
            return int(self._connection.request("eth_estimateGas", params), 16)
        except RpcRefusedError as error:
            no_funds = NO_FUNDS.search(error.reason)
            if no_funds and self._connection.balance(self.address) <= call.value:
                raise cannot_pay(self._connection, self.address, call, None) from None
            raise

    def _close(self, delivery: Delivery) -> None:
        """Clear the journal: with a receipt, with none if the nonce was taken, or by raising."""
        try:
            self._see_through(delivery, record=partial(self._record, delivery))
        except _FINAL as error:
            if isinstance(error, RevertError):  # It has used its nonce all the same.
                self._mined.append(delivery)
            self._record(None)
            raise
        if delivery.receipt is not None:
            self._mined.append(delivery)
        self._record(None)

    def _see_through(self, delivery: Delivery, record: Callable[[], object]) -> None:
        def fill_gap(count: int) -> None:
            by_nonce = {each.pending.nonce: each for each in self._mined}
            for nonce in sorted(by_nonce):
                if count <= nonce < delivery.pending.nonce:
                    with contextlib.suppress(*_FINAL):
                        by_nonce[nonce].broadcast()

        delivery.see_through(self._timeout_seconds, self._bump_seconds, record, fill_gap)

    def _record(self, delivery: Delivery | None) -> None:
        if self._journal and delivery:
            self._journal.write(delivery.pending)
        elif self._journal:
            self._journal.delete()
        self._open = delivery
