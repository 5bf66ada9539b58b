"""Cutting a run of rows or steps into consecutive pieces."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Partition:
    total: int
    count: int
    size: int | None
    """That of each piece but the last, which takes the rest. None makes them alike, within one."""

    @staticmethod
    def even(total: int, count: int) -> "Partition":
        return Partition(total, count, None)

    def __getitem__(self, piece: int) -> range:
        return range(self._start(piece), self._start(piece + 1))

    @property
    def sizes(self) -> set[int]:
        """Every size that a piece has."""
        return {len(self[0]), len(self[self.count - 1])}

    def _start(self, piece: int) -> int:
        if self.size is None:
            return piece * self.total // self.count
        return min(piece * self.size, self.total)
