"""The chain's rules: a block for each transaction, at once, at the wall clock's time."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial

from tdml.chain.dev import DEV_GAS_PRICE_WEI, dev_wallet
from tdml_node.devchain.accounts import Accounts
from tdml_node.devchain.blocks import gas_price_wei, seal
from tdml_node.devchain.database import Database, StoredBlock
from tdml_node.devchain.execution import Outcome, block_context, execute, require_funds
from tdml_node.devchain.transactions import Call, RejectedError, Transaction

GENESIS_WALLETS = 10
GENESIS_BALANCE_WEI = 10**9 * 10**18

_MAX_GRANT_WEI = 2**128
_MAX_SKIP_SECONDS = 2**32
_SKIPPED_SECONDS, _TICKET = b"clock", b"ticket"


class FailedError(RejectedError):
    """A call ran, and reverted or hit a fault."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.failure)
        self.outcome = outcome


class Chain:
    def __init__(self, database: Database) -> None:
        self.database, self._appended = database, asyncio.Event()
        if database.head is None:
            accounts = self.accounts(0)
            for index in range(GENESIS_WALLETS):
                address = bytes.fromhex(dev_wallet(index).address[2:])
                accounts.set_balance(address, GENESIS_BALANCE_WEI)
            self._append(accounts, int(time.time()))

    @property
    def head(self) -> StoredBlock:
        head = self.database.head
        assert head is not None
        return head

    async def wait_for_block(self, number: int) -> StoredBlock:
        while (block := self.database.block(number)) is None:
            await self._appended.wait()
        return block

    def now(self) -> float:
        """Blocks may share a timestamp, so a busy chain never runs ahead of the clock."""
        skipped = int.from_bytes(self.database.read(_SKIPPED_SECONDS, self.head.number))
        return max(time.time() + skipped, self.head.timestamp)

    def accounts(self, block: int | None = None) -> Accounts:
        number = self.head.number if block is None else block
        return Accounts(partial(self.database.read, block=number))

    def call(self, call: Call, block: StoredBlock | None = None) -> Outcome:
        """Run without keeping anything: after `block`, or else as the next block would."""
        if block is None:
            number, timestamp = self.head.number + 1, int(self.now())
        else:
            number, timestamp = block.number, block.timestamp
        context = block_context(number, timestamp, self._hashes_before(number))
        outcome = execute(self.accounts(number), context, call, 0)
        if outcome.failure:
            raise FailedError(outcome)
        return outcome

    def mine(self, transaction: Transaction, *, only_if_successful: bool) -> StoredBlock:
        """The block that holds the transaction: a new one, unless it was mined before."""
        if known := self.database.block_with_transaction(transaction.hash):
            return known
        accounts, call = self.accounts(), transaction.call
        expected = accounts.get_nonce(call.sender)
        if transaction.nonce != expected:
            side = "low" if transaction.nonce < expected else "high"
            raise RejectedError(f"nonce too {side}: have {transaction.nonce} want {expected}")
        if transaction.cap_wei < DEV_GAS_PRICE_WEI:
            raise RejectedError(f"max fee per gas less than block base fee {DEV_GAS_PRICE_WEI}")
        if transaction.tip_wei > transaction.cap_wei:
            raise RejectedError("max priority fee per gas higher than max fee per gas")
        require_funds(accounts, call, transaction.cap_wei)
        number, timestamp = self.head.number + 1, int(self.now())
        context = block_context(number, timestamp, self._hashes_before(number))
        outcome = execute(accounts, context, call, gas_price_wei(transaction))
        if outcome.failure and only_if_successful:
            raise FailedError(outcome)
        return self._append(accounts, timestamp, (transaction, outcome))

    def fund(self, address: bytes, wei: int, ticket: bytes) -> None:
        """Make `wei` out of nothing, once for each ticket."""
        if wei > _MAX_GRANT_WEI:
            raise RejectedError(f"one grant is at most {_MAX_GRANT_WEI} wei")
        accounts = self.accounts()
        if not accounts.get(_TICKET + ticket):
            accounts.set_number(_TICKET + ticket, 1)
            accounts.set_balance(address, accounts.get_balance(address) + wei)
            self._append(accounts, int(self.now()))

    def skip(self, seconds: int) -> None:
        """Put the clock forward for good, and mine an empty block."""
        accounts = self.accounts()
        skipped = accounts.get_number(_SKIPPED_SECONDS) + seconds
        if skipped > _MAX_SKIP_SECONDS:
            raise RejectedError(f"the clock can skip at most {_MAX_SKIP_SECONDS} seconds in all")
        accounts.set_number(_SKIPPED_SECONDS, skipped)
        self._append(accounts, max(int(time.time()) + skipped, self.head.timestamp))

    def _append(
        self, accounts: Accounts, timestamp: int, mined: tuple[Transaction, Outcome] | None = None
    ) -> StoredBlock:
        block, logs = seal(self.database.head, timestamp, accounts.changes, mined)
        self.database.append(block, logs, accounts.changes)
        self._appended.set()
        self._appended.clear()
        return block

    def _hashes_before(self, number: int) -> Iterator[bytes]:
        for earlier in range(number - 1, -1, -1):
            if block := self.database.block(earlier):
                yield block.hash
