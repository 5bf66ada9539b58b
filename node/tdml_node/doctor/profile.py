"""Checks of what the node computes with, and of who can replay that."""

from dataclasses import dataclass, replace
from typing import Any

from tdml.core.units import format_bytes
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.protocol.metadata import ListedProfile, Notice, listing_of
from tdml.protocol.terms import Role
from tdml.scheduling.panels import validators
from tdml.scheduling.replayability import why_not_replayable
from tdml_node.cli.defaults import machine_settings
from tdml_node.doctor.gpus import why_no_gpu
from tdml_node.doctor.report import Report, Status
from tdml_node.doctor.subject import Subject
from tdml_node.runtime.portability import Portability
from tdml_node.runtime.registration import listed_profiles
from tdml_node.settings import NodeSettings
from tdml_node.workers.forkserver import ForkServer

_NATIVE_JOB = Notice(
    name="",
    stages=1,
    memory_bytes=0,
    replay="exact",
    audit_rate=1,
    aggregator="",
    top_k=1,
    outer_momentum=0,
    execution_version=EXECUTION_VERSIONS[-1],
)


@dataclass(frozen=True)
class Machine:
    settings: NodeSettings
    """With its device, memory and threads."""
    profiles: tuple[ListedProfile, ...]
    portable: bool


def check_machine(
    report: Report,
    settings: NodeSettings,
    options: dict[str, Any],
    forks: ForkServer,
    *,
    in_use: bool,
) -> Machine:
    """If it is `in_use`, the daemon holds a part of the card's memory, so --memory is believed."""
    device, asked_bytes, share = options["device"], options["memory"], None
    with report.checking("profile.device"):
        checked_bytes = None if in_use else asked_bytes
        share = machine_settings(forks, device, checked_bytes, options["threads"], options)
        share["memory_bytes"] = asked_bytes or share["memory_bytes"]
        memory, threads = format_bytes(share["memory_bytes"]), share["threads"]
        text = f"A worker gets {share['device']}, {memory} and {threads} thread(s)."
        report.ok("profile.device", text)
    settings = replace(settings, **(share or machine_settings(forks, "cpu", None, None, options)))
    here = replace(settings, device="cpu") if settings.executor else settings
    if settings.executor:
        report.skip("profile.cluster", "its workers are on Ray. The daemon tests each as it joins")
    elif settings.role is not Role.SERVER and settings.device == "cpu":
        _check_gpu(report, device.strip().lower())
    profiles: tuple[ListedProfile, ...] = ()
    with report.checking("profile.build"):
        profiles = listed_profiles(here, forks)
        versions = " and ".join(map(str, EXECUTION_VERSIONS))
        report.ok("profile.build", f"It runs {profiles[0]}, and execution versions {versions}.")
    if failure := Portability(forks, here).failure:
        report.warn(
            "profile.portable",
            f"It fails the self-test of portable arithmetic, and takes no such job. {failure}",
            "Check that a worker has enough --memory, or try another --device or PyTorch build.",
        )
    else:
        report.ok("profile.portable", "It passes the self-test of portable arithmetic.")
    return Machine(settings, profiles, portable=not failure)


def _check_gpu(report: Report, device: str) -> None:
    if unused := why_no_gpu(device):
        report.add("profile.gpu", Status.NOTE if device == "cpu" else Status.WARNING, *unused)


def check_replay(report: Report, subject: Subject) -> None:
    """By the listings. A job's probe has the last word."""
    own, nodes = subject.listed or subject.offer, subject.ledgers[subject.contracts].nodes
    validates = subject.settings.role is Role.VALIDATOR
    trainers = [each for each in nodes.values() if each.role is Role.TRAINER]
    others = {
        each.address: listing
        for each in (trainers if validates else validators(nodes))
        if each.stake and (listing := listing_of(each))
    }
    reasons = {
        address: why_not_replayable(
            *((other, own) if validates else (own, other)), _NATIVE_JOB, None, seated=True
        )
        for address, other in others.items()
    }
    able = [address for address, reason in reasons.items() if not reason]
    count = f"{len(able)} of {len(others)}"
    text = f"It can replay {count} trainers." if validates else f"{count} validators can replay it."
    if not others:
        kind = "trainer" if validates else "admitted validator"
        return report.note("profile.replay", f"The network has no {kind} with stake yet.")
    if len(able) == len(others):
        return report.ok("profile.replay", text)
    if able and not validates:
        text = f"{text.removesuffix('.')}: {', '.join(able)}."
    address, reason = next(each for each in reasons.items() if each[1])
    # A server computes only in gradient mode.
    matters = not able and subject.settings.role is not Role.SERVER
    return report.add(
        "profile.replay",
        Status.WARNING if matters else Status.NOTE,
        f"{text} As for {address}: {reason}.",
        "For their native jobs, use the same PyTorch build and kind of device as they do.",
    )
