"""The epsilon that a job has spent, as its members' commitments bind it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from tdml.core import Digest, FormatError, Record, decode, digest_of
from tdml.judging.report import Report
from tdml.privacy.plan import Privacy
from tdml.protocol.state import AttemptState
from tdml.training.updates import Update
from tdml.wallet import Address

Reports = Iterable[tuple[AttemptState, Report | None]]
"""Closed attempts in their order, each with its report if that can be had."""


class PrivacySpent(Record, frozen=True):
    epsilon: float
    """The highest of `members`."""
    delta: float
    members: dict[Address, float]

    def __str__(self) -> str:
        return (
            f"By their own word, the members trained with DP-SGD, and none spent more than epsilon "
            f"{self.epsilon:.4g} at delta {self.delta:g} in these rounds."
        )


class LastUpdate(NamedTuple):
    attempt: AttemptState
    digest: Digest
    """As the member committed it."""
    delivery: Digest | None
    """None if the attempt's report is lacking."""

    def read(self, documents: Mapping[Digest, str]) -> Update | None:
        data = documents.get(self.digest, "").encode()
        with suppress(FormatError):
            return decode(data, Update) if digest_of(data) == self.digest else None
        return None


def last_updates(reports: Reports) -> dict[Address, LastUpdate]:
    """The last that each member handed in, used or not. Its epsilon counts all before it."""
    found = {}
    for attempt, report in reports:
        for address, signed in attempt.commitments.items():
            finding = report.finding(address) if report else None
            delivery = finding.delivery if finding else None
            if delivery or report is None:
                found[address] = LastUpdate(attempt, signed.commitment.update, delivery)
    return found


def privacy_spent(
    asked: Privacy, updates: Mapping[Address, LastUpdate], documents: Mapping[Digest, str]
) -> PrivacySpent:
    """A member whose update is not among `documents` counts with all that the job allows."""
    members = {}
    for address, last in updates.items():
        said = update.epsilon if (update := last.read(documents)) else None
        members[address] = asked.epsilon if said is None else said
    return PrivacySpent(max(members.values(), default=0.0), asked.delta, members)
