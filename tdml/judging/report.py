"""The validator's account of one attempt at a round. The chain holds its digest."""

from msgspec import field

from tdml.core import Digest, Record, encode
from tdml.proof.trace import Delivery, Numerics
from tdml.protocol.commitment import Domain
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Verdict
from tdml.training.evaluation import Score
from tdml.wallet import Address, Wallet, recover


class Enrolment(Record, frozen=True):
    """A trainer's signed word on its arithmetic in one job."""

    numerics: Numerics
    signature: bytes

    @staticmethod
    def sign(numerics: Numerics, domain: Domain, job: int, wallet: Wallet) -> "Enrolment":
        return Enrolment(numerics, wallet.sign("enrolment", encode((domain, job, numerics))))

    def signer(self, domain: Domain, job: int) -> Address | None:
        return recover("enrolment", encode((domain, job, self.numerics)), self.signature)

    def differs_from(self, delivery: Delivery) -> bool:
        return self.numerics != delivery.numerics


class FraudProof(Record, frozen=True):
    """The leaf that a replay contradicts, with proof that the seat's commitment covers it."""

    segment: int
    claimed: Digest
    proof: tuple[Digest, ...]
    inputs: tuple[Digest, ...] = ()
    """The boundary tensors that the replay had, up to the end of that segment."""


class Audit(Record, frozen=True):
    failure: Reason | None = None
    detail: str = ""
    replayed: tuple[int, ...] = ()
    exact: bool = False
    """Whether those segments were compared to the bit."""
    fraud_proof: FraudProof | None = field(default=None, name="exhibit")
    orphans: tuple[Digest, ...] = ()
    """Inputs from peers that left no trace, which nobody could therefore rebuild."""
    carried: tuple[Digest, ...] = ()
    """The blobs of state that its replay began from: for a conviction, or a whole round's audit."""
    forged_round: int | None = None
    """The earlier round that a conviction for a forged state rests on."""
    rounds_to_rebuild: int | None = None
    """Where whole rounds are audited, how many lie between the evidence and its ending state."""

    def clears(self, segments: int) -> bool:
        """Whether all of a round of so many segments has replayed to the bit."""
        return self.exact and not self.failure and len(self.replayed) == segments


class Finding(Record, frozen=True):
    address: Address
    reason: Reason
    audit: Audit = Audit()
    sampled: tuple[int, ...] = ()
    suspicion: str = ""
    divergence: float | None = None
    delivery: Digest | None = None
    enrolment: Enrolment | None = None
    """For a seat that did not deliver, or that delivered under other numerics than these."""
    restarted: bool = False
    """Whether it began the round with a fresh optimizer, in a job that carries state."""

    @property
    def verdict(self) -> Verdict:
        return self.reason.verdict

    def evidence(self, delivery: Delivery) -> list[Digest]:
        """What a validator must keep: the update, and what a replay of it could not rebuild."""
        inputs = self.audit.fraud_proof.inputs if self.audit.fraud_proof else ()
        return [*delivery.update.digests, *inputs, *self.audit.orphans, *self.audit.carried]


class Rollback(Record, frozen=True):
    """The model goes back to the start of `round`, the first to aggregate forged work."""

    round: int
    seat: Address
    """The convict whose earlier rounds were replayed."""
    forged_round: int
    """The round that does not replay: that one, or one whose optimizer state was carried to it."""
    forger: Address
    """Whose trace does not replay: the convict's, or that of a stage which fed it."""
    detail: str = ""
    carried: tuple[Digest, ...] = ()
    """The blobs of optimizer state that the replay started from, among this attempt's work."""


class UpdateNorms(Record, frozen=True):
    """How far each pipeline's update would move the weights, and how far one may unreplayed."""

    by_pipeline: dict[int, float]
    bound: float | None
    clipped: tuple[int, ...] = ()
    """The eligible pipelines that are beyond the bound, and could not be replayed."""

    @property
    def oversized(self) -> set[int]:
        bound = self.bound
        return {n for n, norm in self.by_pipeline.items() if bound is not None and norm > bound}

    @property
    def scales(self) -> dict[int, float]:
        """By pipeline, what a clipped update is multiplied by."""
        over = self.oversized.intersection(self.clipped)
        return {pipeline: (self.bound or 0) / self.by_pipeline[pipeline] for pipeline in over}


class Report(Record, frozen=True):
    model: Digest
    """The starting model again, if the round did not advance."""
    score: Score | None
    """The new model's, or None if the round did not advance."""
    fold: int
    scores: dict[int, Score]
    """By pipeline, on that fold."""
    eligible: tuple[int, ...]
    """The pipelines that were whole, finite and passed their audits."""
    aggregated: tuple[int, ...]
    findings: tuple[Finding, ...]
    train_loss: float | None = None
    """The mean of those in the aggregated updates."""
    rollback: Rollback | None = None
    """With one, the round does not advance."""
    norms: UpdateNorms | None = None

    # Each report hands these on to the next.
    median_norm: float | None = None
    """That of the last round that stands, from which the next one's bound follows."""
    replayed_through: dict[Address, int] = field(default_factory=dict)
    """For some seats, the round up to which all of its work has been replayed in full."""
    offline: tuple[Address, ...] = ()
    """The seats that have been offline for an audit in this job, which is excused once."""

    LATEST_FORMAT = 2

    def format_version(self) -> int:
        later = (
            (f.restarted, f.audit.carried, f.audit.forged_round, f.audit.rounds_to_rebuild)
            for f in self.findings
        )
        optional = self.train_loss, self.rollback, self.norms, self.median_norm
        given = any(each is not None for each in optional) or self.replayed_through or self.offline
        return 2 if given or any(map(any, later)) else 1

    @property
    def advanced(self) -> bool:
        return self.score is not None

    @property
    def scales(self) -> dict[int, float]:
        return self.norms.scales if self.norms else {}

    def finding(self, address: Address) -> Finding | None:
        return next((finding for finding in self.findings if finding.address == address), None)
