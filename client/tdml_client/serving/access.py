"""Who may use the gateway, each of whose answers costs its owner money."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping

from tdml.core import TdmlError
from tdml_client.serving.errors import HttpError

_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::[0-9]*)?")


class Access:
    def __init__(self, host: str, bound_address: str, token: str | None) -> None:
        if token is None and not _is_loopback(bound_address):
            raise TdmlError(
                f"Other machines can reach {host or bound_address}, and could spend the service's "
                "budget. Give a token that callers must send, or listen on 127.0.0.1."
            )
        if token is not None and not re.fullmatch(r"[!-~]+", token.strip()):
            raise TdmlError(
                "The token must be ASCII with no spaces, and not empty. "
                "`openssl rand -hex 32` makes a good one."
            )
        self._host = host.lower()
        self._token_digest = None if token is None else _digest(token)

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        """Raise `HttpError` for a request that may not be served."""
        # A browser names the page on every POST. A page that has pointed its own name at this
        # machine sends that name as the host.
        if "origin" in headers:
            raise HttpError(403, "Web pages may not use this service. Send no Origin header.")
        if self._token_digest is None:
            if not self._is_own_name(headers.get("host", "localhost")):
                raise HttpError(403, "Without a token, the host must be localhost.")
        elif path not in _OPEN_PATHS:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(_digest(token), self._token_digest)
            if not matches or scheme.lower() != "bearer":
                raise HttpError(
                    401, "Send the service's token in the header `Authorization: Bearer TOKEN`."
                )

    def _is_own_name(self, header: str) -> bool:
        match = _HOST.fullmatch(header.lower())
        name = match and (match[1] or match[2])
        return name is not None and (name in ("localhost", self._host) or _is_loopback(name))


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them does not show the token's."""
    return hashlib.sha256(token.strip().encode(errors="surrogateescape")).digest()
