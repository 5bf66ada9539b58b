"""A validator's signed word that it holds a seat's whole update.

The chain shows only that a seat committed. With this, a seat that is judged `absent` can show a
panel that it delivered. Without it, the verdict stands.
"""

from tdml.core import encode
from tdml.core.records import OpenRecord
from tdml.protocol.accounts import author_of
from tdml.protocol.commitment import Domain
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, JobState
from tdml.wallet import Address, Wallet, recover

_PURPOSE = "acknowledgement"


class Acknowledgement(OpenRecord, frozen=True):
    signature: bytes
    """It goes on the chain as it is, as an appeal's evidence."""

    @staticmethod
    def sign(
        domain: Domain, job: int, attempt: AttemptState, seat: Address, wallet: Wallet
    ) -> "Acknowledgement":
        return Acknowledgement(wallet.sign(_PURPOSE, _message(domain, job, attempt, seat)))

    def signer(
        self, domain: Domain, job: int, attempt: AttemptState, seat: Address
    ) -> Address | None:
        return recover(_PURPOSE, _message(domain, job, attempt, seat), self.signature)


def absence_stands(
    job: JobState, attempt: AttemptState, seat: Address, domain: Domain, evidence: bytes
) -> bool:
    """Whether a seat that committed and was judged `absent` loses an appeal with that evidence."""
    if Acknowledgement(evidence).signer(domain, job.id, attempt, seat) != author_of(job, attempt):
        return True
    if attempt.outcome is None or attempt.outcome.reasons[seat] != Reason.NOT_OPENED:
        return False
    # That takes a warning: a challenge, or an earlier audit for which the seat was offline.
    first = next(each for each in job.past_work if seat in each.commitments)
    return seat in attempt.challenges or first.opened != attempt.opened


def _message(domain: Domain, job: int, attempt: AttemptState, seat: Address) -> bytes:
    """It names the commitment, since a reorg can reopen an attempt under the same number."""
    signed = attempt.commitments.get(seat)
    return encode((domain, job, attempt.round, attempt.attempt, seat, signed and signed.commitment))
