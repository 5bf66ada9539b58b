"""When a follower next asks the chain: at an announced block, or after the pause that is due."""

import threading
import time
from collections.abc import Callable, Sequence

from tdml.chain.connection import BlockHeader, Log
from tdml.chain.jsonrpc.subscription import HeadSubscription
from tdml.chain.timing.pacing import Pacer

_CHECK_SECONDS = 2.0
_LEAST_RETRY_SECONDS = 0.5


class PollSchedule:
    """While `attentive` says so, or a block is expected, each block is read. Otherwise few are.

    Providers charge for announcements too, so an idle follower listens only where money is play.
    """

    def __init__(self, subscription: HeadSubscription, pacer: Pacer) -> None:
        self.attentive: Callable[[], bool] = lambda: True
        self.head: BlockHeader | None = None
        """That of the last poll."""
        self._subscription, self._pacer = subscription, pacer
        self._announced: BlockHeader | None = None
        self._due_block = self._expected_block = 0
        self.poll_began = self._polled = 0.0
        self._hurried = self._requested = self._closed = False
        self._woken = threading.Event()

    @property
    def retry_seconds(self) -> float:
        """The longest pause after a poll that failed."""
        if self._is_free():
            return _LEAST_RETRY_SECONDS
        pacer = self._pacer
        seconds = pacer.retry_seconds if self.attentive() else pacer.idle_seconds
        return max(_LEAST_RETRY_SECONDS, seconds)

    def expect(self, block: int) -> None:
        if block > self._expected_block:
            self._expected_block, self._hurried = block, True
            self.wake()

    def request_poll(self) -> None:
        self._requested = True
        self.wake()

    def wake(self) -> None:
        """Have `wait` work its pause out again. Any thread may call it."""
        self._woken.set()
        self._subscription.notify()

    def close(self) -> None:
        self._closed = True
        self._pacer.close()
        self.wake()

    def begin_poll(self) -> bool:
        """Whether someone waits for this poll, whatever it finds."""
        requested, self._requested = self._requested, False
        self.poll_began = time.monotonic()
        return requested

    def note_poll(self, head: BlockHeader, logs: Sequence[Log] | None) -> None:
        """`logs` is None after a reorg."""
        due_block = self._subscription.due(head, logs or ())
        self._due_block = 0 if logs is None else max(self._due_block, due_block)
        self._polled, self.head = time.monotonic(), head

    def wait(self, read_block: int, deadline: float) -> tuple[bool, BlockHeader | None]:
        """Whether a poll became due before `deadline`, and the head if that was announced."""
        while not self._closed:
            self._woken.clear()
            awaited = self._expected_block > read_block
            urgent = awaited or self.attentive() or self._is_free()
            due = self._polled + self._pause_seconds(awaited, urgent)
            seconds = max(0.0, min(due, deadline) - time.monotonic())
            if not (urgent or self._pacer.play_money):
                self._woken.wait(seconds)
            elif self._await_announcement(seconds) is not self._announced:
                return True, self._take_announcement(read_block)
            if time.monotonic() >= due:
                self._hurried = False
                return True, None
            if time.monotonic() >= deadline:
                break
        return False, None

    def _await_announcement(self, seconds: float) -> BlockHeader | None:
        return self._subscription.wait(self._announced, seconds, self._woken.is_set)

    def _take_announcement(self, read_block: int) -> BlockHeader | None:
        if not self._pacer.play_money:
            time.sleep(max(0.0, self._polled + self._pacer.least_seconds - time.monotonic()))
        self._hurried = False
        head = self._announced = self._subscription.latest
        return head if head and head.number >= max(read_block + 1, self._expected_block) else None

    def _pause_seconds(self, awaited: bool, urgent: bool) -> float:
        pacer, subscription = self._pacer, self._subscription
        live = (latest := subscription.latest) is not None and latest.number >= self._due_block
        if self._requested:
            return pacer.least_seconds
        if awaited and self._hurried:
            soon = live and subscription.announces_every_block
            return pacer.least_seconds if soon or not pacer.play_money else 0.0
        if not urgent:
            return pacer.idle_seconds
        if live and not awaited:
            return max(_CHECK_SECONDS, 0 if pacer.play_money else 2 * pacer.block_time.seconds)
        return pacer.least_seconds if self._is_free() else pacer.attentive_seconds

    def _is_free(self) -> bool:
        """Whether this is a local chain, where a quick answer matters and calls cost nothing."""
        return self._pacer.play_money and self._subscription.has_worked
