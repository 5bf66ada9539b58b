"""Learns how many blocks a provider lets one `eth_getLogs` cover."""

import re
import sys

_UNLIMITED = sys.maxsize
_FIRST_PROBE_AFTER = 8
_SUGGESTED = re.compile(r"\[(0x[0-9a-f]+), ?(0x[0-9a-f]+)\]", re.IGNORECASE)
_STATED = re.compile(
    r"(?:limited to|up to|max(?:imum)?|over|more than|limit)\D{0,25}?(\d[\d,]*)(k?)\b(?! results)",
    re.IGNORECASE,
)


class LogRange:
    """Bisects between the widest range that was served and the narrowest that was refused.

    A refusal may be of one crowded stretch, so a wider range is tried again, ever more rarely.
    """

    def __init__(self) -> None:
        self.blocks = _UNLIMITED
        """How many to ask for next."""
        self._served, self._refused = 0, _UNLIMITED
        self._successes, self._probe_after = 0, _FIRST_PROBE_AFTER

    def note_refusal(self, blocks: int, reason: str) -> bool:
        """Whether a narrower range is left to try."""
        if re.search("prun", reason, re.IGNORECASE):
            return False
        if blocks == 1:  # so the range was not the cause
            self.blocks, self._served, self._refused = _UNLIMITED, 0, _UNLIMITED
            return False
        if blocks <= self._served:
            self._served, self._probe_after = 0, _FIRST_PROBE_AFTER
        stated = _stated_blocks(reason)
        if self._served <= stated < blocks and stated:
            self.blocks, self._refused = stated, stated + 1
        elif blocks == self._refused - 1 and not self._served and stated == blocks:
            self.blocks, self._refused = blocks - 1, blocks  # Its limit counts one end only.
        else:
            self._refused = blocks
            self.blocks = self._between()
        self._successes = 0
        return True

    def note_success(self, blocks: int) -> None:
        self._served = max(self._served, blocks)
        if blocks < self.blocks:
            return
        if blocks >= self._refused:  # The limit has gone.
            self._refused, self._probe_after = _UNLIMITED, _FIRST_PROBE_AFTER
        self._successes += 1
        self.blocks = 2 * blocks if self._refused == _UNLIMITED else self._between()
        if self.blocks == blocks and self._successes >= self._probe_after:
            self.blocks, self._probe_after = self._refused, 8 * self._probe_after

    def _between(self) -> int:
        near_enough = self._served and self._refused - self._served <= self._served // 8 + 1
        return self._served if near_enough else max(1, (self._served + self._refused) // 2)


def _stated_blocks(reason: str) -> int:
    if found := _SUGGESTED.search(reason):
        return max(0, int(found[2], 16) - int(found[1], 16) + 1)
    if re.search("range|blocks", reason, re.IGNORECASE) and (found := _STATED.search(reason)):
        return int(found[1].replace(",", "")) * (1000 if found[2] else 1)
    return 0
