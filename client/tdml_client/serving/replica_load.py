"""What the gateway has seen of one replica: its load, its speed and its failures."""

from dataclasses import dataclass

from tdml_client.serving.backend import Backend

FAILURES_TO_GIVE_UP = 4

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.05, 2.0
_SLOW_PAUSE_FACTOR, _MAX_SLOW_PAUSE_SECONDS = 10, 5.0
_SMOOTHING = 0.2
_MAX_GATHERING_SECONDS = 0.005


@dataclass(eq=False)
class ReplicaLoad:
    """Times are on the event loop's clock."""

    backend: Backend
    batches: int = 0
    rows: int = 0
    overdue: int = 0
    """How many of its batches in flight have taken far longer than is usual."""
    last_sent: float = 0.0
    failures: int = 0
    """Since its last answer."""
    paused_until: float = 0.0
    out_of_quota_until: float = 0.0
    avoided_until: float = 0.0
    """Until then it is used only if no other can be."""
    gathering_until: float = 0.0
    gathering_rows: int = 0
    usual_seconds: float = 0.0
    usual_rows: float = 0.0

    @property
    def max_batches(self) -> int:
        return self.backend.stages + 1

    @property
    def usable_from(self) -> float:
        return max(self.paused_until, self.out_of_quota_until)

    def is_slow(self, now: float) -> bool:
        return self.overdue > 0 or now < self.avoided_until

    def is_down(self, now: float) -> bool:
        """When its pause ends, one more batch finds out whether it is back."""
        return self.failures >= FAILURES_TO_GIVE_UP and now < self.paused_until

    def least_rows(self, now: float) -> int:
        """The smallest batch that is worth sending it now."""
        return self.gathering_rows if now < self.gathering_until else 1

    def gather(self, rows: int, batch_seconds: float, now: float) -> None:
        """Busy callers ask again as soon as they are answered, but one after another. Without a
        moment's wait, the first would get a batch to itself, and the rest would wait behind it."""
        self.gathering_rows = rows
        self.gathering_until = now + min(batch_seconds / 2, _MAX_GATHERING_SECONDS)

    def expected_seconds(self, rows: int) -> float | None:
        """It errs high: more rows are taken to cost in proportion, and fewer to cost no less."""
        return self.usual_seconds * max(1, rows / self.usual_rows) if self.usual_rows else None

    def note_answer(self, rows: int, seconds: float) -> None:
        weight = _SMOOTHING if self.usual_rows else 1.0
        self.usual_seconds += weight * (seconds - self.usual_seconds)
        self.usual_rows += weight * (rows - self.usual_rows)
        self.failures = 0

    def note_overtaken(self, seconds: float, now: float) -> None:
        """Another replica answered its overdue batch first."""
        self.avoided_until = now + min(_SLOW_PAUSE_FACTOR * seconds, _MAX_SLOW_PAUSE_SECONDS)

    def note_failure(self, now: float) -> None:
        pause = _FIRST_PAUSE_SECONDS * 2 ** min(self.failures, 10)
        self.paused_until = now + min(pause, _MAX_PAUSE_SECONDS)
        self.failures += 1
