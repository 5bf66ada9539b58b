"""One attempt at a round, with all that anyone needs in order to work on it or to judge it."""

from collections.abc import Mapping
from dataclasses import dataclass

from tdml.blobs import Blobs, DiscardedBlobs
from tdml.proof.probe import Probe
from tdml.proof.sampling import draw_seed, draw_segments
from tdml.proof.trace import Delivery
from tdml.protocol.commitment import Commitment, Domain
from tdml.protocol.notices import Notice, cuts_of
from tdml.protocol.state import AttemptState, Seat
from tdml.protocol.terms import Role
from tdml.training.spec import Assignment, Cuts, JobSpec, Task
from tdml.wallet import Address

Deliveries = Mapping[Address, Delivery]


@dataclass(frozen=True)
class Stores:
    """Each party fills in those that it has the keys to."""

    models: Blobs
    work: Blobs
    shards: Mapping[int, Blobs]
    folds: Blobs


@dataclass(frozen=True)
class Case:
    domain: Domain
    job: int
    notice: Notice
    spec: JobSpec
    attempt: AttemptState
    stores: Stores

    @property
    def workers(self) -> list[Seat]:
        """The seats that compute, and so commit to a trace."""
        return [seat for seat in self.attempt.seats if seat.role is Role.TRAINER]

    def crew(self, pipeline: int) -> list[Seat]:
        """A pipeline's workers, in stage order."""
        return [seat for seat in self.workers if seat.pipeline == pipeline]

    def cuts(self, pipeline: int) -> Cuts:
        return next(cuts_of(each) for each in self.attempt.pipelines if each.index == pipeline)

    def assignment(self, seat: Seat) -> Assignment:
        attempt, cuts = self.attempt, self.cuts(seat.pipeline)
        return Assignment(attempt.round, seat.pipeline, seat.stage, cuts, attempt.start_model)

    def task(self, seat: Seat) -> Task:
        data = self.stores.shards.get(seat.pipeline, DiscardedBlobs())
        return Task(self.spec, self.assignment(seat), self.stores.models, data, self.stores.work)

    def probe(self, seat: Seat) -> Probe:
        return Probe.of(self.spec, seat.pipeline, self.cuts(seat.pipeline), seat.stage)

    def scope(self, pipeline: int) -> str:
        """Binds a boundary message's signature to this attempt and pipeline."""
        domain, attempt = self.domain, self.attempt
        place = (domain.chain_id, domain.contract, self.job, attempt.round, attempt.attempt)
        return "/".join(map(str, (*place, pipeline)))

    def commitment(self, seat: Seat, delivery: Delivery) -> Commitment:
        attempt = self.attempt
        return Commitment(
            self.job,
            attempt.round,
            attempt.attempt,
            seat.pipeline,
            seat.stage,
            attempt.start_model,
            delivery.gradient_hash,
            delivery.root,
        )

    def has_committed_to(self, seat: Seat, delivery: Delivery) -> bool:
        signed = self.attempt.commitments.get(seat.address)
        return signed is not None and signed.commitment == self.commitment(seat, delivery)

    def sample(self, secret: bytes, seat: Seat) -> tuple[int, ...]:
        """The segments drawn for audit. The attempt must be sealed."""
        commitments = [
            (address, signed.commitment.update, signed.commitment.trace)
            for address, signed in self.attempt.commitments.items()
        ]
        seed = draw_seed(secret.hex(), commitments)
        return draw_segments(seed, seat.address, self.spec.recipe.segments, self.notice.audit_rate)
