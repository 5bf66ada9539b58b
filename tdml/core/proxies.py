"""Which HTTP proxy, if any, the environment names for an address."""

import ipaddress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies

from requests.utils import should_bypass_proxies

from tdml.core.errors import TdmlError


@dataclass(frozen=True)
class Proxy:
    url: str = field(repr=False)
    """With the login, so it is for libraries and not for messages."""
    origin: str

    @property
    def login(self) -> tuple[str, str] | None:
        url = urlsplit(self.url)
        return (unquote(url.username), unquote(url.password or "")) if url.username else None


def proxy_for(url: str) -> Proxy | None:
    """By `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, or the system's settings, as requests does.

    A proxy on another machine is never asked for loopback, since it would reach its own.
    """
    target = urlsplit(url)
    named = getproxies().get(target.scheme, "").strip()
    if not named or should_bypass_proxies(url, None):
        return None
    try:
        proxy = urlsplit(named if "://" in named else f"http://{named}")
        usable = proxy.scheme in ("http", "https") and proxy.hostname and proxy.port != 0
    except ValueError:
        usable = False
    if _is_loopback(target.hostname) and not (usable and _is_loopback(proxy.hostname)):
        return None
    if not usable:
        raise TdmlError(
            f"{target.scheme.upper()}_PROXY does not name an HTTP proxy. Give one like "
            "http://user:password@proxy.example:3128, with any / ? # or @ in the password "
            "percent-encoded, or list the host in NO_PROXY."
        )
    origin = f"{proxy.scheme}://{proxy.netloc.rpartition('@')[2]}"
    return Proxy(f"{proxy.scheme}://{proxy.netloc}", origin)


def _is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return (host or "").rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
