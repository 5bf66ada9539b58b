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
    """For a conviction, the blobs of optimizer state that its replay started from."""
    forged_round: int | None = None
    """The earlier round that a conviction for a forged state rests on."""


class Finding(Record, frozen=True):
    address: Address
    reason: Reason
    audit: Audit = Audit()
    sampled: tuple[int, ...] = ()
    suspicion: str = ""
    divergence: float | None = None
    delivery: Digest | None = None
    enrolment: Enrolment | None = None
    """For a seat that committed and did not deliver, so that a panel can redo its work."""
    restarted: bool = False
    """Whether it began the round with a fresh optimizer, in a job that carries state."""

    @property
    def verdict(self) -> Verdict:
        return self.reason.verdict

    def evidence(self, delivery: Delivery) -> list[Digest]:
        """What a validator must keep: the update, and what a replay of it could not rebuild."""
        inputs = self.audit.fraud_proof.inputs if self.audit.fraud_proof else ()
        return [*delivery.update.digests, *inputs, *self.audit.orphans, *self.audit.carried]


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

    LATEST_FORMAT = 2

    def format_version(self) -> int:
        later = ((f.restarted, f.audit.carried, f.audit.forged_round) for f in self.findings)
        return 2 if any(map(any, later)) or self.train_loss is not None else 1

    @property
    def advanced(self) -> bool:
        return self.score is not None

    def finding(self, address: Address) -> Finding | None:
        return next((finding for finding in self.findings if finding.address == address), None)
