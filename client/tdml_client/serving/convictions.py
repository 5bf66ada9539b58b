"""Telling the owner which requests a convicted seat had answered."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tdml.serving.answers import Replica
from tdml.wallet import Address
from tdml_client.serving.answer_log import AnswerLog

_log = logging.getLogger("tdml")


@dataclass(frozen=True)
class Conviction:
    """A trainer of the service that was found to cheat. Trust none of its answers."""

    seat: Address
    requests: tuple[str, ...] = field(repr=False)
    """The ids of the requests that it answered, oldest first."""
    wrong_requests: tuple[str, ...]
    """Those in the batch whose answer a replay showed to be wrong."""
    complete: bool
    """False if `requests` lacks some, because the record had grown too long or the disk failed."""


class Convictions:
    """For one thread, though any may read `found`."""

    def __init__(self, job: int, folder: Path) -> None:
        self._job, self._folder = job, folder
        self._logs: dict[tuple[Address, ...], AnswerLog] = {}
        self.found: tuple[Conviction, ...] = ()

    def log_of(self, replica: Replica) -> AnswerLog:
        name = f"job-{self._job}-answers-{len(self._logs)}.jsonl"
        return self._logs.setdefault(replica.trainers, AnswerLog(self._folder / name))

    def note(self, wrong_batches: Mapping[Address, int | None]) -> None:
        """Call it once those seats' links are closed. One that had no link is passed over."""
        for seat, number in wrong_batches.items():
            if any(each.seat == seat for each in self.found):
                continue
            if read := [log.read() for trainers, log in self._logs.items() if seat in trainers]:
                entries = sorted(entry for some, _ in read for entry in some)
                requests = tuple(dict.fromkeys(each for _, ids in entries for each in ids))
                wrong = next((ids for batch, ids in entries if batch == number), ())
                self._add(Conviction(seat, requests, wrong, all(whole for _, whole in read)))

    def _add(self, conviction: Conviction) -> None:
        self.found += (conviction,)
        _log.warning(
            "Job %d: %s was convicted. It had answered %s%d request(s), which `convictions` lists.",
            self._job,
            conviction.seat,
            "" if conviction.complete else "at least ",
            len(conviction.requests),
        )
