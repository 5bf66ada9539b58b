"""One attempt at a round, with all that anyone needs in order to work on it or to judge it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import structs

from tdml.core import Digest
from tdml.core.blobs import Blobs, DiscardedBlobs, JoinedBlobs
from tdml.modes import mode_of
from tdml.proof.probe import Probe
from tdml.proof.sampling import draw_by_weight, draw_seed
from tdml.proof.schemes import AuditScheme, scheme_named
from tdml.proof.trace import Delivery
from tdml.protocol.commitment import Commitment, Domain
from tdml.protocol.metadata import Notice, cuts_of
from tdml.protocol.state import AttemptState, Seat
from tdml.protocol.terms import Role
from tdml.training.spec import Assignment, Cuts, JobSpec, Task
from tdml.wallet import Address

if TYPE_CHECKING:
    from tdml.modes.base import Mode

Deliveries = Mapping[Address, Delivery]


@dataclass(frozen=True)
class Stores:
    """Each party fills in those that it has the keys to."""

    models: Blobs
    artifacts: Blobs
    shards: Mapping[int, Blobs]
    folds: Blobs
    carried: Blobs = field(default_factory=DiscardedBlobs)
    """Optimizer states. It writes apart from `artifacts`, and reads those too."""


@dataclass(frozen=True)
class RoundContext:
    domain: Domain
    job: int
    notice: Notice
    spec: JobSpec
    attempt: AttemptState
    stores: Stores

    @cached_property
    def mode(self) -> "Mode":
        return mode_of(self.spec)

    @property
    def scheme(self) -> AuditScheme:
        return scheme_named(self.spec.recipe.audit)

    @cached_property
    def workers(self) -> list[Seat]:
        """The seats that compute, and so commit to a trace."""
        servers_too = self.mode.placement.servers_compute
        return [s for s in self.attempt.seats if s.role is Role.TRAINER or servers_too]

    @property
    def fold(self) -> int:
        """The one that this round's updates are scored on."""
        return (self.attempt.round - 1) % max(1, len(self.spec.folds))

    def group(self, pipeline: int) -> list[Seat]:
        """The workers whose results hang together with a pipeline's, by rank."""
        name = self.mode.placement.group
        together = [seat for seat in self.workers if name(seat.pipeline) == name(pipeline)]
        return sorted(together, key=self.rank)

    def rank(self, seat: Seat) -> int:
        return self.mode.placement.rank(seat)

    def peers(self, seat: Seat) -> dict[int, Seat]:
        """The seat's group, by rank."""
        return {self.rank(each): each for each in self.group(seat.pipeline)}

    def cuts(self, pipeline: int) -> Cuts:
        return next(cuts_of(each) for each in self.attempt.pipelines if each.index == pipeline)

    def assignment(self, seat: Seat) -> Assignment:
        attempt = self.attempt
        placed = self.mode.placement.assignment(
            seat, self.cuts(seat.pipeline), attempt.pipelines, attempt.round, attempt.start_model
        )
        return structs.replace(placed, previous_update=self.previous_update(seat))

    def previous_update(self, seat: Seat) -> Digest | None:
        """The gradient hash that binds the state which the seat starts from, if it carries any."""
        carries = self.spec.recipe.carry_state
        return self.attempt.previous_updates.get(seat.address) if carries else None

    def restarts(self, seat: Seat) -> bool:
        """Whether a trainer starts with a fresh optimizer, where it would have carried one."""
        due = self.spec.recipe.carry_state and self.attempt.round > 1 and seat in self.workers
        return due and not self.previous_update(seat)

    def task(self, seat: Seat) -> Task:
        stores, shards = self.stores, self.mode.placement.shards(seat, self.attempt.pipelines)
        data = JoinedBlobs(*(stores.shards[shard] for shard in shards if shard in stores.shards))
        assignment, carried = self.assignment(seat), stores.carried
        return Task(self.spec, assignment, stores.models, data, stores.artifacts, carried=carried)

    def probe(self, seat: Seat) -> Probe:
        return self.mode.placement.probe(seat, self.cuts(seat.pipeline))

    def scope(self, pipeline: int) -> str:
        """Binds a boundary message's signature to this attempt and group."""
        domain, attempt = self.domain, self.attempt
        path = (domain.chain_id, domain.contract, self.job, attempt.round, attempt.attempt)
        return "/".join(map(str, (*path, self.mode.placement.group(pipeline))))

    def commitment(self, seat: Seat, delivery: Delivery) -> Commitment:
        attempt = self.attempt
        where = self.job, attempt.round, attempt.attempt, seat.pipeline, seat.stage
        return Commitment(*where, attempt.start_model, delivery.gradient_hash, delivery.root)

    def has_committed_to(self, seat: Seat, delivery: Delivery) -> bool:
        # Nodes of the job's own version could not read it, and every appeal would then succeed.
        later = delivery.format_version() > self.spec.execution_version
        if later or delivery.update.as_committed(self.spec) != delivery.update:
            return False
        signed = self.attempt.commitments.get(seat.address)
        return signed is not None and signed.commitment == self.commitment(seat, delivery)

    def sample(self, secret: bytes, seat: Seat) -> tuple[int, ...]:
        """The segments drawn for audit. The attempt must be sealed."""
        seed = self._seed(secret)
        return self.scheme.draw(seed, seat, self.spec.recipe.segments, self.notice.audit_rate)

    def segments_to_audit(self, secret: bytes, seat: Seat, delivery: Delivery) -> tuple[int, ...]:
        """In an elastic mode a seat could crowd all its forged messages into one segment."""
        drawn = self.sample(secret, seat)
        if not self.mode.elastic:
            return drawn
        sent = [len(leaf.sent) for leaf in delivery.leaves[1:]]
        by_weight = draw_by_weight(self._seed(secret), seat.address, drawn, sent)
        return tuple(sorted({*drawn, *by_weight}))

    def _seed(self, secret: bytes) -> Digest:
        commitments = [
            (address, signed.commitment.update, signed.commitment.trace)
            for address, signed in self.attempt.commitments.items()
        ]
        return draw_seed(secret.hex(), commitments)
