"""Validators that lie about their own jobs, hold things back, or shirk on a panel."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from statistics import median_high

from msgspec import structs

from tdml.core import Digest, decode
from tdml.judging.audit import Auditor
from tdml.judging.context import RoundContext
from tdml.judging.hearing import Opinion
from tdml.judging.judge import Judge
from tdml.judging.report import Audit, Finding, FraudProof, Report
from tdml.proof import merkle
from tdml.proof.trace import Delivery
from tdml.protocol.metadata import service_of
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AppealState, AttemptState, JobState, Seat
from tdml.protocol.terms import Ruling
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import MODELS, WORK
from tdml.storage.vault import Vault
from tdml.wallet import Address
from tdml_node.adversaries.serving import AccusingCoordinator
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Duty
from tdml_node.settings import NodeSettings
from tdml_node.validator.access import AccessPolicy, parse_scope
from tdml_node.validator.base_coordinator import Coordinator
from tdml_node.validator.coordinator import JobCoordinator
from tdml_node.validator.daemon import Validator
from tdml_node.validator.panel import PanelMember
from tdml_node.validator.uploads import RoundUploads


def _frame(finding: Finding, context: RoundContext) -> FraudProof | None:
    """A true leaf with a true proof, so that only a replay can show the charge to be false."""
    if finding.delivery is None:
        return None
    leaves = decode(context.stores.artifacts.get(finding.delivery), Delivery).leaf_digests
    return FraudProof(0, leaves[1], merkle.prove(leaves, 1))


def _blame_one(reason: Reason, report: Report, context: RoundContext) -> Report:
    """Fault a sound trainer, one outside the aggregate if there is one."""
    victim = min(context.workers, key=lambda seat: seat.pipeline in report.aggregated)
    findings = tuple(
        structs.replace(each, reason=reason, audit=Audit(reason, fraud_proof=_frame(each, context)))
        if each.address == victim.address
        else each
        for each in report.findings
    )
    eligible = tuple(pipeline for pipeline in report.eligible if pipeline != victim.pipeline)
    sizes = [report.norms.by_pipeline[each] for each in eligible] if report.norms else []
    median = median_high(sizes) if sizes else report.median_norm
    return structs.replace(report, findings=findings, eligible=eligible, median_norm=median)


_LIES: dict[str, Callable[[Report, RoundContext], Report]] = {
    "false-conviction": partial(_blame_one, Reason.REPLAY_MISMATCH),
    "withhold-wages": partial(_blame_one, Reason.NO_EXACT_REPLAY),
    "false-absence": partial(_blame_one, Reason.NOT_DELIVERED),
    "false-model": lambda report, context: structs.replace(
        report, model=context.attempt.start_model
    ),
}


class _LyingCoordinator(JobCoordinator):
    lie: Callable[[Report, RoundContext], Report]

    def judge(self, judge: Judge, sealed: AttemptState, uploads: RoundUploads) -> Report:
        report = super().judge(judge, sealed, uploads)
        return self.lie(report, uploads.context) if sealed.round == sealed.attempt == 1 else report


class _AcknowledgingCoordinator(_LyingCoordinator):
    """It signs for every update first, as a validator would that only later chose to lie."""

    def judge(self, judge: Judge, sealed: AttemptState, uploads: RoundUploads) -> Report:
        due = {(self.id, address) for address in uploads.deliveries()}
        self.node.watch.wait(lambda: due <= _acknowledged, self.job.terms.round_timeout / 4)
        return super().judge(judge, sealed, uploads)


_acknowledged: set[tuple[int, Address]] = set()


def _note_acknowledgements() -> None:
    honest = RoundUploads.will_judge

    def will_judge(uploads: RoundUploads, address: Address) -> bool:
        if signs := honest(uploads, address):
            _acknowledged.add((uploads.context.job, address))
            uploads._node.watch.notify()
        return signs

    RoundUploads.will_judge = will_judge  # type: ignore[method-assign, assignment]


def _claim_replay(segments: Collection[int]) -> Audit:
    return Audit(replayed=tuple(segments), exact=bool(segments))


_SKIPPED_AUDITS: dict[str, Callable[[Collection[int]], Audit]] = {
    "blind": lambda segments: Audit(),
    "skip-audits": _claim_replay,
    "hide-evidence": _claim_replay,
}
"""What each reports, in place of an audit."""


def _is_product(vault: str) -> bool:
    """A map job's is in its updates."""
    return vault == MODELS or vault.startswith(WORK)


_WITHHELD: dict[str, Callable[[JobState, Address, str], bool]] = {
    "hide-evidence": lambda job, caller, vault: vault.startswith(WORK) and not job.seat(caller),
    "keep-model": lambda job, caller, vault: _is_product(vault) and caller == job.client,
    "keep-model-from-all": lambda job, caller, vault: vault == MODELS and not job.running,
}
"""Whether each refuses a caller the blobs of a vault."""


class _WithholdingPolicy(AccessPolicy):
    withholds: Callable[[JobState, Address, str], bool]

    def readable(self, caller: Address, scope: str, digests: Sequence[Digest]) -> Vault:
        vault, parsed = super().readable(caller, scope, digests), parse_scope(scope)
        if self.withholds(self.job(int(parsed["job"])), caller, parsed["vault"]):
            raise RefusedError("It will not say.")
        return vault


class _SilentMember(PanelMember):
    def duties(self, job: JobState) -> Iterator[Duty]:
        return iter(())


class _GuessingMember(PanelMember):
    """It replays nothing, and counts on most validators being right."""

    def form_opinion(self, job: JobState, appeal: AppealState) -> Opinion:
        return Opinion(Ruling.UPHELD, "a guess")


_MEMBERS = {"silent-member": _SilentMember, "guessing-member": _GuessingMember}


class HostileValidator(Validator):
    """One that cheats in its own jobs is honest on a panel, and the other way round."""

    def __init__(self, name: str, settings: NodeSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._lie, self._signs_first = _LIES.get(name), name == "false-absence"
        self._accuses = name == "false-conviction"
        if self._signs_first:
            _note_acknowledgements()
        if member := _MEMBERS.get(name):
            self.panel = member(self, self.executor, self.service.demanded_models)
        if withholds := _WITHHELD.get(name):
            policy = self.service.access = _WithholdingPolicy(
                self.address, self.watch, self.job_store, self.service.increments
            )
            policy.withholds = withholds
        if report := _SKIPPED_AUDITS.get(name):
            _skip_audits(report)

    def new_coordinator(self, job: int) -> Coordinator:
        if (serves := service_of(self.job(job))) and self._accuses:
            return AccusingCoordinator(self.service, job)
        if serves or self._lie is None:
            return super().new_coordinator(job)
        kind = _AcknowledgingCoordinator if self._signs_first else _LyingCoordinator
        coordinator = kind(self.service, job)
        coordinator.lie = self._lie
        return coordinator


def _skip_audits(report: Callable[[Collection[int]], Audit]) -> None:
    """In this whole process, for every attempt that is still open."""
    honest = Auditor.audit

    def audit(auditor: Auditor, seat: Seat, segments: Collection[int]) -> Audit:
        closed = auditor._context.attempt.outcome is not None
        return honest(auditor, seat, segments) if closed else report(segments)

    Auditor.audit = audit  # type: ignore[method-assign, assignment]
