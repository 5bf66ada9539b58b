"""What the checks have found."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum

from click import BadParameter

from tdml.core import TdmlError
from tdml.core.text import printable


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"
    WARNING = "warning"
    """It costs jobs or money, or soon will."""
    FAILED = "failed"
    """The node cannot work until this is mended."""
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    check: str
    """Such as `rpc.lag`. Scripts can rely on these names."""
    status: Status
    text: str
    way_out: str = ""
    about: str = ""
    """The RPC URL, folder or contract that it concerns, where there can be several."""
    job: int | None = None


@dataclass(frozen=True)
class Report:
    on_finding: Callable[[Finding], object] = lambda _: None
    findings: list[Finding] = field(default_factory=list)
    subject: str = ""

    def about(self, subject: str) -> "Report":
        """The same report, for findings on one URL, folder or contract."""
        return replace(self, subject=subject)

    def add(
        self, check: str, status: Status, text: str, way_out: str = "", job: int | None = None
    ) -> None:
        found = Finding(check, status, printable(text), printable(way_out), self.subject, job)
        self.findings.append(found)
        self.on_finding(found)

    def ok(self, check: str, text: str) -> None:
        self.add(check, Status.OK, text)

    def note(self, check: str, text: str, way_out: str = "") -> None:
        self.add(check, Status.NOTE, text, way_out)

    def warn(self, check: str, text: str, way_out: str) -> None:
        self.add(check, Status.WARNING, text, way_out)

    def fail(self, check: str, text: str, way_out: str) -> None:
        self.add(check, Status.FAILED, text, way_out)

    def skip(self, check: str, why: str) -> None:
        self.add(check, Status.SKIPPED, f"Not checked: {why}.")

    @contextmanager
    def checking(self, check: str, status: Status = Status.FAILED) -> Iterator[None]:
        """An error ends only this check. Ours give the cause first, and then the way out."""
        try:
            yield
        except (TdmlError, BadParameter) as error:
            said = error.format_message() if isinstance(error, BadParameter) else str(error)
            cause, _, way_out = said.partition(". ")
            self.add(check, status, cause.removesuffix(".") + ".", way_out or _AGAIN)
        except Exception as error:
            self.add(check, status, f"The check could not finish: {error!r:.300}.", _AGAIN)

    def passed(self, check: str) -> bool:
        """For any subject."""
        return any(each.check == check and each.status is Status.OK for each in self.findings)

    def count(self, status: Status) -> int:
        return sum(each.status is status for each in self.findings)


_AGAIN = "Mend that, and run this again."
