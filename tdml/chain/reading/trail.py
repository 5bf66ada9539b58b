"""The block hashes by which a reader finds where its branch left the chain."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from operator import attrgetter

from tdml.chain.connection import Log
from tdml.core import Record

_DENSE = 64
_MAX_THINNED = 128
_OVERSHOOT = 4


class Cursor(Record, frozen=True):
    """The last block that was read. Without a hash, it is taken on trust."""

    block: int
    hash: str | None = None


class Trail:
    """Cursors of one branch, oldest first. `origin` is the block before the first to read.

    The newest are all kept. Older ones are thinned, so that a few hundred reach back over any
    history, and a reorg reads again at most a quarter more blocks than it replaced.
    """

    def __init__(self, origin: Cursor, cursors: Iterable[Cursor] = ()) -> None:
        self.origin = origin
        self._cursors = list(cursors)

    def __iter__(self) -> Iterator[Cursor]:
        return iter(self._cursors)

    @property
    def last(self) -> Cursor:
        return self._cursors[-1] if self._cursors else self.origin

    def copy(self) -> "Trail":
        return Trail(self.origin, self._cursors)

    def add(self, logs: Iterable[Log], cursor: Cursor) -> None:
        """The logs' own blocks count too, so that no fork point lies before a log that stands."""
        blocks = {log.block: log.block_hash for log in logs} | {cursor.block: cursor.hash}
        known = self.last.block
        self._cursors += [Cursor(*each) for each in sorted(blocks.items()) if each[0] > known]
        if len(self._cursors) > _DENSE + _MAX_THINNED:
            self._thin()

    def at(self, block: int) -> Cursor:
        """The newest cursor that is not beyond `block`."""
        count = self._count(block)
        return self._cursors[count - 1] if count else self.origin

    def cut(self, block: int) -> None:
        """Forget the cursors beyond `block`."""
        del self._cursors[self._count(block) :]

    def fork_point(self, is_canonical: Callable[[Cursor], bool]) -> Cursor:
        """The newest cursor that is still on the chain. Recent ones are asked about first."""
        newest_first, lost, depth = self._cursors[::-1], 0, 0
        while depth < len(newest_first) and not is_canonical(newest_first[depth]):
            lost, depth = depth + 1, 2 * depth + 1
        depth = bisect_left(
            newest_first, True, lost, min(depth, len(newest_first)), key=is_canonical
        )
        return newest_first[depth] if depth < len(newest_first) else self.origin

    def _count(self, block: int) -> int:
        return bisect_right(self._cursors, block, key=attrgetter("block"))

    def _thin(self) -> None:
        (first, *old), last = self._cursors[: 1 - _DENSE], self.last.block
        kept = [first]
        for cursor, newer in pairwise(old):
            if (newer.block - kept[-1].block) * _OVERSHOOT > last - newer.block:
                kept.append(cursor)
        self._cursors[:-_DENSE] = kept
