"""How a caller proves its address: Sign-In with Ethereum (EIP-4361), inside TLS.

The caller asks for a nonce, signs in with it, and shows the result in the metadata of each call.
The domain that it signs names the listener's certificate, so a credential is worthless at any
other. The nonce is good on one connection for some minutes, by the listener's clock alone.
"""

import base64
import hmac
import secrets
import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from tdml.core import FormatError, Record, digest_of, records
from tdml.core.records import OpenRecord
from tdml.rpc import limits
from tdml.rpc.errors import RefusedError, UnauthenticatedError
from tdml.rpc.methods import Method
from tdml.wallet import Address, Wallet, recover_hash, text_hash

AUTHORIZATION = "authorization"
SCOPE = "tdml-scope"
CALLER = "tdml-caller"
"""In a listener's headers, it tells the caller of a streaming call that the credential was good."""

_SCHEME = "Bearer "
_MAX_CREDENTIAL_LETTERS = 512
_SIGN_IN = """\
{domain} wants you to sign in with your Ethereum account:
{address}

Call the TDML node that holds this certificate.

URI: https://{domain}
Version: 1
Chain ID: 1
Nonce: {nonce}
Issued At: {issued_at}"""

_Nonce = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class Nonce(OpenRecord, frozen=True):
    nonce: _Nonce


class Credential(Record, frozen=True):
    address: Address
    nonce: _Nonce
    issued_at: Annotated[str, Meta(pattern=r"\A[0-9TZ:-]{20}\Z")]
    """The standard asks for it. Nothing depends on it."""
    signature: bytes


GET_NONCE = Method("auth.get_nonce", type(None), Nonce)


def sign_in(wallet: Wallet, certificate: bytes, nonce: str) -> str:
    """The value of `AUTHORIZATION` for calls to the listener that gave this nonce."""
    fields = wallet.address, nonce, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    credential = Credential(*fields, wallet.sign_hash(_sign_in_hash(certificate, *fields)))
    return _SCHEME + base64.urlsafe_b64encode(records.encode(credential)).decode()


class Verifier:
    """A listener's side. It keeps nothing for a caller but a bounded cache."""

    def __init__(self, certificate: bytes) -> None:
        self._certificate = certificate
        self._secret = secrets.token_bytes(32)
        self._verified = lru_cache(maxsize=2 * limits.MAX_CONNECTIONS)(self._verify)

    def nonce(self, connection: str, periods_ago: int = 0) -> str:
        period = int(time.monotonic() / limits.NONCE_SECONDS) - periods_ago
        return hmac.digest(self._secret, f"{period} {connection}".encode(), "sha256")[:16].hex()

    def caller(self, authorization: str, connection: str) -> Address:
        if not authorization.startswith(_SCHEME) or len(authorization) > _MAX_CREDENTIAL_LETTERS:
            raise UnauthenticatedError("This call bears no credential. Sign in first.")
        credential = self._verified(authorization)
        nonces = (self.nonce(connection, periods_ago) for periods_ago in (0, 1))
        if not any(hmac.compare_digest(credential.nonce, nonce) for nonce in nonces):
            raise UnauthenticatedError("This credential has expired, or is another connection's.")
        return credential.address

    def _verify(self, authorization: str) -> Credential:
        try:
            data = base64.urlsafe_b64decode(authorization.removeprefix(_SCHEME))
        except ValueError:
            raise FormatError("Not a valid credential: it is not in Base64.") from None
        said = records.decode(data, Credential)
        signed = _sign_in_hash(self._certificate, said.address, said.nonce, said.issued_at)
        if recover_hash(signed, said.signature) != said.address:
            raise RefusedError(f"{said.address} did not sign this credential for this node.")
        return said


def _sign_in_hash(certificate: bytes, address: Address, nonce: str, issued_at: str) -> bytes:
    # No website can have such a domain, and so none can ask a browser's wallet for this signature.
    domain = f"{digest_of(certificate)}.tdml.invalid"
    return text_hash(
        _SIGN_IN.format(domain=domain, address=address, nonce=nonce, issued_at=issued_at)
    )
