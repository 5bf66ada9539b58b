"""A job's closed rounds, with their metrics, and the choice of one of them."""

import contextlib
import logging
import threading
from dataclasses import replace
from numbers import Integral

from tdml.core import Digest, FormatError, MissingBlobError, TdmlError
from tdml.judging.report import Report
from tdml.protocol.settlement import discredited
from tdml.protocol.state import AttemptState, JobState
from tdml.protocol.summary.modes import job_mode
from tdml.receipts.privacy import PrivacySpent, last_updates, privacy_spent
from tdml.receipts.receipt import attempts_behind, good_rounds
from tdml.rpc.errors import RefusedError
from tdml_client.following.downloads import RETRY_SECONDS, Downloads
from tdml_client.following.metrics import Metrics
from tdml_client.following.round_choice import best_of, check_choice, metric_named_by
from tdml_client.results import Round, describe_round

_log = logging.getLogger("tdml")


class History:
    """Each round's metrics are computed once, whichever thread asks first."""

    def __init__(self, downloads: Downloads, metrics: Metrics | None, keep: str | None) -> None:
        self._downloads, self._metrics, self._keep = downloads, metrics, keep
        self._rounds: list[Round] = []
        self._late_seen = 0
        self._reports: dict[Digest, Report] = {}
        self._values: dict[Digest, dict[str, float]] = {}
        self._tried: set[Digest] = set()
        self._on_disk: Digest | None = None
        self._patient = True
        self._lock = threading.RLock()

    def closed(self, job: JobState) -> list[Round]:
        """Every closed attempt, without metrics."""
        closed, at_hand = [each for each in job.history if each.outcome], True

        def report_on(work: AttemptState) -> Report | None:
            nonlocal at_hand
            digest = work.outcome.report if work.outcome else ""
            if digest and digest not in self._reports and at_hand:
                if report := self._downloads.report_if_at_hand(digest):
                    self._reports[digest] = report
                at_hand = report is not None  # or a validator that is down costs a wait a round
            return self._reports.get(digest)

        with self._lock:
            rounds = self._rounds
            if news := {work.opened for work in job.late_history[self._late_seen :]}:
                stale = (place for place, each in enumerate(closed) if each.opened in news)
                del rounds[next(stale, len(rounds)) :]
            self._late_seen = len(job.late_history)
            for attempt in closed[len(rounds) :]:
                report = report_on(attempt)
                late_work = [(work, report_on(work)) for work in job.late_work_of(attempt)]
                recipe = self._downloads.recipe_if_at_hand() if self._reports else None
                before = rounds[-1] if rounds else None
                new = describe_round(attempt, report, before, recipe, late_work, job_mode(job))
                rounds.append(_after_rollbacks(new, rounds, job))
            return [
                replace(each, undone=True) if attempt.undone and not each.rollback else each
                for each, attempt in zip(rounds, closed, strict=False)
            ]

    def standing(self, job: JobState, last: int) -> list[Round]:
        """The rounds up to `last` that advanced and were not undone, without metrics."""
        return [r for r in self.closed(job) if r.advanced and not r.undone and r.number <= last]

    def good(self, job: JobState, last: int) -> list[Round]:
        """Those that stand, with their metrics, and with any report that was out of reach."""
        with self._lock:
            self._rounds = []
            return list(map(self.with_metrics, self.standing(job, last)))

    def privacy(self, job: JobState) -> PrivacySpent | None:
        """That of the whole job, since choosing one round looks at them all."""
        if (asked := self._downloads.spec.recipe.privacy) is None:
            return None
        self.closed(job)
        closed = ((each, each.outcome) for each in attempts_behind(job, None))
        updates = last_updates((a, self._reports.get(o.report)) for a, o in closed if o)
        return privacy_spent(asked, updates, self._downloads.updates(updates.values(), 0))

    def with_metrics(self, round: Round) -> Round:
        """They are NaN while the round's model is out of reach."""
        if self._metrics is None:
            return round
        try:
            values = self._score(self._metrics, round, RETRY_SECONDS * self._patient)
        except TdmlError as error:
            self._patient, values = False, self._metrics.unknown()
            job = self._downloads.job_id
            _log.warning("Job %d: round %d has no metrics for now. %s", job, round.number, error)
        return replace(round, metrics=dict(values))

    def score_ahead(self, job: JobState) -> None:
        """Use a wait to score one round. What fails is left for `with_metrics`."""
        if self._metrics is None:
            return
        rounds = self.standing(job, job.rounds_done)
        if due := next((each for each in rounds if each.digest not in self._tried), None):
            with contextlib.suppress(TdmlError):
                self._score(self._metrics, due, 0)

    def choose(self, job: JobState, given: int | str | None, *, quietly: bool = False) -> int:
        """The number of a good round, or 0 if there is none. None leaves the choice to `keep`."""
        last = good_rounds(job)
        if isinstance(given, Integral) and not isinstance(given, bool):
            return _checked_number(job, int(given))
        if given is not None:
            check_choice("round", given)
        choice = str(given or self._keep or self._downloads.attachment.keep)
        if choice == "last" or (given is None and not last):
            return last
        rounds = self.standing(job, last)
        if (name := metric_named_by(choice)) and (metrics := self._metrics):
            rounds = [
                replace(each, metrics=self._score_to_choose(metrics, each)) for each in rounds
            ]
        if number := best_of(rounds, choice):
            return number
        if not rounds:
            why = "has no good round"
        elif name is None:
            why = "has no validation loss"
        elif self._metrics is None:
            why = "has no metrics here (they never travel: pass them to client.attach)"
        else:
            why = f"has no value of {name!r} among its metrics ({', '.join(rounds[-1].metrics)})"
        text = f"Job {job.id} {why}, so {choice!r} chooses nothing."
        if given is not None:
            raise TdmlError(text)
        if not quietly:
            _log.warning("%s This is the model of its last good round, %d.", text, last)
        return last

    def _score_to_choose(self, metrics: Metrics, round: Round) -> dict[str, float]:
        """A validator that is down raises, as the round may be the best. A lost model cannot be."""
        try:
            return self._score(metrics, round, RETRY_SECONDS)
        except (RefusedError, MissingBlobError, FormatError) as error:
            job = self._downloads.job_id
            _log.warning("Job %d: passing over round %d. %s", job, round.number, error)
            return metrics.unknown()

    def _score(self, metrics: Metrics, round: Round, seconds: float) -> dict[str, float]:
        downloads, model = self._downloads, round.digest
        with self._lock:
            if model not in self._values:
                self._tried.add(model)
                tensors = downloads.tensors(model, seconds=seconds)
                rows, label = downloads.validation_rows(seconds), f"round {round.number}"
                label += f" of job {downloads.job_id}"
                self._values[model] = metrics.compute(downloads.spec, tensors, rows, label)
                if self._on_disk:
                    downloads.drop_model(self._on_disk)
                self._on_disk, self._patient = model, True
            return self._values[model]


def _after_rollbacks(new: Round, earlier: list[Round], job: JobState) -> Round:
    if new.rollback:
        kept = [each for each in earlier if each.advanced and each.number == new.rollback - 1]
        return replace(new, digest=kept[-1].digest if kept else job.terms.model)
    again = new.attempt > 1 and any(r.advanced and r.number == new.number for r in earlier)
    return replace(new, redone=again)


def _checked_number(job: JobState, number: int) -> int:
    last, fallen = good_rounds(job), discredited(job)
    if 0 < number <= last:
        return number
    choices = f"Choose from 1 to {last}." if last else "It has no good round."
    if fallen and last < number <= job.rounds_done:
        raise TdmlError(
            f"The aggregate of round {fallen.round} of job {job.id} fell on appeal, and the model "
            f"of round {number} holds it. {choices}"
        )
    yet = " yet" * (job.running and 0 < number <= job.terms.rounds)
    raise TdmlError(f"Job {job.id} has no model of round {number}{yet}. {choices}")
