"""The few calls to an ERC-20 token that paying in it takes."""

import re

from eth_abi.abi import decode, encode
from eth_abi.exceptions import DecodingError
from eth_utils.abi import function_signature_to_4byte_selector

from tdml.chain.connection import ChainError, Connection, RevertError
from tdml.chain.sender import Sender
from tdml.core.units import Currency
from tdml.wallet import Address


class Token:
    def __init__(self, connection: Connection, address: Address) -> None:
        self._connection, self.address = connection, address

    def currency(self) -> Currency:
        """A symbol is optional, and is the issuer's own text, so only a plain one is taken."""
        try:
            (symbol,) = decode(["string"], self._connection.call(self.address, _call("symbol()")))
        except (RevertError, DecodingError, UnicodeDecodeError, OverflowError):
            symbol = ""
        plain = re.fullmatch(r"[A-Za-z][A-Za-z0-9.]{0,15}", symbol)
        return Currency(symbol if plain else "tokens", self._number("decimals()"))

    def balance(self, owner: Address) -> int:
        return self._number("balanceOf(address)", owner)

    def allow(self, sender: Sender, spender: Address, amount: int) -> None:
        """Let `spender` take `amount` of the sender's."""
        allowed = self._number("allowance(address,address)", sender.address, spender)
        if allowed < amount:
            # Some tokens change an allowance only from zero.
            for each in (0, amount) if allowed else (amount,):
                sender.send(self.address, _call("approve(address,uint256)", spender, each))

    def _number(self, signature: str, *arguments: object) -> int:
        try:
            answer = self._connection.call(self.address, _call(signature, *arguments))
            return int(decode(["uint256"], answer)[0])
        except (RevertError, DecodingError):
            raise ChainError(
                f"There is no ERC-20 token at {self.address}: it does not answer `{signature}`."
            ) from None


def _call(signature: str, *arguments: object) -> bytes:
    types = [each for each in signature.partition("(")[2][:-1].split(",") if each]
    return function_signature_to_4byte_selector(signature) + encode(types, arguments)
