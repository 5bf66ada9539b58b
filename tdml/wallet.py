"""An Ethereum key, and the signatures that it makes off the chain."""

import re
import secrets
from functools import lru_cache
from typing import Annotated

from eth_keys.datatypes import PrivateKey, Signature
from eth_keys.exceptions import BadSignature
from eth_utils.address import to_checksum_address
from eth_utils.crypto import keccak
from eth_utils.exceptions import ValidationError
from msgspec import Meta

from tdml.digests import digest_of
from tdml.errors import TdmlError

Address = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{40}\Z")]
"""An Ethereum address, in its checksummed spelling."""


def parse_address(text: str) -> Address:
    """Accept an address in any letter case."""
    if not re.fullmatch(r"(0[xX])?[0-9a-fA-F]{40}", text.strip()):
        raise TdmlError(f"{text[:48]!r} is not an address: give 0x and 40 hex digits.")
    return checksummed("0x" + text.strip()[-40:].lower())


@lru_cache(maxsize=4096)
def checksummed(address: str) -> Address:
    return to_checksum_address(address)


class Wallet:
    def __init__(self, secret: bytes | None = None) -> None:
        """Wrap a 32-byte private key, or make a new one."""
        self.secret = secret or secrets.token_bytes(32)
        self._key = PrivateKey(self.secret)
        self.address: Address = self._key.public_key.to_checksum_address()

    def __repr__(self) -> str:
        return f"Wallet({self.address})"

    def sign_hash(self, message_hash: bytes) -> bytes:
        """65 bytes (r, s, v) with v of 27 or 28, as contracts expect."""
        signature = self._key.sign_msg_hash(message_hash).to_bytes()
        return signature[:64] + bytes([signature[64] + 27])

    def sign(self, purpose: str, message: bytes) -> bytes:
        """A signature that is good for this purpose alone, and never as a transaction."""
        return self.sign_hash(_message_hash(purpose, message))


def recover_hash(message_hash: bytes, signature: bytes) -> Address | None:
    """Who made `signature`, or None if it is malformed."""
    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    try:
        parsed = Signature(signature[:64] + bytes([signature[64] - 27]))
        return checksummed(parsed.recover_public_key_from_msg_hash(message_hash).to_address())
    except (BadSignature, ValidationError, ValueError):
        return None


def recover(purpose: str, message: bytes, signature: bytes) -> Address | None:
    """Who called `Wallet.sign(purpose, message)` to make `signature`."""
    return recover_hash(_message_hash(purpose, message), signature)


def _message_hash(purpose: str, message: bytes) -> bytes:
    text = f"TDML {purpose} {digest_of(message)}".encode()
    return keccak(b"\x19Ethereum Signed Message:\n%d%b" % (len(text), text))  # EIP-191
