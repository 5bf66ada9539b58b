"""Sees one transaction through to a block: broadcasts it, waits, and raises its fee."""

import contextlib
import logging
import re
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tdml.chain.connection import Connection, TransactionReceipt, expecting_answers
from tdml.chain.errors import (
    ChainError,
    InsufficientFundsError,
    RateLimitedError,
    RevertError,
    RpcRefusedError,
    UnreachableError,
)
from tdml.chain.sending.fees import Market, next_offer, suggested_tip, why_held
from tdml.chain.sending.pending_tx import ContractCall, Fees, PendingTransaction
from tdml.chain.timing.pacing import block_time
from tdml.core.retry import retry
from tdml.core.units import format_wei
from tdml.wallet import Address, Wallet

NO_FUNDS = re.compile(r"insufficient (funds|balance)|out ?of ?funds|exceeds allowance", re.I)

_OUTAGE_SECONDS = 30.0
_CONTESTED = re.compile(
    r"nonce too low|nonce.*used|oldnonce|underpriced|already|\bknown|fee.*(low|less)", re.I
)

_log = logging.getLogger(__name__)


class NotSentError(RpcRefusedError):
    """The node refused a transaction, and no node holds an earlier copy of it."""


class OutOfGasError(RevertError):
    """A transaction was mined and failed, though the same call succeeds with more gas."""


class _NotMinedError(UnreachableError):
    pass


class Delivery:
    """For one thread at a time. It costs a call or two a block while it waits."""

    def __init__(
        self,
        connection: Connection,
        wallet: Wallet,
        pending: PendingTransaction,
        ceiling_for: Callable[[int], int],
        *,
        fresh: bool,
    ) -> None:
        """One that is not `fresh` may have been sent before, through any URL.

        `ceiling_for` gives the present ceiling on fees for a transaction of so much gas.
        """
        self.pending = pending
        self.receipt: TransactionReceipt | None = None
        self.hashes: list[str] = []
        """Of every offer, once one has been broadcast."""
        self._connection, self._wallet, self._ceiling_for = connection, wallet, ceiling_for
        self._first_switches = connection.switches if fresh else None
        self._held_at: int | None = None
        """`connection.switches`, while the node in use is known to hold the last offer."""
        self._offered = self._answered = time.monotonic()
        self._found_in = 0
        self._why_slow, self._at_ceiling = "", False

    @expecting_answers()
    def see_through(
        self,
        timeout_seconds: float,
        bump_seconds: float | None,
        record: Callable[[], object],
        fill_gap: Callable[[int], object],
    ) -> None:
        """Set `receipt`, to None if another transaction took the nonce.

        `record` is called before a new offer goes out. `fill_gap` is given the account's count if
        that is below the nonce, as after a reorg.
        """
        began = self._answered = self._offered = time.monotonic()
        heads, self._held_at, self.receipt = self._connection.heads, None, None
        seen, looked, gap = heads.latest, False, None
        self._obey_ceiling(record)

        def look() -> None:
            nonlocal looked, gap
            if looked and time.monotonic() - self._offered > (bump_seconds or self._bump_seconds()):
                self._held_at = gap = None
                self._bump(record)
            # After any fault it is broadcast again, since a restarted node has forgotten its pool.
            held_at, self._held_at = self._held_at, None
            if held_at != (switches := self._connection.switches):
                self.broadcast()
            if not looked and self._read_receipt():  # Some chains mine at once.
                return
            count = self._count("latest") if looked else self.pending.nonce
            if count > self.pending.nonce and (self._read_receipt() or self._nonce_was_taken()):
                return
            if count < self.pending.nonce and count != gap:
                fill_gap(gap := count)
            self._held_at, self._answered, looked = switches, time.monotonic(), True
            if count < self.pending.nonce:
                raise _NotMinedError(
                    f"The chain lacks the account's transaction {count}. If that lasts, a reorg "
                    "has lost it: send any transaction from the account, with that nonce."
                )
            raise _NotMinedError(self._why_slow or "The chain is slow to mine a transaction.")

        def pause(_: float) -> None:
            nonlocal seen
            seen = await_block(self._connection, seen, time.monotonic() - began)

        def given_up(error: Exception) -> bool:
            if isinstance(error, RateLimitedError):
                self._answered = time.monotonic()
            late = time.monotonic() > min(began + timeout_seconds, self._answered + _OUTAGE_SECONDS)
            return late or isinstance(error, NotSentError)

        try:
            retry(look, on=(UnreachableError, RpcRefusedError), stop_if=given_up, sleep=pause)
        except NotSentError:
            raise
        except (UnreachableError, RpcRefusedError) as error:
            raise UnreachableError(
                f"{error} Transaction {self.pending.nonce} of {self.pending.address} may still "
                "land: it is seen through before the next one is sent."
            ) from None

    def broadcast(self) -> None:
        """Send the latest offer."""
        pending = self.pending
        signed = [pending.sign(self._wallet, fees) for fees in pending.offers]
        self.hashes = [each.hash.to_0x_hex() for each in signed]
        try:
            raw = signed[-1].raw_transaction.to_0x_hex()
            self._connection.request("eth_sendRawTransaction", [raw])
        except RpcRefusedError as error:
            # The refusal may be of a repeat, whose first copy was taken.
            if _CONTESTED.search(error.reason):
                return
            if self._may_be_held() or self._count("latest") > pending.nonce:
                self._why_slow = str(error)
                return
            if NO_FUNDS.search(error.reason):
                gas_wei = pending.gas * pending.offers[-1].cap_wei
                raise cannot_pay(self._connection, pending.address, pending.call, gas_wei) from None
            raise NotSentError(str(error), error.reason) from None

    def _may_be_held(self) -> bool:
        """By any node that it may have reached. One that is down may yet pass it on."""
        connection, method = self._connection, "eth_getTransactionByHash"
        if any(connection.request(method, [each]) for each in self.hashes):
            return True
        if connection.switches == self._first_switches:
            return False
        others = [each for each in connection.endpoints if each is not connection.endpoint]
        try:
            return any(other.request(method, [each]) for other in others for each in self.hashes)
        except ChainError:
            return True

    def _bump_seconds(self) -> float:
        return min(max(3 * block_time(self._connection).seconds, 10.0), 40.0)

    def _bump(self, record: Callable[[], object]) -> None:
        connection, ceiling_wei = self._connection, self._ceiling_for(self.pending.gas)
        head = connection.request("eth_getBlockByNumber", ["latest", False])
        market = Market.of(connection, head, suggested_tip(connection))
        held = market.base_wei + market.tip_wei > ceiling_wei
        if held and not self._at_ceiling:
            _log.warning("%s", why_held(market, ceiling_wei))
        self._at_ceiling = held
        self._why_slow = why_held(market, ceiling_wei) if held else ""
        self._offered = time.monotonic()
        if dearer := next_offer(self.pending.offers, market, ceiling_wei):
            self._offer(dearer, record)

    def _obey_ceiling(self, record: Callable[[], object]) -> None:
        """An offer from before a restart may lie above the ceiling that holds now."""
        last, ceiling_wei = self.pending.offers[-1], self._ceiling_for(self.pending.gas)
        if last.cap_wei > ceiling_wei:
            self._offer(Fees(min(last.tip_wei, ceiling_wei), ceiling_wei), record)

    def _offer(self, fees: Fees, record: Callable[[], object]) -> None:
        self.pending = replace(self.pending, offers=(*self.pending.offers, fees))
        record()

    def _read_receipt(self) -> bool:
        for transaction in reversed(self.hashes):
            mined = self._connection.request("eth_getTransactionReceipt", [transaction])
            if _is_in_a_block(mined):
                if int(mined["status"], 16) != 1:
                    raise self._explain_revert(mined)
                self.receipt = self._connection.parse_receipt(mined)
                return True
        return False

    def _nonce_was_taken(self) -> bool:
        """Read the blocks themselves: a missing receipt proves nothing, as nodes index late."""
        pending, request = self.pending, self._connection.request
        head = int(request("eth_blockNumber"), 16)
        first, self._found_in = self._found_in or pending.after_block, 0
        for number in range(min(first, head), head + 1):
            if (block := request("eth_getBlockByNumber", [hex(number), True])) is None:
                return False
            for entry in block["transactions"]:
                ours = entry["from"].lower() == pending.address.lower()
                if ours and int(entry["nonce"], 16) == pending.nonce:
                    self._found_in = number if entry["hash"] in self.hashes else 0
                    return entry["hash"] not in self.hashes
        # It was spent before this call was signed, unless a reorg is under way.
        return self._count(hex(min(pending.after_block, head))) > pending.nonce

    def _explain_revert(self, mined: Any) -> RevertError:
        message = f"Transaction {mined['transactionHash']} was mined, and reverted."
        call = self.pending.call.as_json(self.pending.address)
        try:
            self._connection.request("eth_call", [call, mined["blockNumber"]])
        except RevertError as error:
            return RevertError(f"{message} {error}", error.data)
        except ChainError:
            return RevertError(message)
        return OutOfGasError(f"{message} It needed more gas than the node estimated.")

    def _count(self, block: str) -> int:
        return transaction_count(self._connection, self.pending.address, block)


@expecting_answers()
def successful_receipt(connection: Connection, transaction: str) -> TransactionReceipt | None:
    """None unless the transaction is in a block, and did not revert."""
    mined = connection.request("eth_getTransactionReceipt", [transaction])
    landed = _is_in_a_block(mined) and int(mined["status"], 16) == 1
    return connection.parse_receipt(mined) if landed else None


def _is_in_a_block(receipt: Any) -> bool:
    """A sequencer's preconfirmation, such as a flashblock's, has a zero block hash."""
    return bool(receipt and receipt.get("blockNumber") and int(receipt["blockHash"] or "0", 16))


def await_block(connection: Connection, seen: object, waited_seconds: float) -> Any:
    """Sleep for half a block or until one is announced, and longer as a wait drags on."""
    seconds = min(max(waited_seconds, 0.02), 1.0)
    with contextlib.suppress(ChainError):
        seconds = max(seconds, block_time(connection).seconds / 2)
    time.sleep(least_seconds := min(waited_seconds / 20, 1.0))
    return connection.heads.wait(seen, seconds - least_seconds)


def transaction_count(connection: Connection, address: Address, block: str) -> int:
    return int(connection.request("eth_getTransactionCount", [address, block]), 16)


def cannot_pay(
    connection: Connection, address: Address, call: ContractCall, gas_wei: int | None
) -> InsufficientFundsError:
    gas = "gas" if gas_wei is None else f"up to {format_wei(gas_wei)} for gas"
    return InsufficientFundsError(
        f"Insufficient funds: {address} holds {format_wei(connection.balance(address))}, and the "
        f"transaction needs {format_wei(call.value)} plus {gas}. Send the account more ether."
    )
