"""A job's deadlines, from an estimate of its work where the client gives none."""

import math
from dataclasses import dataclass

from tdml.protocol.metadata import Workloads
from tdml.protocol.terms import Terms
from tdml.scheduling.admission import DAY_SECONDS
from tdml.scheduling.timing import (
    LONGEST_WORK_SECONDS,
    deadline_for,
    generous,
    round_seconds,
    seconds_for,
)

_LEAST_ROUND_SECONDS = 300
_APPEAL_SECONDS, _DEV_APPEAL_SECONDS = 3600, 15
_MAX_PROBE_ROUNDS = 64
_LONGEST_HIRING, _LONGEST_WINDOW = (days * DAY_SECONDS for days in (5, 14))
MARGIN = 2
"""Nodes work out their needs again from the listings, which may have changed by then."""


@dataclass(frozen=True)
class Times:
    """Estimates, in seconds."""

    setup: float
    round: float
    judging: float
    hearing: float

    @classmethod
    def of(cls, work: Workloads, terms: Terms, trainer: float, validator: float) -> "Times":
        """At those speeds, in GFLOP/s."""
        return cls(
            round_seconds(work.setup, terms, trainer),
            round_seconds(work.trainers, terms, trainer) + seconds_for(work.server),
            seconds_for(work.validator, validator),
            seconds_for(work.hearing, validator),
        )


def default_round_timeout(times: Times, pipelines: int) -> int:
    """The first round also fetches the rows, and the deadline for judging follows from this."""
    turns = 4 + pipelines
    seconds = generous(max(times.setup + times.round, times.judging / turns))
    return math.ceil(min(_LEAST_ROUND_SECONDS + seconds, LONGEST_WORK_SECONDS / turns))


def default_hire_timeout(round_timeout: float, probe_rounds: float) -> int:
    """A trainer runs its probe, and then the validator does."""
    seconds = round_timeout * min(max(1, 2 * probe_rounds), _MAX_PROBE_ROUNDS)
    return math.ceil(min(max(seconds, 60), max(_LONGEST_HIRING, round_timeout)))


def service_hire_timeout(times: Times) -> int:
    """A replica and then the validator run the probe, and the replica loads the model."""
    return math.ceil(min(_LEAST_ROUND_SECONDS + generous(2 * times.setup), _LONGEST_HIRING))


def default_appeal_window(times: Times, rounds: int, pipelines: int, *, dev: bool) -> int:
    """With time for the client to replay the whole job twice over."""
    replay = rounds * (pipelines * times.round + times.judging)
    return appeal_window_for(replay, dev=dev)


def appeal_window_for(replay: float, *, dev: bool) -> int:
    return int(min((_DEV_APPEAL_SECONDS if dev else _APPEAL_SECONDS) + 2 * replay, _LONGEST_WINDOW))


def hearing_timeout(hearing_seconds: float) -> int:
    return deadline_for(MARGIN * hearing_seconds)
