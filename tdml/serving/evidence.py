"""What a service's validator must be able to show for a conviction."""

from msgspec import field

from tdml.core import FormatError, Record, digest_record
from tdml.proof.trace import Numerics
from tdml.protocol.commitment import Domain
from tdml.serving.answers import SignedAnswer
from tdml.serving.inference import batch_shape
from tdml.training.spec import JobSpec
from tdml.wallet import Address


class Claim(Record, frozen=True):
    """One stage's signed answer, with the numerics that it names.

    With the blob of the stage's own input it can be replayed alone. So it stays true or false
    whatever the other stages did, and whatever the seat has enrolled with since.
    """

    signed: SignedAnswer
    numerics: Numerics

    def flaw(self, seat: Address, job: int, spec: JobSpec, domain: Domain) -> str | None:
        """Why this is no answer of that seat's which could be replayed, if it is none."""
        answer = self.signed.answer
        if self.signed.signer(domain) != seat:
            return "the seat did not sign the answer"
        if answer.job != job:
            return "the answer is from another job"
        if answer.numerics != digest_record(self.numerics):
            return "the answer names other numerics"
        try:
            spec.check_cuts(answer.cuts)
            batch_shape(spec, answer.rows)
        except FormatError as error:
            return f"the answer does not fit the job. {error}".rstrip(".")
        return None if answer.stage < len(answer.cuts) else "the answer names no stage"


class WindowReport(Record, frozen=True):
    """The validator's account of one window. The chain holds its digest."""

    wrong_answers: dict[Address, Claim] = field(default_factory=dict)
    """One for each seat that it convicts. Their inputs lie in the vault of reports."""
    replayed: int = 0
    """The samples that it has replayed since the service began, on its own word."""
    dropped: int = 0
    """Those that it took and could not replay."""
