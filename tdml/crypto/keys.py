"""A node's one secret on disk, its keystore, and the keys that are derived from it."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tdml.core import Bytes, FormatError, TdmlError
from tdml.core.files import write_atomically
from tdml.core.records import too_deep
from tdml.core.text import read_text
from tdml.crypto.encryption import decrypt_with, derive_key
from tdml.crypto.key_derivation import absurd_cost, password_forms
from tdml.wallet import Address, Wallet, parse_address

CERTIFICATE_NAME = "tdml"
"""Every certificate bears this name: callers pin the certificate itself, not a host."""

_SCRYPT_COST = 2**18
_LIGHT_SCRYPT_COST = 2**4


def save_keystore(path: str | Path, wallet: Wallet, password: str, *, light: bool = False) -> None:
    """Write a version 3 Ethereum keystore. `light` is quick to guess at: for throwaway keys."""
    from eth_account import Account  # half a second, which a client with a bare key can skip

    cost = _LIGHT_SCRYPT_COST if light else _SCRYPT_COST
    keystore = Account.encrypt(wallet.secret, password, kdf="scrypt", iterations=cost)
    write_atomically(Path(path), json.dumps(keystore).encode())


def load_keystore(path: str | Path, password: str) -> Wallet:
    keystore = _read_keystore(Path(path))
    if cause := absurd_cost(keystore):
        raise FormatError(
            f"The keystore {path} is damaged, or no wallet wrote it: {cause}. Put its backup in "
            "its place, or export the key again with standard settings."
        )
    secret = _decrypt(keystore, password, path)
    if len(secret) != 32:
        raise _no_keystore(path)
    wallet = Wallet(secret)
    # The format's checksum leaves out the cipher's IV, and a damaged one gives another key.
    claimed = re.search("[0-9a-f]{40}$", str(keystore.get("address")).lower())
    if claimed and claimed[0] != wallet.address[2:].lower():
        raise FormatError(
            f"The keystore {path} is damaged: its key is that of {wallet.address}, and it names "
            "another address. Put its backup in its place."
        )
    return wallet


def _decrypt(keystore: dict[str, Any], password: str, path: str | Path) -> bytes:
    from eth_account import Account

    malformed = ValueError, LookupError, TypeError, AttributeError, NotImplementedError
    for form in password_forms(password):
        try:
            return bytes(Account.decrypt(keystore, form))
        except UnicodeEncodeError:
            raise TdmlError(
                "The password is not Unicode text. Give it in a --password-file saved as UTF-8."
            ) from None
        except (*malformed, AssertionError) as error:  # eth-keyfile asserts that a PRF is an HMAC
            if not str(error).endswith(("MAC mismatch", "Checksum mismatch")):
                raise _no_keystore(path) from None
    raise TdmlError(
        f"Wrong password for the keystore {path}. Give the one that it was saved with. "
        "If this is that one, the file is damaged: put its backup in its place."
    )


def keystore_address(path: Path) -> Address:
    """The address that a keystore claims to hold. It takes no password."""
    keystore = _read_keystore(path)
    try:
        return parse_address(keystore["address"])
    except (ValueError, LookupError, TypeError, AttributeError, TdmlError):
        raise _no_keystore(path) from None


def is_throwaway(path: Path) -> bool:
    """Whether the keystore was saved `light`."""
    keystore = _read_keystore(path)
    try:
        cost = keystore["crypto"]["kdfparams"]["n"]
    except (LookupError, TypeError):
        return False
    return bool(cost == _LIGHT_SCRYPT_COST)


def _read_keystore(path: Path) -> dict[str, Any]:
    with suppress(ValueError, FormatError):
        text = read_text(path, "keystore")
        if not too_deep(text.encode()) and isinstance(keystore := json.loads(text), dict):
            return keystore
    raise _no_keystore(path)


def _no_keystore(path: str | Path) -> FormatError:
    return FormatError(
        f"{path} is not an Ethereum keystore. Give an encrypted JSON key file of version 3. If it "
        "was one, it is damaged: put its backup in its place, since nothing else has the key."
    )


class Identity:
    """Every key of a node. The same wallet always gives the same ones."""

    def __init__(self, wallet: Wallet) -> None:
        self.wallet = wallet
        self._decryption_key = X25519PrivateKey.from_private_bytes(self._derive("sealing"))
        self.sealing_key = self._decryption_key.public_key().public_bytes_raw()

    def __repr__(self) -> str:
        return f"Identity({self.wallet.address})"

    def decrypt(self, data: Bytes, context: bytes) -> bytes:
        """Decrypt what `encrypt_to` encrypted to `sealing_key`."""
        return decrypt_with(self._decryption_key, data, context)

    def storage_key(self, label: str) -> bytes:
        return self._derive(f"storage/{label}")

    @cached_property
    def certificate(self) -> bytes:
        """Self-signed DER. The registry pins it, so nothing in it depends on chance or a clock."""
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, CERTIFICATE_NAME)])
        return (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(name)
            .public_key(self._tls_key.public_key())
            .serial_number(1)
            .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
            .not_valid_after(datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC))
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(CERTIFICATE_NAME)]), False)
            .sign(self._tls_key, hashes.SHA256(), ecdsa_deterministic=True)
            .public_bytes(serialization.Encoding.DER)
        )

    def tls_key_pem(self) -> bytes:
        return self._tls_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    @cached_property
    def _tls_key(self) -> ec.EllipticCurvePrivateKey:
        curve = ec.SECP256R1()  # gRPC does not accept Ed25519 certificates
        scalar = int.from_bytes(self._derive("tls")) % (curve.group_order - 1) + 1
        return ec.derive_private_key(scalar, curve)

    def _derive(self, label: str) -> bytes:
        return derive_key(self.wallet.secret, label)
