"""The servers' log: which gradient became which version. It is what makes a round repeatable.

An entry has one number for each trainer, which says what became of the oldest gradient that the
trainer had waiting. If it was applied, that is the version it was computed on.
"""

from collections.abc import Mapping, Sequence

from tdml.modes.parameter_server.config import ParameterServerConfig

UNTOUCHED, DROPPED, LOST = -1, -2, -3
"""`LOST` marks a gradient that the leader applied and this replica never had."""

Entry = list[int]


def next_entry(
    config: ParameterServerConfig, version: int, waiting: Mapping[int, int], live: int
) -> Entry | None:
    """The leader's decision, given the basis of each trainer's oldest gradient, if one is due."""
    limit = 0 if config.synchronous else config.max_staleness
    oldest = 0 if limit is None else max(0, version - limit)
    late = {rank: DROPPED for rank, basis in waiting.items() if not oldest <= basis <= version}
    quorum = max(1, min(config.trainers - config.backup_workers, live)) if config.synchronous else 1
    if not late and len(waiting) < quorum:
        return None
    chosen = late or dict(sorted(waiting.items())[: None if config.synchronous else 1])
    return [chosen.get(trainer, UNTOUCHED) for trainer in range(config.trainers)]


def advances(entry: Entry) -> bool:
    return any(mark >= 0 or mark == LOST for mark in entry)


def contributors(log: Sequence[Entry]) -> set[int]:
    return {trainer for entry in log for trainer, mark in enumerate(entry) if mark >= 0}
