"""A daemon's watch, which can start behind an RPC node that has pruned old logs."""

import contextlib
import logging
from pathlib import Path

from tdml.chain.connection import BlockHeader, Connection
from tdml.chain.contracts import Contracts
from tdml.chain.errors import MissingLogsError, RpcRefusedError
from tdml.chain.follower import Follower
from tdml.chain.reading.block_search import blocks_recorded
from tdml.chain.reading.holes import missing_logs, read_patiently
from tdml.chain.reading.partial_watch import OPTIONAL_TRIES, PartialWatch, is_recalled
from tdml.chain.v2 import state
from tdml.chain.v2.series import Outline
from tdml.protocol.state import JobStatus
from tdml.wallet import Address

_APPLIED = 1
"""A party's `standing`."""

_log = logging.getLogger(__name__)


class DaemonWatch(PartialWatch):
    """It reads all logs. Behind a node that has pruned some, it starts from the state instead."""

    def __init__(
        self,
        connection: Connection,
        contracts: Contracts,
        confirmations: int | None,
        folder: Path | None,
        account: Address,
    ) -> None:
        super().__init__(connection, contracts, confirmations, folder)
        self._account = account
        self._has_new_baseline = False

    def _follow(self) -> Follower:
        is_new = self._contracts.version > 1 and self._history.cursor.hash is None
        if is_new and self._is_pruned():
            self._start_from_state(_concerns_daemons)
        return super()._follow()

    def _advance(self) -> None:
        try:
            super()._advance()
        except MissingLogsError:
            if self._contracts.version == 1 or self._follower is None or not self._may_skip_logs():
                raise
            self._start_from_state(_concerns_daemons)
            self._drop_follower()

    def _may_skip_logs(self) -> bool:
        """Jobs can be lost by it for good, so it is not for a node that only lags."""
        fold = self._history.fold
        starting = self._thread.ident is None and not self._has_new_baseline
        undone = (fold.baseline_block or 0) < (self.ledger.baseline_block or 0)
        return (starting or undone) and (not fold.nodes or self._is_pruned())

    def _is_pruned(self) -> bool:
        """Whether the first registration is gone. That spares a scan of all that is."""
        connection, contracts = self._connection, self._contracts
        head = connection.head().number
        found = state.members(contracts, head)
        if not (first := next((e["entry"] for e in found if e["account"]["registered"]), None)):
            return False
        blocks = blocks_recorded(
            connection, first["registered_block"], first["registered_at"], head
        )

        def read() -> None:
            with contextlib.suppress(RpcRefusedError):
                if connection.logs([contracts.registry], blocks[0], blocks[-1]):
                    return
            raise missing_logs(connection, "the first registration did not come")

        try:
            read_patiently(connection, read, OPTIONAL_TRIES)
        except MissingLogsError:
            return True
        return False

    def _check_unread(self, jobs: list[Outline], at: BlockHeader) -> None:
        unsettled = [job for job in jobs if job.status is not JobStatus.SETTLED]
        for job in (each for each in unsettled if each.event_count):
            party = self._contracts.read("party", job.id, self._account, block=at.number)
            if party["bond"] or party["standing"] == _APPLIED:
                evidence = f"this node has a part in job {job.id}, and not all its events came"
                raise missing_logs(self._connection, evidence)
        _log.warning(
            "%s has pruned old logs, so this node starts from the contracts' state at block %d. "
            "What it reports as earned or slashed leaves out the jobs that it could not read.",
            *(self._connection.origin, at.number),
        )
        if unsettled:
            _log.warning(
                "It cannot read the unsettled jobs %s, and takes no part in them. A validator sits "
                "on no panels while one is under way. To read them, delete the folder `chain` in "
                "the node's home, and start once with an RPC node that has all logs.",
                ", ".join(str(job.id) for job in unsettled),
            )

    def _note_baseline(self, at: BlockHeader) -> None:
        self._has_new_baseline = True


def _concerns_daemons(job: Outline, at: BlockHeader) -> bool:
    return job.status is not JobStatus.SETTLED or is_recalled(job, at)
