"""The bar that shows a job's steps and the time left, in a terminal or a notebook."""

import importlib
import logging
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from rich import progress_bar
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from tdml.protocol.state import AttemptState, JobState, JobStatus

if TYPE_CHECKING:
    from tdml.training.recipe import Recipe
    from tdml_client.following.downloads import Downloads

_POLL_SECONDS = 1.0
_BAR_COLUMNS = 20
_PHASES = {JobStatus.POSTED: "posted", JobStatus.JUDGING: "judging", JobStatus.ENDED: "settling"}

_log = logging.getLogger("tdml")
_terminal = threading.Lock()
"""Two bars would overwrite each other."""


@dataclass(frozen=True)
class Position:
    done: int
    total: int
    unit: str
    seconds_left: float | None


def position_of(job: JobState, recipe: "Recipe | None", reported: int, now: float) -> Position:
    """`reported` are the open attempt's steps. Without the recipe, rounds are counted instead."""
    closed, total, unit = job.rounds_done, job.terms.rounds, "rounds"
    due = 1
    if recipe:
        closed = recipe.steps_in(closed).stop if closed else 0
        total, unit = recipe.total_steps, "steps"
        due = len(recipe.steps_in(job.current.round)) if job.current else 0
    within = 0
    if recipe and job.current:
        within = due if job.current.sealed else max(0, min(reported, due))
    left = None
    last = job.completion_of(job.rounds_done)
    if job.running and last and last.outcome:  # closed rounds also tell what judging takes
        ended = last.outcome.at.timestamp
        pace = (ended - job.history[0].opened.timestamp) / closed
        # A round that overruns must not eat into the time of those after it.
        left = pace * (total - closed) - min(max(now - ended, 0), pace * due)
    elif job.current and within:
        left = max(now - job.current.opened.timestamp, 0) / within * (total - within)
    return Position(closed + within, total, unit, left)


class ProgressBar:
    """It never waits for the validator, and if it cannot be drawn it gives up without a word."""

    def __init__(self, downloads: "Downloads", now: Callable[[], float], wanted: bool) -> None:
        self._downloads, self._now = downloads, now
        self._console = console = Console(file=sys.stderr, markup=False, highlight=False)
        self._wanted = wanted and (console.is_jupyter or console.is_interactive)
        self._live: Live | None = None
        self._cell: Any = None
        self._drawing = threading.RLock()
        self._recipe: Recipe | None = None
        self._reported: dict[tuple[int, int], int] = {}
        self._next_poll = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

    def show(self, job: JobState) -> None:
        if not self._wanted:
            return
        try:
            if time.monotonic() >= self._next_poll:
                self._next_poll = float("inf")
                threading.Thread(target=self._poll, args=[job.current], daemon=True).start()
            with self._drawing:
                self._draw(self._line(job))
        except Exception:
            self._wanted = False
            self.hide()
            _log.debug("Cannot draw the progress bar.", exc_info=True)

    def hide(self) -> None:
        """Clear the terminal's line until the next `show`. A notebook's bar has its own place."""
        with self._drawing:
            if live := self._live:
                self._live = None
                _log.filters = [each for each in _log.filters if each is not self]
                _terminal.release()
                try:
                    live.stop()
                except (OSError, ValueError):  # the terminal has gone
                    self._wanted = False

    def filter(self, record: logging.LogRecord) -> bool:
        """As a filter of the log, it makes way for each message."""
        self.hide()
        return True

    def _poll(self, attempt: AttemptState | None) -> None:
        try:
            self._recipe = self._downloads.recipe_if_at_hand()
            if attempt and self._recipe and (steps := self._downloads.steps_if_at_hand(attempt)):
                self._reported = {(attempt.round, attempt.attempt): steps}
        except Exception:  # such as the client being closed meanwhile
            _log.debug("Cannot read the job's progress.", exc_info=True)
        self._next_poll = time.monotonic() + _POLL_SECONDS

    def _line(self, job: JobState) -> Table:
        at = position_of(job, self._recipe, self._reported.get(job.next_attempt, 0), self._now())
        words = [f"{at.done:,}/{at.total:,} {at.unit}"]
        if at.seconds_left is not None:
            words.append(f"{timedelta(seconds=round(at.seconds_left))} left")
        last = job.completion_of(job.rounds_done)
        if last and last.outcome and last.outcome.loss is not None:
            words.append(f"loss {last.outcome.loss:.4g}")
        words += [_PHASES.get(job.status, "hiring" * (not job.attempts and job.running))]
        words += [f"{len(job.open_late)} late"] * bool(job.open_late)
        number = min(job.rounds_done + job.running, job.terms.rounds)
        title = Text(f"Job {job.id} round {number}/{job.terms.rounds}", "bold")
        figures = Text(", ".join(filter(None, words)))
        width = max(1, min(_BAR_COLUMNS, self._console.width - len(title) - len(figures) - 2))
        line = Table.grid(*(Column(no_wrap=True) for _ in range(3)), padding=(0, 1))
        line.add_row(title, progress_bar.ProgressBar(at.total, at.done, width=width), figures)
        return line

    def _draw(self, line: Table) -> None:
        if self._console.is_jupyter:  # rich's `Live` would need ipywidgets there
            if self._cell is None:
                display = importlib.import_module("IPython.display").display
                self._cell = display(line, display_id=True)
            else:
                self._cell.update(line)
        elif self._live:
            self._live.update(line, refresh=True)
        elif _terminal.acquire(blocking=False):
            self._live = Live(
                line,
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            _log.addFilter(self)
            self._live.start(refresh=True)
