"""What has been read of a deployment, folded: it can be saved, loaded, and taken back a block.

Logs are the truth. A snapshot of the state only saves folding them again. The one that is saved
lies further back than reorgs go, so it also serves after one that came while the process was down.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import msgspec

from tdml.chain.connection import Log
from tdml.chain.disk.log_store import LogStore, Snapshot
from tdml.chain.disk.snapshots import code_digest, pieces_of, restore
from tdml.chain.ledger import Ledger
from tdml.chain.reading.trail import Cursor, Trail
from tdml.core import FormatError

UNDO_BLOCKS = 256
"""A deeper reorg may have to fold the saved logs again from the first."""
SNAPSHOT_LOGS = 64
_SNAPSHOT_SECONDS = 60.0

_log = logging.getLogger(__name__)


class Fold(Protocol):
    @property
    def ledgers(self) -> Sequence[Ledger]:
        """Together they hold all of its state."""

    def apply(self, log: Log) -> object: ...

    def copy(self) -> Self: ...


F = TypeVar("F", bound=Fold)


class _Copy(NamedTuple):
    """The state just after the logs of `block`. Nothing is ever applied to it."""

    block: int
    fold: Any


class History(Generic[F]):
    """`fold` holds every log up to `cursor`. One thread changes it, and any may call `save`.

    Processes that share a file each fold for themselves. One adds to the file only where that
    continues what the file holds, so it never mixes branches or leaves a gap.
    """

    fold: F
    trail: Trail
    _copies: list[_Copy]
    """Oldest first. The first lies deeper than reorgs go, and is the one that is saved."""
    _recent: deque[Log]
    """The logs after the first copy."""
    _since_copy: int
    _saved: Cursor
    """Up to here the file had this branch's logs, and `_unsaved` has the rest."""
    _unsaved: list[tuple[Log, object]]
    _written: Cursor
    """Where the file ended when this process last read or wrote it."""
    _snapshot: Snapshot | None
    _pieces: dict[str, object]
    """Those of `_snapshot`."""

    def __init__(self, store: LogStore, new_fold: Callable[[], F], first_block: int = 0) -> None:
        self.store = store
        self._new_fold = new_fold
        self._origin = Cursor(first_block - 1)
        self._lock = threading.RLock()
        self._snapshot_after = 0.0
        self._load(math.inf)

    @property
    def cursor(self) -> Cursor:
        return self.trail.last

    @property
    def snapshot_due(self) -> bool:
        """A running job is written whole with each snapshot, so those are saved sparingly."""
        return time.monotonic() >= self._snapshot_after

    def extend(self, logs: Sequence[Log], cursor: Cursor) -> None:
        """Take in whole blocks: all, or if a log cannot be applied none, as after a `rewind`."""
        with self._lock:
            try:
                applied = self._apply(logs, cursor.block)
            except BaseException:
                self._undo(self.cursor.block)
                raise
            self._unsaved += zip(logs, applied, strict=True)
            self.trail.add(logs, cursor)

    def insert(self, logs: Iterable[Log]) -> None:
        """Add logs to blocks that were read already. `fold` is a new object, folded afresh."""
        with self._lock:
            self.save(snapshot=False)
            with self.store.transaction(writing=True):
                merged = [*self.store.logs(-1, self.cursor.block), *logs]
                merged.sort(key=lambda log: (log.block, log.index))
                fold = self._new_fold()
                self.store.append(-1, [(log, fold.apply(log)) for log in merged], list(self.trail))
            self._load(math.inf)

    def rewind(self, block: int) -> None:
        """Go back to `block` or before. If that loses a log, `fold` is a new object."""
        with self._lock:
            self.trail.cut(block)
            block = self.cursor.block
            self._saved = min(self._saved, self.cursor, key=lambda cursor: cursor.block)
            while self._unsaved and self._unsaved[-1][0].block > block:
                self._unsaved.pop()
            if (self._recent[-1] if self._recent else self._copies[0]).block > block:
                self._undo(block)

    def save(self, *, snapshot: bool = True) -> None:
        """After a `StorageError` the next call makes up for this one."""
        with self._lock:
            base = self._copies[0]
            moved = self._unsaved or not self._saved == self._written == self.cursor
            snapshot = snapshot and bool(self.store.path) and base.block >= 0
            snapshot = snapshot and self._label(base) != self._snapshot
            if not (moved or snapshot):
                return
            with self.store.transaction(writing=True):
                if not self._continues(self.store.trail()):
                    return
                self.store.append(self._saved.block, self._unsaved, list(self.trail))
                pieces = self._save_snapshot(base) if snapshot else {}
            self._saved = self._written = self.cursor
            self._unsaved = []
            if snapshot:
                self._snapshot, self._pieces = self._label(base), pieces
                self._snapshot_after = time.monotonic() + _SNAPSHOT_SECONDS

    def _continues(self, trail: list[Cursor] | None) -> bool:
        """Equal hashes mean equal logs before them. A process that is behind leaves the file be."""
        if trail is None or self._saved not in (self._origin, *trail):
            return False
        return not trail or trail[-1] == self._written or trail[-1].block < self.cursor.block

    def _undo(self, block: int) -> None:
        if self._copies[0].block > block:
            self.save(snapshot=False)
            self._load(block)
            return
        self._copies = [each for each in self._copies if each.block <= block]
        start, recent = self._copies[-1], self._recent
        self._recent = deque(log for log in recent if log.block <= start.block)
        self.fold, self._since_copy = start.fold.copy(), 0
        self._apply([log for log in recent if start.block < log.block <= block], block)

    def _apply(self, logs: Iterable[Log], last_block: int) -> list[object]:
        applied, deep = [], last_block - UNDO_BLOCKS
        for log in logs:
            if log.block > deep and self._recent and log.block > self._recent[-1].block:
                self._copy_if_due()
            applied.append(self.fold.apply(log))
            self._recent.append(log)
            self._since_copy += 1
        self._copy_if_due()
        while len(self._copies) > 1 and self._copies[1].block <= deep:
            del self._copies[0]
        while self._recent and self._recent[0].block <= self._copies[0].block:
            self._recent.popleft()
        return applied

    def _copy_if_due(self) -> None:
        if self._since_copy >= SNAPSHOT_LOGS:
            self._copies.append(_Copy(self._recent[-1].block, self.fold.copy()))
            self._since_copy = 0

    def _load(self, last_block: float) -> None:
        try:
            self._read(last_block)
        except FormatError as error:
            self.store.rebuild(error)
            self._read(last_block)

    def _read(self, last_block: float) -> None:
        with self.store.transaction():
            self.store.check()
            self.trail = Trail(self._origin, self.store.trail() or ())
            self._written = self.cursor
            self.trail.cut(int(min(last_block, self.cursor.block)))
            self._saved = self.cursor
            self._unsaved = []
            base = self._load_snapshot()
            self.fold = base.fold.copy()
            self._copies, self._since_copy = [base], 0
            self._recent = deque()
            self._apply(self.store.logs(base.block, self.cursor.block), self.cursor.block)

    def _load_snapshot(self) -> _Copy:
        self._snapshot, self._pieces = None, {}
        if (saved := self.store.snapshot()) and saved.block <= self.cursor.block:
            base = _Copy(saved.block, self._new_fold())
            try:
                if saved == self._label(base):
                    restore(base.fold.ledgers, self.store.pieces(saved))
                    self._snapshot, self._pieces = saved, pieces_of(base.fold.ledgers)
                    return base
            except (KeyError, msgspec.DecodeError):
                _log.warning("The snapshot in %s is damaged. Its logs are used.", self.store.path)
        return _Copy(-1, self._new_fold())

    def _save_snapshot(self, base: _Copy) -> dict[str, object]:
        pieces = pieces_of(base.fold.ledgers)
        kept = self._pieces if self.store.snapshot() == self._snapshot else {}
        changed = {
            name: msgspec.json.encode(piece)
            for name, piece in pieces.items()
            if name not in kept or kept[name] is not piece
        }
        self.store.save_snapshot(self._label(base), changed, anew=not kept)
        return pieces

    def _label(self, base: _Copy) -> Snapshot:
        return Snapshot(base.block, code_digest(type(base.fold).__module__.rpartition(".")[0]))
