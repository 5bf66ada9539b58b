"""What the owner signs about a batch, and what each stage of a replica signs in answer."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from tdml.core import Digest, Record, encode
from tdml.protocol.commitment import Domain
from tdml.training.spec import Cuts
from tdml.wallet import Address, Wallet, recover

Number = Annotated[int, Meta(ge=0, lt=2**53)]


class Request(Record, frozen=True, array_like=True):
    """With no rows it is a ping, which only carries `accepted_rows`."""

    job: Number
    pipeline: Number
    number: Number
    """Unique in the service. It seeds what the graph draws at random."""
    rows: Number
    input: Digest
    """Of the packed columns."""
    accepted_rows: Number
    """All that this pipeline has answered since the service began. The owner owes for them."""

    def sign(self, domain: Domain, wallet: Wallet) -> "SignedRequest":
        return SignedRequest(self, wallet.sign(_purpose("request", domain), encode(self)))


class SignedRequest(Record, frozen=True, array_like=True):
    request: Request
    signature: bytes

    def signer(self, domain: Domain) -> Address | None:
        return recover(_purpose("request", domain), encode(self.request), self.signature)

    def is_from(self, owner: Address, job: int, pipeline: int, domain: Domain) -> bool:
        meant = (self.request.job, self.request.pipeline) == (job, pipeline)
        return meant and self.signer(domain) == owner


class Answer(Record, frozen=True, array_like=True):
    """It names all that a replay needs, so it convicts by itself if the output is wrong."""

    job: Number
    number: Number
    rows: Number
    cuts: Cuts
    stage: Number
    numerics: Digest
    """Of the `Numerics` that the seat enrolled with."""
    input: Digest
    output: Digest | None
    """None if the graph raised an error on this input."""

    def sign(self, domain: Domain, wallet: Wallet) -> "SignedAnswer":
        return SignedAnswer(self, wallet.sign(_purpose("answer", domain), encode(self)))


class SignedAnswer(Record, frozen=True, array_like=True):
    answer: Answer
    signature: bytes

    def signer(self, domain: Domain) -> Address | None:
        return recover(_purpose("answer", domain), encode(self.answer), self.signature)


class Replica(Record, frozen=True):
    """A pipeline that is bonded in the open window. `trainers` and `numerics` are by stage."""

    pipeline: Number
    server: Address
    trainers: tuple[Address, ...]
    cuts: Cuts
    numerics: tuple[Digest, ...]

    def flaw_in(
        self, answers: Sequence[SignedAnswer], request: Request, domain: Domain
    ) -> str | None:
        """Why these are not the answers of its first stages to `request`, each fed by the last."""
        if len(answers) > len(self.trainers):
            return "there are more answers than stages"
        fed: Digest | None = request.input
        for stage, signed in enumerate(answers):
            if fed is None:
                return f"stage {stage} answered after a failure"
            place = request.job, request.number, request.rows, self.cuts, stage
            if signed.answer != Answer(*place, self.numerics[stage], fed, signed.answer.output):
                return f"stage {stage} answered another request, or with other numerics"
            if signed.signer(domain) != self.trainers[stage]:
                return f"stage {stage} did not sign its answer"
            fed = signed.answer.output
        return None


def _purpose(kind: str, domain: Domain) -> str:
    return f"serving {kind} {domain.chain_id} {domain.contract}"
