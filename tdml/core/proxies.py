"""Which HTTP proxy, if any, the environment names for an address."""

import ipaddress
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies

from tdml.core.errors import TdmlError


@dataclass(frozen=True)
class Proxy:
    url: str = field(repr=False)
    """With the login, so it is for libraries and not for messages."""
    origin: str

    @property
    def address(self) -> tuple[str, int]:
        url = urlsplit(self.url)
        return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)

    @property
    def headers(self) -> dict[str, str]:
        """For a CONNECT request."""
        if self.login is None:
            return {}
        return {"Proxy-Authorization": f"Basic {b64encode(':'.join(self.login).encode()).decode()}"}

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
    if not named:
        return None
    from requests.utils import should_bypass_proxies  # a slow import, which few need

    if should_bypass_proxies(url, None):
        return None
    try:
        proxy = urlsplit(named if "://" in named else f"http://{named}")
        usable = proxy.scheme in ("http", "https") and proxy.hostname and proxy.port != 0
        usable = usable and "@" not in proxy.path + proxy.query + proxy.fragment
    except ValueError:
        usable = False
    if is_loopback(target.hostname) and not (usable and is_loopback(proxy.hostname)):
        return None
    if not usable:
        raise TdmlError(
            f"{target.scheme.upper()}_PROXY does not name an HTTP proxy. Give one like "
            "http://user:password@proxy.example:3128, with any / ? # or @ in the password "
            "percent-encoded, or list the host in NO_PROXY."
        )
    origin = f"{proxy.scheme}://{proxy.netloc.rpartition('@')[2]}"
    return Proxy(f"{proxy.scheme}://{proxy.netloc}", origin)


def tunnel_for(host: str, port: int, scheme: str = "https") -> Proxy | None:
    """For an address that a peer chose, so never for loopback. An IPv6 host has no brackets."""
    if is_loopback(host):
        return None
    proxy = proxy_for(f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}")
    if proxy and proxy.origin.startswith("https:"):
        raise TdmlError(
            f"{scheme.upper()}_PROXY is {proxy.origin}, and nodes and buckets can be reached only "
            f"through an http:// proxy. Give one, or add {host} to NO_PROXY."
        )
    return proxy


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return (host or "").rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
