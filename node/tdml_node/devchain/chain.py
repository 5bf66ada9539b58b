"""The chain's rules: a block for each transaction, at once, at the wall clock's time."""

import asyncio
import time
from functools import partial

from tdml.chain.dev import dev_wallet
from tdml_node.devchain.accounts import Accounts
from tdml_node.devchain.blocks import Mined, build_block, build_header
from tdml_node.devchain.database import Database, StoredBlock
from tdml_node.devchain.execution import FailedError, State
from tdml_node.devchain.transactions import RejectedError, Transaction

GENESIS_WALLETS = 10
GENESIS_BALANCE_WEI = 10**9 * 10**18

_MAX_GRANT_WEI = 2**128
_MAX_SKIP_SECONDS = 2**32
_SKIPPED_SECONDS, _TICKET = b"clock", b"ticket"


class Chain:
    def __init__(self, database: Database) -> None:
        self.database, self._appended = database, asyncio.Event()
        if database.head is None:
            accounts = Accounts(partial(database.read, block=0))
            for index in range(GENESIS_WALLETS):
                address = bytes.fromhex(dev_wallet(index).address[2:])
                accounts.set_balance(address, GENESIS_BALANCE_WEI)
            self._append(accounts, int(time.time()))

    @property
    def head(self) -> StoredBlock:
        assert self.database.head is not None
        return self.database.head

    async def wait_for_block(self, number: int) -> StoredBlock:
        while (block := self.database.block(number)) is None:
            await self._appended.wait()
        return block

    def now(self) -> float:
        """Blocks may share a timestamp, so a busy chain never runs ahead of the clock."""
        skipped = int.from_bytes(self.database.read(_SKIPPED_SECONDS, self.head.number))
        return max(time.time() + skipped, self.head.timestamp)

    def state(self, block: StoredBlock | None = None) -> State:
        """A scratch copy: after `block`, or else as the next block would start."""
        number = block.number if block else self.head.number + 1
        header = build_header(number, block.timestamp if block else int(self.now()))
        accounts = Accounts(partial(self.database.read, block=number))
        ancestors = filter(None, map(self.database.block, reversed(range(number))))
        return State(accounts, header, (ancestor.hash for ancestor in ancestors))

    def mine(self, transaction: Transaction, *, only_if_successful: bool = False) -> StoredBlock:
        """The block that holds the transaction: a new one, unless it was mined before."""
        if known := self.database.block_with_transaction(transaction.hash):
            return known
        state = self.state()
        computation = state.transact(transaction)
        if computation.is_error and only_if_successful:
            raise FailedError(computation)
        self._append(state.accounts, state.timestamp, (transaction, computation))
        return self.head

    def fund(self, address: bytes, wei: int, ticket: bytes) -> None:
        """Make `wei` out of nothing, once for each ticket."""
        if wei > _MAX_GRANT_WEI:
            raise RejectedError(f"one grant is at most {_MAX_GRANT_WEI} wei")
        accounts = self.state().accounts
        if not accounts.get(_TICKET + ticket):
            accounts.set_number(_TICKET + ticket, 1)
            accounts.set_balance(address, accounts.get_balance(address) + wei)
            self._append(accounts, int(self.now()))

    def skip(self, seconds: int) -> None:
        """Put the clock forward for good, and mine an empty block."""
        accounts = self.state().accounts
        skipped = accounts.get_number(_SKIPPED_SECONDS) + seconds
        if skipped > _MAX_SKIP_SECONDS:
            raise RejectedError(f"the clock can skip at most {_MAX_SKIP_SECONDS} seconds in all")
        accounts.set_number(_SKIPPED_SECONDS, skipped)
        self._append(accounts, max(int(time.time()) + skipped, self.head.timestamp))

    def _append(self, accounts: Accounts, timestamp: int, mined: Mined | None = None) -> None:
        changes = accounts.changes()
        block, logs = build_block(self.database.head, timestamp, changes, mined)
        self.database.append(block, logs, changes)
        self._appended.set()
        self._appended.clear()
