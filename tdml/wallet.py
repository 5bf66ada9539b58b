"""An Ethereum key, and the signatures that it makes off the chain."""

import re
import secrets
from functools import lru_cache
from importlib.util import find_spec
from typing import Annotated, Any
from weakref import WeakKeyDictionary

from eth_keys.backends.base import BaseECCBackend
from eth_keys.backends.coincurve import CoinCurveECCBackend
from eth_keys.datatypes import PrivateKey, PublicKey, Signature
from eth_keys.exceptions import BadSignature
from eth_utils.address import to_checksum_address
from eth_utils.crypto import keccak
from eth_utils.exceptions import ValidationError
from msgspec import Meta

from tdml.core import TdmlError, digest_of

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


class BtclibBackend(BaseECCBackend):
    """libsecp256k1 for the Pythons that coincurve has no wheel for.

    eth-keys would fall back on pure Python there, which is slow and not constant-time.
    """

    def __init__(self) -> None:
        from btclib_secp256k1 import keys, recovery

        self._keys, self._recovery = keys, recovery

    def private_key_to_public_key(self, private_key: PrivateKey) -> PublicKey:
        return PublicKey(self._keys.pubkey_from_prvkey(private_key.to_bytes(), False)[1:], self)

    def ecdsa_sign(self, msg_hash: bytes, private_key: PrivateKey) -> Signature:
        r_and_s, v = self._recovery.sign(msg_hash, private_key.to_bytes())
        return Signature(r_and_s + bytes([v]), backend=self)

    def ecdsa_recover(self, msg_hash: bytes, signature: Signature) -> PublicKey:
        r_and_s, v = signature.to_bytes()[:64], signature.v
        return PublicKey(self._recovery.recover(msg_hash, r_and_s, v, False)[1:], self)


class CoincurveBackend(CoinCurveECCBackend):
    """eth-keys derives the public key again for each signature, which triples its cost."""

    def __init__(self) -> None:
        super().__init__()
        self._parsed = WeakKeyDictionary[PrivateKey, Any]()

    def ecdsa_sign(self, msg_hash: bytes, private_key: PrivateKey) -> Signature:
        if (parsed := self._parsed.get(private_key)) is None:
            parsed = self._parsed[private_key] = self.keys.PrivateKey(private_key.to_bytes())
        return Signature(parsed.sign_recoverable(msg_hash, hasher=None), backend=self)


_BACKEND = CoincurveBackend() if find_spec("coincurve") else BtclibBackend()


class Wallet:
    def __init__(self, secret: bytes | None = None) -> None:
        """Wrap a 32-byte private key, or make a new one."""
        self.secret = secret or secrets.token_bytes(32)
        self.signing_key = PrivateKey(self.secret, _BACKEND)
        """Give eth-account this and not `secret`, so that it signs with the same backend."""
        self.address: Address = self.signing_key.public_key.to_checksum_address()

    def __repr__(self) -> str:
        return f"Wallet({self.address})"

    def sign_hash(self, message_hash: bytes) -> bytes:
        """65 bytes (r, s, v) with v of 27 or 28, as contracts expect."""
        signature = self.signing_key.sign_msg_hash(message_hash).to_bytes()
        return signature[:64] + bytes([signature[64] + 27])

    def sign(self, purpose: str, message: bytes) -> bytes:
        """A signature that is good for this purpose alone, and never as a transaction."""
        return self.sign_hash(_message_hash(purpose, message))


def recover_hash(message_hash: bytes, signature: bytes) -> Address | None:
    """Who made `signature`, or None if it is malformed."""
    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    try:
        parsed = Signature(signature[:64] + bytes([signature[64] - 27]), backend=_BACKEND)
        return checksummed(parsed.recover_public_key_from_msg_hash(message_hash).to_address())
    except (BadSignature, ValidationError, ValueError):
        return None


def recover(purpose: str, message: bytes, signature: bytes) -> Address | None:
    """Who called `Wallet.sign(purpose, message)` to make `signature`."""
    return recover_hash(_message_hash(purpose, message), signature)


def text_hash(text: str) -> bytes:
    """What a wallet signs for a text, by EIP-191."""
    data = text.encode()
    return keccak(b"\x19Ethereum Signed Message:\n%d%b" % (len(data), data))


def _message_hash(purpose: str, message: bytes) -> bytes:
    return text_hash(f"TDML {purpose} {digest_of(message)}")
