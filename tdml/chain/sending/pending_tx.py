"""A transaction on its way to the chain, as the journal holds it."""

from typing import Any

from eth_account import Account
from eth_account.datastructures import SignedTransaction

from tdml.core import Record
from tdml.wallet import Address, Wallet


class ContractCall(Record, frozen=True):
    to: Address | None
    data: bytes
    value: int

    def as_json(self, sender: Address) -> dict[str, str]:
        fields = {"from": sender, "data": "0x" + self.data.hex(), "value": hex(self.value)}
        return fields | {"to": self.to} if self.to else fields


class Fees(Record, frozen=True):
    tip_wei: int
    cap_wei: int


class PendingTransaction(Record, frozen=True):
    """A call at one nonce. Signing is deterministic, so each offer names one transaction."""

    chain_id: int
    address: Address
    call: ContractCall
    nonce: int
    gas: int
    offers: tuple[Fees, ...]
    after_block: int

    def sign(self, wallet: Wallet, fees: Fees) -> SignedTransaction:
        fields: dict[str, Any] = {"chainId": self.chain_id, "nonce": self.nonce, "gas": self.gas}
        fields |= {"maxPriorityFeePerGas": fees.tip_wei, "maxFeePerGas": fees.cap_wei}
        fields |= self.call.as_json(self.address)
        return Account.sign_transaction(fields, wallet.signing_key)  # type: ignore[no-any-return]
