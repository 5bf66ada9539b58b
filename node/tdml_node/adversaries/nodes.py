"""Daemons that cheat, stall or lie."""

import contextlib
from functools import partial

from msgspec import structs

from tdml.core import AbandonedError, TdmlError, digest_of
from tdml.judging.context import RoundContext
from tdml.proof.trace import Delivery
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.protocol.terms import Role
from tdml.services import messages
from tdml.services.relay_frames import Parcel
from tdml_node.adversaries import ADVERSARIES
from tdml_node.adversaries.empty_standby import EmptyStandbyNode
from tdml_node.adversaries.rounds import cheat
from tdml_node.adversaries.serving import LIES, LyingTrainer
from tdml_node.adversaries.sleeper import SleeperSeat
from tdml_node.adversaries.stalling import StallingSeat, UnopeningSeat
from tdml_node.adversaries.validators import HostileValidator
from tdml_node.compute.seat_session import SeatSession
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Node
from tdml_node.runtime.seat_appeals import SeatAppeals
from tdml_node.server.daemon import Server
from tdml_node.server.mailboxes import Mailboxes
from tdml_node.settings import NodeSettings
from tdml_node.trainer.daemon import Trainer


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


class _UndeliveringSeat(SeatSession):
    """It commits, and hands in nothing that an audit could find fault with."""

    def deliver(self, attempt: AttemptState, delivery: Delivery) -> None:
        raise AbandonedError("It keeps its update.")


class _HopefulAppeals(SeatAppeals):
    def can_win(self, job: JobState, attempt: AttemptState, evidence: bytes) -> bool:
        return job.terms.has_panel


_SEATS: dict[str, tuple[type[SeatSession], str | None]] = {
    "silent": (_SilentSeat, None),
    "slow": (_SlowSeat, None),
    "stonewall": (_StonewallingSeat, "alie"),
    "open-nothing": (UnopeningSeat, None),
    "stall": (StallingSeat, "lazy"),
    "sleeper": (SleeperSeat, None),
    "never-deliver": (_UndeliveringSeat, None),
    "equivocate": (_EquivocatingSeat, None),
}


class _HostileTrainer(Trainer):
    adversary = ""

    def take_seat(self, job: JobState) -> SeatSession:
        kind, attack = _SEATS.get(self.adversary, (SeatSession, self.adversary))
        seat = kind(self, job, *self.equipment(job))
        if attack:
            seat.round_function = partial(cheat, attack)
        return seat


class _AlteringMailboxes(Mailboxes):
    def find(self, sender: int, receiver: int, sequence: int) -> Parcel | None:
        if not (parcel := super().find(sender, receiver, sequence)):
            return None
        altered = bytearray(b"".join(parcel.pieces))
        altered[len(altered) // 2] ^= 1
        return parcel._replace(pieces=[altered])


class _WithholdingMailboxes(Mailboxes):
    def find(self, sender: int, receiver: int, sequence: int) -> Parcel | None:
        return None if sequence else super().find(sender, receiver, sequence)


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


_MAILBOXES = {"alter-relay": _AlteringMailboxes, "withhold-relay": _WithholdingMailboxes}


def hostile_node(name: str, settings: NodeSettings, host: Host) -> Node:
    if name not in ADVERSARIES[settings.role]:
        known = ", ".join(ADVERSARIES[settings.role])
        raise TdmlError(f"No {settings.role} adversary is called {name!r}. Choose from: {known}.")
    if name == "empty-standby":
        return EmptyStandbyNode(settings, host)
    if settings.role is Role.VALIDATOR:
        return HostileValidator(name, settings, host)
    node: _HostileTrainer | _HostileServer | LyingTrainer
    if settings.role is Role.SERVER:
        node = _HostileServer(settings, host)
        node.relay.mailboxes_type = _MAILBOXES.get(name, Mailboxes)
    elif name in LIES:
        node = LyingTrainer(settings, host)
    else:
        node = _HostileTrainer(settings, host)
        if name == "never-deliver":
            node._appeals = _HopefulAppeals(node)
    node.adversary = name
    return node
