"""Checking a model, its receipt and its evidence against the chain, trusting no validator."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

from tdml.arithmetic.portable.errors import SelfTestError
from tdml.core import Bytes, Digest, Record, decode, digest_of
from tdml.core.blobs import Blobs, DiscardedBlobs, JoinedBlobs
from tdml.core.errors import FormatError, MissingBlobError, TdmlError
from tdml.core.units import ETHER
from tdml.judging.consistency import finding_flaw, report_flaws, selection_flaw
from tdml.judging.context import RoundContext, Stores
from tdml.judging.report import Finding, Report
from tdml.judging.review import Review, reopen
from tdml.judging.rollback_review import UnprovenError
from tdml.modes import mode_of
from tdml.proof.executor import Executor
from tdml.proof.known_answers import check_known_answers
from tdml.protocol import settlement
from tdml.protocol.accounts import author_of
from tdml.protocol.appeal_text import describe_appeal
from tdml.protocol.metadata import Notice, notice_of
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.protocol.terms import Verdict
from tdml.receipts.attachment import ReadFile, check_files
from tdml.receipts.evidence import Piece, name_of, walk_evidence
from tdml.receipts.layout import EVIDENCE_FOLDER, MODEL_FILE
from tdml.receipts.model_file import match_model
from tdml.receipts.privacy import last_updates
from tdml.receipts.receipt import (
    Receipt,
    attempts_behind,
    build_receipt,
    good_rounds,
    model_of,
    reports_of,
)
from tdml.scheduling.validation import validate_spec
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec

_SHOWN_BY_TRACE = (Reason.MALFORMED_TRACE, Reason.FORGED_INPUT, Reason.FALSE_MESSAGE)


class Verification(Record, frozen=True, kw_only=True):
    ok: bool
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    """What was not checked, and what else a reader should know."""
    job: int | None
    model: Digest | None
    rounds: int
    """Those in the model."""
    aggregates: int
    """How many of them were recomputed here, scores included, and hold."""
    segments: int
    """The work in the model."""
    replayed: int
    """The segments that the validator says it replayed."""
    screened: int
    """Those of `replayed` that it only compared to a tolerance."""
    rerun: int
    """The segments in the model that were replayed here, and match to the bit."""

    @staticmethod
    def failed(*problems: str) -> "Verification":
        """For a receipt so far from the chain that nothing else can be checked."""
        notes = ("Nothing else was checked.",)
        figures = dict.fromkeys(("rounds", "aggregates", "segments", "replayed", "screened"), 0)
        return Verification(
            ok=False, problems=problems, notes=notes, job=None, model=None, rerun=0, **figures
        )


@dataclass(frozen=True)
class Folder:
    """What a client holds."""

    receipt: Receipt
    model: Bytes
    evidence: Callable[[], AbstractContextManager[Blobs]]
    """Opens the evidence. What is put there must be gone when the context ends."""
    read_file: ReadFile
    has_evidence: bool = True
    """False if there is none at all, whatever the receipt was fetched with."""

    @property
    def offers_evidence(self) -> bool:
        return self.receipt.evidence and self.has_evidence


def check_folder(
    folder: Folder, then: JobState, now: JobState, executor: Executor, *, replay: bool
) -> Verification:
    """`then` is the job as of the receipt's block, and `now` as of the chain's head.

    Raises `SelfTestError` if the job is portable, and this machine is not.
    """
    receipt, notice = folder.receipt, notice_of(then)
    if notice and notice.service:
        return Verification.failed(
            f"Job {then.id} is a service. It trains no model, and nobody keeps its answers, so "
            f"there is nothing to verify. `tdml status {then.id}` shows its verdicts and payouts."
        )
    if (round := receipt.chosen_round) is not None and not 0 < round < good_rounds(then):
        return Verification.failed(
            f"The receipt says that round {round} came before the last, {good_rounds(then)}."
        )
    if altered := _altered_documents(receipt, then):
        return Verification.failed(*altered)
    try:
        if notice is None:
            raise FormatError("Its notice cannot be read.")
        spec = decode(receipt.documents[then.terms.spec].encode(), JobSpec)
        mode_of(spec)  # which refuses a mode or an execution version that this release lacks
        if folder.offers_evidence:  # its graph is about to run, and it may be a stranger's
            executor.run(validate_spec, spec, then.terms, notice)
    except TdmlError as error:
        return Verification.failed(f"The job of the client {then.client} is not valid: {error}")
    if folder.offers_evidence and notice.portable:
        executor.run(check_known_answers, executor.device)
    return _Verifier(folder, then, now, spec, notice, executor, replay).run()


def _altered_documents(receipt: Receipt, job: JobState) -> list[str]:
    validator = f"the validator {job.validator}"
    labels = {
        job.terms.spec: f"Every round: the job from the client {job.client}",
        model_of(job, receipt.chosen_round): f"The list of the model's parts from {validator}",
    }
    for attempt in attempts_behind(job, receipt.chosen_round):
        if attempt.outcome:
            author = f"the validator {author_of(job, attempt)}"
            labels[attempt.outcome.report] = f"{name_of(attempt)}: the report of {author}"
    return [
        f"{label} is missing from the receipt, or is not what the chain names."
        for digest, label in labels.items()
        if digest_of(receipt.documents.get(digest, "").encode()) != digest
    ]


@dataclass
class _Verifier:
    folder: Folder
    then: JobState
    now: JobState
    spec: JobSpec
    notice: Notice
    executor: Executor
    replay: bool

    def __post_init__(self) -> None:
        self._problems: list[str] = []
        self._notes: list[str] = []
        self._aggregates = self._rerun = 0
        self._last_reports: dict[int | None, Report | None] = {}
        """By late pipeline, with None for the attempts themselves."""
        self._validator = f"the validator {self.then.validator}"

    def run(self) -> Verification:
        held = self.folder.receipt
        due = build_receipt(
            self.folder.receipt.domain,
            *(self.then, self.spec, held.documents, held.constants),
            evidence=held.evidence,
            round=held.chosen_round,
            adapter_only=held.adapter_only,
        )
        self._notes.append(due.summary)
        self._check_receipt(due)
        self._check_model(due)
        self._check_privacy(due)
        self._check_standing(due)
        self._check_settlement()
        whole = self.folder.offers_evidence and self._check_evidence()
        # What one round's replay leaves behind is kept through the next, which starts from it.
        with ExitStack() as kept:
            before: Blobs = DiscardedBlobs()
            for attempt, report in reports_of(self.then, held.documents, held.chosen_round):
                if attempt.late:
                    with self.folder.evidence() as blobs:
                        self._check_attempt(attempt, report, whole, blobs, before)
                else:
                    with kept.pop_all():
                        blobs = kept.enter_context(self.folder.evidence())
                        self._check_attempt(attempt, report, whole, blobs, before)
                    before = blobs
                self._last_reports[attempt.key[1]] = report
        self._note_late_work()
        self._note_limits(due, whole)
        return Verification(
            ok=not self._problems,
            problems=tuple(dict.fromkeys(self._problems)),
            notes=tuple(self._notes),
            job=due.job,
            model=due.model,
            rounds=due.rounds,
            aggregates=self._aggregates,
            segments=due.coverage.segments,
            replayed=due.coverage.replayed,
            screened=due.coverage.screened,
            rerun=self._rerun,
        )

    def _check_receipt(self, due: Receipt) -> None:
        held = self.folder.receipt
        names = [n for n in due.__struct_fields__ if getattr(held, n) != getattr(due, n)]
        self._problems += [f"The receipt and the chain differ on its {name}." for name in names]
        self._problems += [
            f"Round {true.round}: the receipt misstates what {self._validator} put on the chain."
            for said, true in zip(held.attempts, due.attempts, strict=False)
            if said != true
        ]

    def _check_model(self, due: Receipt) -> None:
        try:
            snapshot = decode(due.documents[due.model].encode(), Snapshot)
            match_model(self.spec, snapshot, self.folder.model, due)
        except FormatError as error:
            author = self._validator if due.rounds else f"the client {self.then.client}"
            self._problems.append(
                f"Round {due.rounds}: the model is not the one that {author} put on the chain. "
                f"{error} If {MODEL_FILE} was damaged or edited, fetch the job again."
            )
        else:
            problems, notes = check_files(self.spec, self.folder.model, self.folder.read_file)
            self._problems += problems
            self._notes += notes

    def _check_privacy(self, due: Receipt) -> None:
        if not (due.privacy and (asked := self.spec.recipe.privacy)):
            return
        updates = last_updates(reports_of(self.then, due.documents, due.chosen_round))
        for address, last in updates.items():
            where = f"{name_of(last.attempt)}: the update of the trainer {address}"
            if (update := last.read(due.documents)) is None:
                self._problems.append(
                    f"{where} is missing from the receipt, or is not the one that it committed to."
                )
            elif update.epsilon is None or not 0 < update.epsilon <= asked.epsilon:
                self._notes.append(
                    f"{where} gives epsilon {update.epsilon}, and the job's is {asked.epsilon:g}."
                )

    def _check_standing(self, due: Receipt) -> None:
        job = self.now
        if fallen := settlement.discredited(job):
            text = f"{name_of(fallen)}: the aggregate of {self._author(fallen)} fell on appeal"
            if fallen.round <= due.rounds:
                self._problems.append(f"{text}, and this model holds it. Fetch the job again.")
            else:
                self._notes.append(f"{text}. This model is from before it.")
        self._check_rollbacks(due)
        self._notes += [
            f"{name_of(each)}: {self._author(each)} showed a panel no evidence for it."
            for each in settlement.unsupported(job)
            if each.round <= due.rounds
        ]
        for taint in settlement.taints(job):
            text = f"Round {taint.round}: the model holds an update from the trainer {taint.seat}"
            if taint.round <= due.rounds and taint.proven:
                self._problems.append(f"{text}, which the panel found to be fraud.")
            elif taint.round <= due.rounds:
                self._notes.append(f"{text}, who was convicted later.")
        if due.chosen_round:
            self._notes.append(f"This is the model of round {due.rounds} of {job.rounds_done}.")
        elif (later := job.rounds_done - self.then.rounds_done) > 0:
            self._notes.append(f"The job has run {later} more round(s) since this receipt.")

    def _check_rollbacks(self, due: Receipt) -> None:
        self._notes += [
            f"Round {each.round}: a rollback undid the rounds from {each.rollback} on."
            for each in due.attempts
            if each.rollback
        ]
        for each in (each for each in due.attempts if each.late_pipeline is None):
            now = self.now.attempt(each.round, each.attempt)
            if now and now.undone and not each.undone and now.outcome and now.outcome.advanced:
                self._problems.append(
                    f"{name_of(now)}: a rollback has undone it, and this model holds it. "
                    "Fetch the job again."
                )
                return

    def _check_settlement(self) -> None:
        job = self.now
        if not job.settled:
            self._notes.append("The job is not settled, so its payouts were not checked.")
            return
        accounts = settlement.accounts_due(job)
        unit = "wei" if job.currency == ETHER else f"units of {job.currency.symbol}"
        for verb, found, due in (
            ("paid", job.payouts, accounts.payouts),
            ("paid from bonds", job.compensation, accounts.compensation),
            ("slashed", job.slashed, accounts.slashed),
            ("refunded", {job.client: job.refund}, {job.client: accounts.refund}),
        ):
            self._problems += [
                f"Settlement: {address} was {verb} {found.get(address, 0)} {unit}, and the "
                f"verdicts give {due.get(address, 0)}."
                for address in sorted({*found, *due})
                if found.get(address, 0) != due.get(address, 0)
            ]

    def _check_evidence(self) -> bool:
        faults = []
        with self.folder.evidence() as blobs:

            def read(piece: Piece) -> Bytes | None:
                try:
                    return blobs.get(piece.digest)
                except MissingBlobError as error:
                    faults.append(f"{piece.label}: {error}")
                    return None

            held = self.folder.receipt
            walk_evidence(self.then, self.spec, held.documents, read, held.chosen_round)
        self._problems += faults
        return not faults

    def _check_attempt(
        self, attempt: AttemptState, report: Report | None, whole: bool, blobs: Blobs, before: Blobs
    ) -> None:
        if report is None or (outcome := attempt.outcome) is None:
            return self._fault(attempt, "the report cannot be read")
        context = self._context(attempt, blobs, JoinedBlobs(blobs, before))
        self._fault(attempt, *report_flaws(context, outcome, report))
        combiner = context.mode.combiner_type(context, self.executor)
        self._fault(attempt, selection_flaw(combiner, outcome, report))
        last_report = self._last_reports.get(attempt.key[1])
        for seat, finding in self._standing_findings(attempt, report):
            self._fault(attempt, finding_flaw(context, outcome, seat, finding, last_report))
        try:
            if whole:
                read = partial(self._read_round, blobs)
                open_round = partial(reopen, self.then, read, before=attempt)
                self._review(Review(context, report, self.executor, open_round))
        except SelfTestError:
            raise
        except TdmlError as error:
            self._fault(attempt, f"the evidence does not hold: {str(error).rstrip('.')}")

    def _context(self, attempt: AttemptState, blobs: Blobs, carried: Blobs) -> RoundContext:
        shards, domain = range(len(self.spec.shards)), self.folder.receipt.domain
        stores = Stores(blobs, blobs, dict.fromkeys(shards, blobs), blobs, carried)
        return RoundContext(domain, self.then.id, self.notice, self.spec, attempt, stores)

    def _read_round(
        self, blobs: Blobs, attempt: AttemptState, digest: Digest
    ) -> tuple[RoundContext, Report]:
        report = decode(self.folder.receipt.documents[digest].encode(), Report)
        return self._context(attempt, blobs, blobs), report

    def _standing_findings(
        self, attempt: AttemptState, report: Report
    ) -> list[tuple[Seat, Finding]]:
        """A verdict that a seat has had set aside is no longer held against the job."""
        set_aside = partial(settlement.successful_appeal, self.now, attempt)
        return [
            (seat, finding)
            for seat in attempt.seats
            if (finding := report.finding(seat.address))
            and (finding.verdict.paid or not set_aside(seat.address))
        ]

    def _review(self, review: Review) -> None:
        attempt = review.context.attempt
        flaw = review.aggregate_flaw() or review.score_flaw()
        self._fault(attempt, flaw)
        self._aggregates += review.outcome.advanced and not flaw and not attempt.undone
        try:
            self._fault(attempt, review.rollback_flaw() if self.replay else None)
        except UnprovenError as error:
            self._notes.append(f"{name_of(attempt)}: its rollback was not checked. {error}")
        # A rollback marks the attempt alone, and not its late work.
        undone = (self.then.attempt(attempt.round, attempt.attempt) or attempt).undone
        for seat, finding in self._standing_findings(attempt, review.report):
            # An undone round is known to hold forged work, and none of it is in the model.
            if seat.address in review.deliveries and not (undone and finding.verdict.paid):
                self._review_seat(review, seat, finding)

    def _review_seat(self, review: Review, seat: Seat, finding: Finding) -> None:
        attempt, who = review.context.attempt, f"the trainer {seat.address}"
        replayable = finding.audit.fraud_proof or finding.audit.forged_round
        by_replay = self.replay and bool(finding.verdict.paid or replayable)
        found = review.replay(seat) if by_replay else review.auditor.check_trace(seat)
        failure = found.failure if found else None
        if found and failure is Reason.NO_EXACT_REPLAY:
            self._notes.append(f"{name_of(attempt)}: cannot replay {who} here: {found.detail}.")
        elif found and failure and finding.verdict.paid:
            self._fault(attempt, f"{who} was {finding.verdict}, but {found.detail}")
        elif not failure and finding.verdict is Verdict.FRAUD:
            if by_replay or finding.reason in _SHOWN_BY_TRACE:
                self._fault(attempt, f"{who} was convicted, and its work is sound")
        elif found and finding.verdict is Verdict.ACCEPTED:
            self._rerun += len(found.replayed)

    def _note_late_work(self) -> None:
        """The chain cannot tell whether a pipeline that has committed has also delivered."""
        late, committed = Counter[int](), Counter[int]()
        for attempt in attempts_behind(self.then, self.folder.receipt.chosen_round):
            for work in self.then.late_work_of(attempt):
                (behind,) = work.pipelines
                whole = work.commitments.keys() >= set(behind.trainers)
                late[behind.index] += 1
                committed[behind.index] += whole and work.sealed == attempt.sealed
        for pipeline, times in sorted(late.items()):
            doubt = (
                f" In {committed[pipeline]} of those it had committed, and only the validator saw "
                "that its update had not come."
            )
            self._notes.append(
                f"Pipeline {pipeline} was late in {times} attempt(s), and that work is not in the "
                f"model.{doubt * bool(committed[pipeline])}"
            )

    def _note_limits(self, due: Receipt, whole: bool) -> None:
        self._notes += [describe_appeal(self.now, appeal) for appeal in self.now.appeals]
        if due.adapter_only:
            self._notes.append("The folder holds the adapter without its frozen base model.")
        if not whole:
            text = "Traces, aggregates and scores were not checked"
            if self.folder.offers_evidence:
                self._notes.append(f"{text}, since the evidence is not whole.")
            elif due.evidence:
                self._notes.append(
                    "The model, the receipt and the validator's reports were checked against the "
                    f"chain. {text}: the {EVIDENCE_FOLDER} folder that came with the receipt is "
                    "missing. Copy it too, or fetch again with evidence."
                )
            else:
                self._notes.append(f"{text}: that needs a fetch with evidence.")
            if self.replay and not self.folder.offers_evidence:
                self._problems.append("Replay needs evidence, and the folder has none.")
        if whole and self.replay:
            total = due.coverage.segments
            self._notes.append(f"{self._rerun:,} of {total:,} segments replay here, to the bit.")
        else:
            self._notes.append("No training was replayed here: audits are the validator's word.")

    def _author(self, attempt: AttemptState) -> str:
        return f"the validator {author_of(self.then, attempt)}"

    def _fault(self, attempt: AttemptState, *flaws: str | None) -> None:
        where = f"{name_of(attempt)}, closed by {self._author(attempt)}"
        self._problems += [f"{where}: {flaw}." for flaw in flaws if flaw]
