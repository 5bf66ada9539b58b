"""Daemons that cheat, stall or lie."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec import structs

from tdml.core import AbandonedError, Bytes, TdmlError, decode, digest_of
from tdml.judging.audit import Auditor
from tdml.judging.context import RoundContext
from tdml.judging.judge import Judge
from tdml.judging.report import Audit, Finding, FraudProof, Report
from tdml.proof import merkle
from tdml.proof.trace import Delivery, Envelope
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.protocol.terms import Role
from tdml.rpc.errors import NotYetError
from tdml.services import messages
from tdml.wallet import Address
from tdml_node.adversaries import ADVERSARIES
from tdml_node.adversaries.empty_standby import EmptyStandbyNode
from tdml_node.adversaries.rounds import cheat
from tdml_node.adversaries.sleeper import SleeperSeat
from tdml_node.adversaries.stalling import StallingSeat, UnopeningSeat
from tdml_node.compute.seat_session import SeatSession
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Node
from tdml_node.server.daemon import Server
from tdml_node.server.relay import Relay
from tdml_node.settings import NodeSettings
from tdml_node.trainer.daemon import Trainer
from tdml_node.validator.coordinator import JobCoordinator
from tdml_node.validator.daemon import Validator
from tdml_node.validator.uploads import RoundUploads


class _SilentSeat(SeatSession):
    def compute(self, context: RoundContext, seat: Seat) -> Delivery:
        raise AbandonedError("It does nothing.")


class _SlowSeat(SeatSession):
    def commit(self, attempt: AttemptState, seat: Seat, signed: SignedCommitment) -> None:
        self.node.watch.wait(lambda: not self.open(attempt), until=attempt.commit_deadline + 2)
        super().commit(attempt, seat, signed)


class _StonewallingSeat(SeatSession):
    """Hands in its update, and then opens nothing and answers nothing."""

    def open_blobs(self, attempt: AttemptState, digests: tuple[str, ...]) -> None:
        raise AbandonedError("It has gone quiet.")

    def answer(self, attempt: AttemptState) -> None:
        self.node.watch.wait(lambda: not self.open(attempt))


class _EquivocatingSeat(SeatSession):
    def commit(self, attempt: AttemptState, seat: Seat, signed: SignedCommitment) -> None:
        super().commit(attempt, seat, signed)
        node, other = self.node, structs.replace(signed.commitment, update=digest_of(b"another"))
        server = node.directory.peer(attempt.pipeline(seat.pipeline).server)  # type: ignore[union-attr, arg-type]
        second = other.sign(node.contracts.domain, node.wallet)
        server.call(messages.SUBMIT_COMMITMENT, second, timeout=messages.CALL_SECONDS)


_SEATS: dict[str, tuple[type[SeatSession], str | None]] = {
    "silent": (_SilentSeat, None),
    "slow": (_SlowSeat, None),
    "stonewall": (_StonewallingSeat, "alie"),
    "open-nothing": (UnopeningSeat, None),
    "stall": (StallingSeat, "lazy"),
    "sleeper": (SleeperSeat, None),
    "equivocate": (_EquivocatingSeat, None),
}


class _HostileTrainer(Trainer):
    adversary = ""

    def take_seat(self, job: JobState) -> SeatSession:
        kind, attack = _SEATS.get(self.adversary, (SeatSession, self.adversary))
        seat = kind(self, job, self.profile, self.new_worker())
        if attack:
            seat.round_function = partial(cheat, attack)
        return seat


class _AlteringRelay(Relay):
    def receive(
        self, caller: Address, request: messages.ReceiveRequest, payload: Iterator[bytes]
    ) -> tuple[Envelope, Iterable[Bytes]]:
        envelope, pieces = super().receive(caller, request, payload)
        altered = bytearray(b"".join(pieces))
        altered[len(altered) // 2] ^= 1
        return envelope, [altered]


class _WithholdingRelay(Relay):
    def receive(
        self, caller: Address, request: messages.ReceiveRequest, payload: Iterator[bytes]
    ) -> tuple[Envelope, Iterable[Bytes]]:
        if request.sequence:
            raise NotYetError("That message has not come yet.")
        return super().receive(caller, request, payload)


class _HostileServer(Server):
    adversary = ""

    def take_seat(self, job: JobState) -> SeatSession:
        seat = super().take_seat(job)
        if self.adversary == "bad-weights":
            seat.round_function = partial(cheat, self.adversary)
        return seat

    def commit(self, job: int, commitments: list[SignedCommitment]) -> None:
        attempt = self.job(job).current
        if self.adversary == "swap-update":
            swapped = [
                structs.replace(
                    each, commitment=structs.replace(each.commitment, update=digest_of(b""))
                )
                for each in commitments
            ]
            with contextlib.suppress(TdmlError):
                super().commit(job, swapped)
        elif self.adversary != "withhold-commitments":
            super().commit(job, commitments)
        self.watch.wait(lambda: self.job(job).current is not attempt)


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
    return structs.replace(report, findings=findings, eligible=eligible)


_LIES: dict[str, Callable[[Report, RoundContext], Report]] = {
    "false-conviction": partial(_blame_one, Reason.REPLAY_MISMATCH),
    "withhold-wages": partial(_blame_one, Reason.NO_EXACT_REPLAY),
    "false-model": lambda report, context: structs.replace(
        report, model=context.attempt.start_model
    ),
}


class _LyingCoordinator(JobCoordinator):
    lie: Callable[[Report, RoundContext], Report]

    def judge(self, judge: Judge, sealed: AttemptState, uploads: RoundUploads) -> Report:
        report = super().judge(judge, sealed, uploads)
        return self.lie(report, uploads.context) if sealed.round == sealed.attempt == 1 else report


class _HostileValidator(Validator):
    adversary = ""

    def new_coordinator(self, job: int) -> JobCoordinator:
        if self.adversary == "blind":  # it passes every audit without looking
            Auditor.audit = lambda *_: Audit()  # type: ignore[method-assign]
            return super().new_coordinator(job)
        coordinator = _LyingCoordinator(self.service, job)
        coordinator.lie = _LIES[self.adversary]
        return coordinator


_RELAYS = {"alter-relay": _AlteringRelay, "withhold-relay": _WithholdingRelay}


def hostile_node(name: str, settings: NodeSettings, host: Host) -> Node:
    if name not in ADVERSARIES[settings.role]:
        known = ", ".join(ADVERSARIES[settings.role])
        raise TdmlError(f"No {settings.role} adversary is called {name!r}. Choose from: {known}.")
    if name == "empty-standby":
        return EmptyStandbyNode(settings, host)
    node: _HostileTrainer | _HostileServer | _HostileValidator
    if settings.role is Role.SERVER:
        node = _HostileServer(settings, host)
        node.relay = _RELAYS.get(name, Relay)(node)
    else:
        node = (_HostileTrainer if settings.role is Role.TRAINER else _HostileValidator)(
            settings, host
        )
    node.adversary = name
    return node
