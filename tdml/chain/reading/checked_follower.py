"""A follower that hands on no logs until it knows that none before them is missing."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tdml.chain import follower
from tdml.chain.connection import BlockHeader, Connection, Log
from tdml.chain.contracts import Contracts
from tdml.chain.errors import ChainError, MissingLogsError
from tdml.chain.follower import Batch, Follower
from tdml.chain.jsonrpc.subscription import Topics
from tdml.chain.ledger import Ledger
from tdml.chain.reading import holes
from tdml.chain.reading.holes import Retries, missing_logs, refusal_as_hole
from tdml.chain.reading.tally import Tally
from tdml.chain.reading.trail import Cursor, Trail

_UNCOMPARED_LOGS_SECONDS, _UNCOMPARED_BLOCKS_SECONDS = 5.0, 60.0
"""Answers that look whole are compared with the state all the same, this long after the last."""
_HELD_SECONDS = 10.0
"""In a backlog, this often it tries to compare at an old block, which archive nodes allow."""
_REWIND_AT_FAILURE = 5
_WAKE_SECONDS = 0.5


class CheckedFollower(Follower):
    """`ledgers` gives one for each deployment, with all that this follower has handed on.

    Where logs are missing it reads again, then from another URL, and then raises
    `MissingLogsError`. Later polls go on trying, so a hole that passes heals by itself.

    If it is `trusting`, it may hand on an answer that looks whole and compare it later. Its caller
    must then save nothing while `logs_uncompared`.
    """

    def __init__(
        self,
        connection: Connection,
        deployments: Sequence[Contracts],
        ledgers: Callable[[], Sequence[Ledger]],
        trail: Trail,
        *,
        confirmations: int | None = None,
        prompt: Sequence[Topics] = (),
        trusting: bool = False,
    ) -> None:
        addresses = [address for each in deployments for address in each.addresses]
        super().__init__(
            connection, addresses, 0, trail, confirmations=confirmations, prompt=prompt
        )
        self._deployments, self._ledgers = deployments, ledgers
        self._trusting = trusting
        self._held: list[Batch] = []
        self._held_since = time.monotonic()
        self._tallies: list[tuple[Contracts, Tally]] | None = None
        self._compared, self._compared_at = self.cursor, time.monotonic()
        self._had_logs = self._has_caught_up = False
        self._retries = Retries(connection)

    def poll(self, wait_seconds: float = 0.0) -> Batch:
        while True:
            # Once it has caught up, others act on the ledger, and must hear of a hole at once.
            tries = 2 if self._has_caught_up else holes.TRIES
            if left_seconds := self._retries.wait_seconds:
                time.sleep(min(left_seconds, _WAKE_SECONDS))
                if self._retries.failures >= tries and left_seconds > _WAKE_SECONDS:
                    raise MissingLogsError(self.hole)
                continue
            began = time.monotonic()
            try:
                return super().poll(wait_seconds)
            except MissingLogsError as error:
                self.hole = str(error)
                self._retries.note_failure(time.monotonic() - began - wait_seconds)
                # At first only the last range is suspect, as a node lags there.
                if self._retries.failures > 1:
                    self._held.clear()
                if self._retries.failures >= tries:
                    raise
            wait_seconds = 0.0

    def _is_done_with(self, head: BlockHeader) -> bool:
        """Logs that were taken on trust are compared even if no block follows them."""
        return not self.logs_uncompared and super()._is_done_with(head)

    def _read(self, head: BlockHeader) -> Batch:
        if (
            self._retries.failures >= _REWIND_AT_FAILURE
            and self.cursor.block > self._compared.block
        ):
            # The hole may lie in an answer that looked whole.
            self._trail.cut(self._compared.block)
            return self._rewound(Batch((), self.cursor, False, self._clock.read(head), True))
        try:
            with refusal_as_hole(self._connection):
                # While there is a hole, no batch may come that says otherwise.
                while (batch := self._read_on(head)) is None and self.hole:
                    pass
        except BaseException:
            self._tallies = None
            raise
        return batch or Batch((), self.cursor, False, self._clock.read(head))

    @property
    def _reached(self) -> Cursor:
        return self._held[-1].cursor if self._held else self.cursor

    def _read_on(self, head: BlockHeader) -> Batch | None:
        """One more range. None if it is held back, as the logs cannot be compared yet."""
        if not self._held:
            self._held_since, self._tallies = time.monotonic(), None
        if skipped := self._skip(head):
            return self._release(skipped, compared=True)
        batch = self._read_after(self._reached, head)
        if batch.rewound:
            return self._rewound(batch)
        if not batch.caught_up and batch.cursor == self._reached:  # `head` is on a lost branch.
            if self.hole:
                raise MissingLogsError(self.hole)
            return None
        self._add(batch.logs)
        if not batch.caught_up:
            if self._is_long_held() and self._compare_if_possible(batch.cursor.block):
                return self._release(batch, compared=True)
            self._held.append(batch)
            return None
        due = self._is_comparison_due(batch)
        if due and not self._compare_if_possible(batch.cursor.block):
            self._compare_at_head(batch.cursor.block)
        return self._release(batch, compared=due)

    def _skip(self, head: BlockHeader) -> Batch | None:
        """Go to the last confirmed block, if the counters show that nothing has happened since."""
        start, confirmed = self._reached, self._confirmed(head)
        blocks = confirmed - start.block
        if blocks > min(follower.BATCH_BLOCKS, self._connection.endpoint.log_range.blocks):
            worthwhile = not self._held or bool(self._held[-1].logs)
        else:
            worthwhile = blocks > 1 and not (self._held or self._had_logs)
        tallies = self._current_tallies() if worthwhile else []
        if len(tallies) < len(self._deployments) or not all(each.exact for _, each in tallies):
            return None
        end = head if confirmed == head.number else self._header(confirmed)
        try:
            unchanged = self._compare_if_possible(confirmed)
        except MissingLogsError:
            return None
        if not (unchanged and self._is_canonical(start)):
            return None
        return Batch((), Cursor(end.number, end.hash), True, self._clock.read(head))

    def _is_long_held(self) -> bool:
        return time.monotonic() > self._held_since + _HELD_SECONDS

    def _is_comparison_due(self, batch: Batch) -> bool:
        """A node gives a block's logs whole or not at all, so one log vouches for its block."""
        blocks = batch.cursor.block - self.cursor.block
        vouched = batch.quiet or len({log.block for log in batch.logs}) >= blocks
        trusted = self._trusting and self._has_caught_up
        if self._held or self.hole or not vouched or (batch.logs and not trusted):
            return True
        exact = all(each.exact for _, each in self._current_tallies())
        if batch.logs and exact and not self._connection.is_dev_chain:
            return True  # It takes one call, which only the dev chain would feel.
        seconds = time.monotonic() - self._compared_at
        if batch.logs or self.logs_uncompared:
            return seconds > _UNCOMPARED_LOGS_SECONDS
        return blocks > 0 and seconds > _UNCOMPARED_BLOCKS_SECONDS

    def _compare_if_possible(self, block: int) -> bool:
        """False if the node lacks the state of that block."""
        self._held_since = time.monotonic()
        try:
            for contracts, each in self._current_tallies():
                if block >= contracts.first_block:
                    each.compare(block)
        except MissingLogsError:
            raise
        except ChainError:
            return False
        return True

    def _compare_at_head(self, after: int) -> None:
        head = self._connection.head().number
        if head < after:
            raise missing_logs(self._connection, f"it has gone back to block {head}")
        self._add(self._connection.logs(self._addresses, after + 1, head))
        for _, each in self._current_tallies():
            each.compare(head)

    def _current_tallies(self) -> list[tuple[Contracts, Tally]]:
        if self._tallies is None:
            self._tallies = [
                (contracts, kind(contracts, ledger, self.cursor.block))
                for contracts, ledger in zip(self._deployments, self._ledgers(), strict=True)
                if (kind := contracts.deployment and contracts.deployment.tally)
            ]
            for batch in self._held:
                self._add(batch.logs)
        return self._tallies

    def _add(self, logs: Sequence[Log]) -> None:
        for contracts, each in self._current_tallies() if logs else ():
            each.add([log for log in logs if log.address in contracts.addresses])

    def _release(self, last: Batch, *, compared: bool) -> Batch:
        logs = tuple(log for batch in (*self._held, last) for log in batch.logs)
        self._held.clear()
        self._had_logs = bool(logs)
        self.logs_uncompared = not compared and (self.logs_uncompared or bool(logs))
        if compared:
            self._compared, self._compared_at = last.cursor, time.monotonic()
        self._has_caught_up |= last.caught_up
        self.hole = None
        self._retries.note_success()
        return replace(last, logs=logs, quiet=last.quiet and not logs)

    def _rewound(self, batch: Batch) -> Batch:
        self._held.clear()
        lasting = self._retries.failures >= _REWIND_AT_FAILURE
        if batch.cursor.block < self._compared.block or lasting:
            self._compared = batch.cursor
        return batch
