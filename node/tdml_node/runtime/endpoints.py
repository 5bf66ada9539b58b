"""Where a node listens, and what it tells others to dial."""

import contextlib
import ipaddress
import socket

from tdml.core import FormatError, TdmlError
from tdml.rpc.transport import parse_endpoint


def split_endpoint(text: str, flag: str) -> tuple[str, int | None]:
    """A host, with its brackets if it is an IPv6 address, and the port if there is one."""
    has_port = ":" in text.rpartition("]")[2]
    with contextlib.suppress(FormatError):
        host, port = parse_endpoint(text.strip() + ("" if has_port else ":0"))
        if not host.isdigit():
            return host, port if has_port else None
    raise TdmlError(
        f"{flag} cannot be {text[:80]!r}. Write a host and a port up to 65535, with no scheme "
        "or path, such as 127.0.0.1:7000 or [::1]:7000."
    )


def choose_bind(bind: str | None, advertise: str | None) -> str:
    """The address to listen on. Raises if nobody could reach it under the advertised one."""
    named, named_port = split_endpoint(advertise, "--advertise") if advertise else (None, None)
    if bind:
        host, port = split_endpoint(bind, "--bind")
    elif named is None:
        host, port = "127.0.0.1", None
    else:
        everywhere = "[::]" if named.startswith("[") else "0.0.0.0"
        host, port = named if is_loopback(named) else everywhere, None
    if _is_wildcard(named or host):
        raise TdmlError(
            f"Nobody can dial {named or host}. Give --advertise with this machine's name."
        )
    if named_port == 0:
        raise TdmlError("Nobody can dial port 0. Leave the port out of --advertise.")
    if named_port and port == 0:
        raise TdmlError(
            f"--advertise names port {named_port}, and --bind would pick one at random. "
            "Give --bind the port that it leads to."
        )
    if named:
        # With a port of its own, the name may lead to a proxy or a tunnel on this machine.
        if not named_port and is_loopback(host) and not is_loopback(named):
            raise TdmlError(
                f"Others cannot reach {named} while the node listens on {host} alone. "
                "Give --bind 0.0.0.0."
            )
        _require_known(named)
    return f"{host}:{port or named_port or 0}"


def require_free(bind: str, flag: str) -> None:
    """Fail now, with the system's reason, and not after a slow start."""
    host, port = split_endpoint(bind, flag)
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host.strip("[]"), port or 0))
    except OSError as error:
        raise TdmlError(
            f"Cannot listen on {bind}: {error.strerror}. Give another {flag}."
        ) from None


def advertised_endpoint(bind: str, advertise: str | None, bound_port: int) -> str:
    if advertise:
        host, port = split_endpoint(advertise, "--advertise")
        return f"{host}:{port or bound_port}"
    return f"{split_endpoint(bind, '--bind')[0]}:{bound_port}"


def _require_known(host: str) -> None:
    try:
        socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        raise TdmlError(
            f"--advertise names {host}, which does not resolve. Give a name or an IP address "
            "that leads to this machine."
        ) from None


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return ip.is_loopback if (ip := _ip(host)) else host.lower() == "localhost"


def is_private(host: str) -> bool:
    """Whether it leads to no address that the internet can reach. A name is looked up."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        return False
    return not any((ip := _ip(str(each[4][0]))) and ip.is_global for each in found)


def _is_wildcard(host: str) -> bool:
    return (ip := _ip(host)) is not None and ip.is_unspecified
