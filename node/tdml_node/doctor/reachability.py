"""Checks that others can dial the node, and that it can dial those whom it would work with."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tdml.core import TdmlError
from tdml.protocol.metadata import Listing, listing_of
from tdml.protocol.terms import Role
from tdml.rpc import Peer
from tdml.wallet import Wallet
from tdml_node.cli.defaults import bind_for
from tdml_node.doctor.report import Report, Status
from tdml_node.doctor.rpc import ANSWER_SECONDS
from tdml_node.doctor.subject import Subject
from tdml_node.runtime.endpoints import is_loopback, is_private, require_free, split_endpoint

_MOST_DIALLED = 16
_DIALLED = {
    Role.TRAINER: (Role.VALIDATOR, Role.SERVER),
    Role.SERVER: (Role.VALIDATOR,),
    Role.VALIDATOR: (Role.VALIDATOR,),
}


def check_own_address(report: Report, subject: Subject, options: dict[str, Any]) -> None:
    if subject.settings.role is Role.TRAINER:
        return None  # it only dials out
    play_money, listed = subject.contracts.has_play_money, subject.listed
    endpoint = listed.endpoint if listed else ""
    if not subject.running and (options["bind"] or options["advertise"] or not endpoint):
        bind = bind_for(subject.settings.role, options, play_money=play_money)
        require_free(bind, "--bind")
        endpoint = options["advertise"] or bind
    if not endpoint:
        return report.skip("reach.self", "it has registered no address yet")
    host = split_endpoint(endpoint, "--advertise")[0]
    public = "Give --advertise a public name or address, and let that port through to the node."
    if not play_money and is_loopback(host):
        text = f"It advertises {endpoint}, which no other machine can dial."
        report.fail("reach.address", text, public)
    elif not play_money and is_private(host):
        text = f"It advertises {endpoint}, which only its own private network can dial."
        report.warn("reach.address", text, public)
    else:
        report.ok("reach.address", f"It advertises {endpoint}.")
    if not (subject.running and listed):
        return report.skip("reach.self", "the daemon is not running")
    if problem := _why_silent(listed):
        return report.fail(
            "reach.self",
            problem,
            "Check --advertise, the firewall and the port forwarding. Some routers do not lead "
            "back in from inside: `tdml-node doctor` on a trainer elsewhere will tell.",
        )
    return report.ok("reach.self", f"{endpoint} answers with this node's key, from this machine.")


def check_peers(report: Report, subject: Subject) -> None:
    nodes, own = subject.ledgers[subject.contracts].nodes.values(), subject.settings.role
    for role in _DIALLED[own]:
        staked = (n for n in nodes if n.role is role and n.stake and n.address != subject.address)
        listings = {
            node.address: listing
            for node in staked
            if (node.admitted or role is not Role.VALIDATOR) and (listing := listing_of(node))
        }
        dialled, check = list(listings)[-_MOST_DIALLED:], f"reach.{role}s"
        with ThreadPoolExecutor(_MOST_DIALLED) as pool:
            problems = list(pool.map(_why_silent, (listings[each] for each in dialled)))
        silent = [
            f"{a}: {problem}" for a, problem in zip(dialled, problems, strict=True) if problem
        ]
        newest = "the newest " * (len(listings) > len(dialled))
        text = f"It reaches {len(dialled) - len(silent)} of {newest}{len(dialled)} {role}(s)."
        if not dialled and own is not Role.VALIDATOR:
            text = f"The network has no {role} with stake, so no job can run."
            report.warn(check, text, f"Check --contract, or start one with `tdml-node {role}`.")
        elif not silent:
            report.ok(check, text if dialled else "There is no other validator to dial.")
        else:
            cut_off = len(silent) == len(dialled) and own is not Role.VALIDATOR
            report.add(
                check,
                Status.FAILED if cut_off else Status.WARNING,
                " ".join([text, *silent[:3]]),
                "They may be down. If not, let this machine dial out to those ports.",
            )


def _why_silent(listing: Listing) -> str | None:
    """Only the node's key can answer with its certificate. Any key can ask."""
    try:
        with Peer(Wallet(), listing.endpoint, listing.certificate) as peer:
            peer.ping(timeout=ANSWER_SECONDS)
    except TdmlError as error:
        return str(error).removesuffix(".") + "."
    return None
