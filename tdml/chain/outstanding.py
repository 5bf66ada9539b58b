"""A transaction on its way to the chain: what the journal holds, and how it is signed."""

import rlp  # type: ignore[import-untyped]
from eth_utils.crypto import keccak

from tdml.records import Record
from tdml.wallet import Address, Wallet


class Call(Record, frozen=True):
    to: Address | None
    data: bytes
    value: int

    def as_json(self, sender: Address) -> dict[str, str]:
        fields = {"from": sender, "data": "0x" + self.data.hex(), "value": hex(self.value)}
        return fields | {"to": self.to} if self.to else fields


class Fees(Record, frozen=True):
    tip_wei: int
    cap_wei: int


class Outstanding(Record, frozen=True):
    """A call at one nonce. Signing is deterministic, so each offer names one transaction."""

    chain_id: int
    address: Address
    call: Call
    nonce: int
    gas: int
    offers: tuple[Fees, ...]
    after_block: int

    def signed(self, wallet: Wallet) -> str:
        """The latest offer, ready to broadcast."""
        return "0x" + self._sign(wallet, self.offers[-1]).hex()

    def hashes(self, wallet: Wallet) -> list[str]:
        return ["0x" + keccak(self._sign(wallet, fees)).hex() for fees in self.offers]

    def _sign(self, wallet: Wallet, fees: Fees) -> bytes:
        # The EIP-1559 envelope is spelt out because eth_account takes over half a second to import.
        to = bytes.fromhex(self.call.to[2:]) if self.call.to else b""
        fields: list[object] = [self.chain_id, self.nonce, fees.tip_wei, fees.cap_wei, self.gas]
        fields += [to, self.call.value, self.call.data, []]
        signature = wallet.sign_hash(keccak(b"\x02" + rlp.encode(fields)))
        r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:64])
        return b"\x02" + bytes(rlp.encode([*fields, signature[64] - 27, r, s]))
