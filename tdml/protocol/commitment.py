"""What a seat signs about its work in a round (EIP-712), exactly as the contracts check it."""

from functools import lru_cache
from typing import Annotated

from eth_hash.auto import keccak
from eth_keys.constants import SECPK1_N
from msgspec import Meta

from tdml.core import Digest, Record
from tdml.wallet import Address, Wallet, recover_hash

SERVER_STAGE = 255
"""The stage in a server's own commitment. Trainers' stages count from 0."""

_DOMAIN_TYPE = keccak(
    b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
)
_COMMITMENT_TYPE = keccak(
    b"Commitment(uint256 job,uint32 round,uint8 attempt,uint8 pipeline,uint8 stage,"
    b"bytes32 model,bytes32 update,bytes32 trace)"
)

_Byte = Annotated[int, Meta(ge=0, le=255)]
_Count = Annotated[int, Meta(ge=0, lt=2**32)]


class Domain(Record, frozen=True):
    """A signature is good for one chain and one jobs contract."""

    chain_id: int
    contract: Address


class Commitment(Record, frozen=True):
    job: _Count
    round: _Count
    attempt: _Byte
    pipeline: _Byte
    stage: _Byte
    model: Digest
    """The round's starting model."""
    update: Digest
    """The gradient hash."""
    trace: Digest
    """The Merkle root of the trace."""

    def signing_hash(self, domain: Domain) -> bytes:
        numbers = _words(self.job, self.round, self.attempt, self.pipeline, self.stage)
        digests = bytes.fromhex(self.model + self.update + self.trace)
        body = keccak(_COMMITMENT_TYPE + numbers + digests)
        return keccak(b"\x19\x01" + _separator(domain) + body)

    def sign(self, domain: Domain, wallet: Wallet) -> "SignedCommitment":
        return SignedCommitment(self, wallet.sign_hash(self.signing_hash(domain)))


class SignedCommitment(Record, frozen=True):
    commitment: Commitment
    signature: bytes

    def recover(self, domain: Domain) -> Address | None:
        """Who signed, or None if the contracts would refuse the signature."""
        # The contracts refuse the mirror image of a signature. Accepting it here would let one
        # trainer make its server's whole batch revert.
        if int.from_bytes(self.signature[32:64]) > SECPK1_N // 2:
            return None
        return recover_hash(self.commitment.signing_hash(domain), self.signature)


def hash_secret(secret: bytes) -> Digest:
    """What a validator posts when it opens a round, to bind itself to a 32-byte secret."""
    return keccak(secret).hex()


@lru_cache(maxsize=16)
def _separator(domain: Domain) -> bytes:
    deployment = _words(domain.chain_id, int(domain.contract, 16))
    return keccak(_DOMAIN_TYPE + keccak(b"TDML") + keccak(b"1") + deployment)


def _words(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(32) for number in numbers)
