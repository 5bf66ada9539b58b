"""What a person means by the text that they typed or pasted into a search box."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec.structs import replace

from tdml.core import Record
from tdml.protocol.metadata import notice_of
from tdml.protocol.state import JobState
from tdml.wallet import Address, parse_address
from tdml_node.api.entries import entry
from tdml_node.api.read_model import ReadModel
from tdml_node.api.store import Filter, Row

_FEWEST_DIGITS = 4
"""Without `0x`. Fewer are in most addresses, and are more likely a job's number."""
_IGNORED = re.compile("C|Z|P[if]")
"""Unicode's categories of invisible marks, spaces and quotation marks."""
_JOB = re.compile(r"(?:job)?#?([0-9]{1,15})")
_HEX = re.compile(r"(0x)?([0-9a-f]{1,64})(?:\.{2,3}([0-9a-f]{0,64}))?")


class Term(Record, frozen=True):
    """Each thing that one piece of a search can mean. `1234` is a job, and part of an address."""

    text: str
    job: int | None = None
    digits: str = ""
    """Of an address or a transaction's hash."""
    at_start: bool = False
    last_digits: str = ""
    """What follows the dots, if it is shortened as the dashboard shows it."""

    def is_in(self, hexadecimal: str) -> bool:
        whole = hexadecimal[2:].lower()
        found = whole.startswith(self.digits) if self.at_start else self.digits in whole
        return bool(self.digits) and found and whole.endswith(self.last_digits)


def parse_terms(text: str) -> list[Term]:
    """Commas part the terms. Letter case, spaces, quotes and invisible marks count for nothing."""
    terms = []
    for piece in filter(None, map(_plain, unicodedata.normalize("NFKC", text).split(","))):
        job = int(number[1]) if (number := _JOB.fullmatch(piece)) else None
        found = _HEX.fullmatch(piece)
        at_start = bool(found and (found[1] or found[3] is not None))
        if found and (at_start or len(found[2]) >= _FEWEST_DIGITS):
            terms.append(Term(piece, job, found[2], at_start, found[3] or ""))
        else:
            terms.append(Term(piece, job))
    return terms


class Search:
    """The addresses, jobs and transactions that some text names. With no text, all match."""

    def __init__(
        self, text: str, read_model: ReadModel, rows_of: Callable[[str], Iterable[Row]]
    ) -> None:
        """`rows_of` gives the events of the transactions whose hashes begin with some digits."""
        self._terms = terms = parse_terms(text)
        self._read_model = read_model
        self._numbers = {term.job for term in terms if term.job is not None}
        self._addresses = {parse_address(t.digits) for t in terms if len(t.digits) == 40}
        if parts := [term for term in terms if term.digits]:
            known = _addresses_of(read_model)
            self._addresses |= {each for each in known if any(t.is_in(each) for t in parts)}
        self._rows = [
            row
            for term in terms
            if len(term.digits) >= _FEWEST_DIGITS
            for row in rows_of(term.digits)
            if term.is_in(row.log.transaction)
        ]
        self._touched = {(row.log.address, row.job) for row in self._rows}

    def finds_job(self, job: JobState) -> bool:
        """By its number or name, a transaction in it, or anyone who has had a part in it."""
        if not self._terms or self._names_job(job):
            return True
        name = _plain(notice.name) if (notice := notice_of(job)) else ""
        named = any(term.text in name for term in self._terms if term.job not in self._jobs)
        return named or not self._addresses.isdisjoint(self._parties(job))

    def finds_claim(self, job: JobState, address: Address) -> bool:
        by_address = not self._addresses.isdisjoint((address, job.client))
        return not self._terms or by_address or self._names_job(job)

    def nodes(self) -> Collection[Address]:
        """By their address, a job that they have had a part in, or a transaction of theirs."""
        if not self._terms:
            return self._read_model.nodes.keys()
        found = self._addresses.union(*(entry(row).addresses for row in self._rows))
        jobs = (self._jobs[number] for number in self._numbers & self._jobs.keys())
        return found.union(*map(self._parties, jobs))

    def filters(self, only: Filter) -> list[Filter]:
        """Those that together give the entries which match both `only` and the search."""
        if not self._terms:
            return [only]
        meant: dict[str, Iterable[object]] = {
            "job": self._numbers,
            "address": self._addresses,
            "transaction": {row.log.transaction for row in self._rows},
        }
        return [
            replace(only, **{name: value})
            for name, values in meant.items()
            for value in values
            if getattr(only, name) in (None, value)
        ]

    @property
    def _jobs(self) -> Mapping[int, JobState]:
        return self._read_model.jobs

    def _names_job(self, job: JobState) -> bool:
        contract = self._read_model.provenance[job.id].contract
        return job.id in self._numbers or (contract, job.id) in self._touched

    def _parties(self, job: JobState) -> set[Address]:
        named = filter(None, (job.client, job.terms.validator, job.terms.standby))
        seated = (seat.address for seat in job.seats)
        return {*named, *seated, *job.barred, *self._read_model.provenance[job.id].claims}


def _addresses_of(read_model: ReadModel) -> set[Address]:
    clients = (job.client for job in read_model.jobs.values())
    return {*read_model.nodes, *read_model.totals, *clients}


def _plain(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    return "".join(
        c for c in folded if not _IGNORED.match(unicodedata.category(c)) and c not in "\"'`"
    )
