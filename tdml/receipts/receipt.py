"""The receipt that comes with a model. Each of its values follows from the chain, or from a
digest on it, so it needs no signature and a checker can draw it up again."""

from collections.abc import Iterator, Mapping

import msgspec

from tdml.core import Bytes, Digest, FormatError, Record, decode, encode
from tdml.core.versions import PortableName
from tdml.judging.report import Report
from tdml.modes import mode_named
from tdml.proof.schemes import scheme_named
from tdml.protocol import settlement
from tdml.protocol.commitment import Domain
from tdml.protocol.state import AttemptState, JobState, Stamp
from tdml.protocol.terms import Verdict
from tdml.receipts.privacy import PrivacySpent, last_updates, privacy_spent
from tdml.receipts.saved_json import decode_saved
from tdml.training.spec import JobSpec
from tdml.wallet import Address

Documents = Mapping[Digest, str]
"""Encoded records by digest. They stay text, since a digest holds for exact bytes only."""


class Coverage(Record, frozen=True):
    """How much of the work in the model the validator says that it checked, in segments."""

    segments: int
    replayed: int
    screened: int
    """Those of the replayed that were only compared to a tolerance."""

    def __str__(self) -> str:
        if not self.segments:
            return "The model holds no trainer's work."
        return (
            f"The validator reports replaying {self.replayed:,} of the {self.segments:,} segments "
            f"in the model ({self.replayed / self.segments:.1%}): "
            f"{self.replayed - self.screened:,} to the bit, and {self.screened:,} only screened."
        )

    def in_rounds(self, segments: int) -> str:
        """For a job that audits whole rounds, of so many segments each."""
        if not self.segments:
            return str(self)
        return (
            f"The validator reports replaying {self.replayed // segments:,} of the "
            f"{self.segments // segments:,} trainers' rounds in the model "
            f"({self.replayed / self.segments:.1%}), each in full and to the bit."
        )


class ClosedAttempt(Record, frozen=True):
    round: int
    attempt: int
    model: Digest
    loss: float | None
    verdicts: dict[Address, Verdict]
    report: Digest
    undone: bool = False
    """Whether a rollback has taken it out of the model."""
    rollback: int | None = None
    """The first round that it undid."""
    late_pipeline: int | None = None
    """If this is the late work of a pipeline that the attempt went on without, that pipeline."""


class Receipt(Record, frozen=True, kw_only=True):
    domain: Domain
    job: int
    as_of: Stamp
    """The last event on the chain that it takes into account."""
    status: str
    validator: Address
    model: Digest
    rounds: int
    """Those in the model."""
    discredited_round: int | None
    """The round whose aggregate fell on appeal. The model is from before it."""
    summary: str
    coverage: Coverage
    taints: tuple[settlement.Taint, ...]
    payouts: dict[Address, str]
    """In wei, as decimal strings, like `slashed` and `refund`. Empty until the job is settled."""
    slashed: dict[Address, str]
    refund: str
    attempts: tuple[ClosedAttempt, ...]
    evidence: bool
    documents: dict[Digest, str]
    """The job's spec, the model's list of parts, and each attempt's report. With `privacy`, each
    member's last update too."""
    constants: bytes
    """The model's tensors that no state dict lists, such as buffers that are not persistent."""
    chosen_round: int | None = None
    """The round that the model is from, if that is not the last good one."""
    adapter_only: bool = False
    """Whether the model's file leaves out the frozen parts that its adapter does not need."""
    compensation: dict[Address, str] = msgspec.field(default_factory=dict)
    """What bonds have paid. It is no part of the budget."""
    arithmetic: PortableName | None = None
    """None for native. Otherwise any machine can replay the job."""
    privacy: PrivacySpent | None = None

    LATEST_FORMAT = 2

    def format_version(self) -> int:
        undone = any(each.undone or each.rollback for each in self.attempts)
        later = self.chosen_round is not None or self.adapter_only or self.compensation or undone
        late = any(each.late_pipeline is not None for each in self.attempts)
        return 2 if later or late or self.arithmetic or self.privacy else 1

    @staticmethod
    def read(data: Bytes) -> "Receipt":
        return decode_saved(data, Receipt)

    def to_bytes(self) -> bytes:
        return msgspec.json.format(encode(self), indent=1) + b"\n"


def good_rounds(job: JobState) -> int:
    """How many rounds have a model that no appeal has discredited."""
    fallen = settlement.discredited(job)
    return fallen.round - 1 if fallen else job.rounds_done


def model_of(job: JobState, round: int | None) -> Digest:
    """Here and below, `round` is one of the good rounds, or None for the last of them."""
    attempt = job.completion_of(round) if round else None
    return attempt.outcome.model if attempt and attempt.outcome else settlement.good_model(job)


def attempts_behind(job: JobState, round: int | None) -> list[AttemptState]:
    """Those that were undone are among them, since a rollback is checked against them.

    Each is followed by its late work, as far as that has been judged.
    """
    attempts = settlement.attempts_through(job, round)
    return [e for each in attempts for e in (each, *job.late_work_of(each)) if e.outcome]


def wanted_documents(job: JobState, round: int | None = None) -> list[Digest]:
    reports = [each.outcome.report for each in attempts_behind(job, round) if each.outcome]
    return [job.terms.spec, model_of(job, round), *reports]


def reports_of(
    job: JobState, documents: Documents, round: int | None = None
) -> Iterator[tuple[AttemptState, Report | None]]:
    """Each attempt behind the model, with its report unless that is missing or unreadable."""
    for attempt in attempts_behind(job, round):
        text = documents.get(attempt.outcome.report, "") if attempt.outcome else ""
        try:
            yield attempt, decode(text.encode(), Report)
        except FormatError:
            yield attempt, None


def build_receipt(
    domain: Domain,
    job: JobState,
    spec: JobSpec,
    documents: Documents,
    constants: bytes,
    *,
    evidence: bool,
    round: int | None = None,
    adapter_only: bool = False,
) -> Receipt:
    fallen, coverage = settlement.discredited(job), _coverage(job, spec, documents, round)
    rounds, wanted = round or good_rounds(job), wanted_documents(job, round)
    privacy = None
    if asked := spec.recipe.privacy:
        updates = last_updates(reports_of(job, documents, round))
        privacy = privacy_spent(asked, updates, documents)
        wanted += [each.digest for each in updates.values()]
    return Receipt(
        domain=domain,
        job=job.id,
        as_of=_last_stamp(job),
        status=job.end_reason.value if job.end_reason else "running",
        validator=job.validator,
        model=model_of(job, round),
        rounds=rounds,
        discredited_round=fallen.round if fallen else None,
        summary=_summary(spec, coverage) + _privacy_summary(spec, privacy),
        coverage=coverage,
        taints=tuple(each for each in settlement.taints(job) if each.round <= rounds),
        payouts={address: str(wei) for address, wei in job.payouts.items()},
        slashed={address: str(wei) for address, wei in job.slashed.items()},
        refund=str(job.refund),
        attempts=tuple(
            ClosedAttempt(
                *(a.round, a.attempt, o.model, o.loss, o.verdicts, o.report),
                undone=a.undone,
                rollback=o.rollback.round if o.rollback else None,
                late_pipeline=a.key[1],
            )
            for a in attempts_behind(job, round)
            if (o := a.outcome)
        ),
        evidence=evidence,
        documents={each: documents[each] for each in wanted if each in documents},
        constants=constants,
        chosen_round=round,
        adapter_only=adapter_only,
        compensation={address: str(wei) for address, wei in job.compensation.items()},
        arithmetic=spec.recipe.arithmetic,
        privacy=privacy,
    )


def _summary(spec: JobSpec, coverage: Coverage) -> str:
    if not scheme_named(spec.recipe.audit).checkpoints:
        return coverage.in_rounds(spec.recipe.segments)
    return mode_named(spec.mode).receipt_summary or str(coverage)


def _privacy_summary(spec: JobSpec, privacy: PrivacySpent | None) -> str:
    extended = " The jobs that this one extends have spent more." * bool(spec.recipe.first_step)
    return f" {privacy}{extended}" if privacy else ""


def _coverage(job: JobState, spec: JobSpec, documents: Documents, round: int | None) -> Coverage:
    every = set(range(spec.recipe.segments))
    segments = replayed = screened = 0
    for attempt, report in reports_of(job, documents, round):
        for address in () if attempt.undone else settlement.accepted_trainers(attempt):
            segments += len(every)
            if finding := report and report.finding(address):
                count = len(every.intersection(finding.audit.replayed))
                replayed += count
                screened += 0 if finding.audit.exact else count
    return Coverage(segments, replayed, screened)


def _last_stamp(job: JobState) -> Stamp:
    stamps = [
        job.posted,
        *(attempt.outcome.at for attempt in job.past_work if attempt.outcome),
        *(appeal.resolved for appeal in job.appeals),
        job.taken_over,
        job.ended,
        job.settled,
    ]
    return max(filter(None, stamps), key=lambda stamp: stamp.block)
