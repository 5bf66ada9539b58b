"""Choosing a job's execution version, from the registered nodes that it would need."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from tdml.core import JobError, warn
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.modes.base import Mode
from tdml.protocol.metadata import listing_of, runs_portable, versions_of
from tdml.protocol.state import NodeState
from tdml.protocol.terms import Role
from tdml.wallet import parse_address
from tdml_client.job import Job, later_settings
from tdml_client.judges import Named, check_named
from tdml_client.terms import allowed, pipelines_for

_NAMED_NODES = 5


@dataclass(frozen=True)
class Staff:
    execution_version: int
    has_panel: bool
    servers: list[NodeState]
    trainers: list[NodeState]
    """Like `servers`, those that could be hired."""


def named_in(job: Job) -> Named:
    return Named(
        parse_address(job.validator) if job.validator else None,
        parse_address(job.standby) if isinstance(job.standby, str) else bool(job.standby),
        None if job.panel is None else tuple(dict.fromkeys(map(parse_address, job.panel))),
    )


def choose_staff(job: Job, mode: type[Mode], registered: Iterable[NodeState]) -> Staff:
    """The newest execution version, unless the job cannot do without nodes that lack it."""
    nodes, newest = [node for node in registered if node.stake], EXECUTION_VERSIONS[-1]
    if job.arithmetic != "native":
        computing = (Role.TRAINER, *[Role.SERVER] * mode.placement_type.servers_compute)
        failed = [n for n in nodes if newest in versions_of(n) and not runs_portable(n)]
        nodes = [n for n in nodes if n.role not in computing or n not in failed]
    anyone = _staff(job, nodes, newest)
    settings = later_settings(job)
    oldest = max(mode.first_version, 2 if settings else 1)

    def seats(staff: Staff) -> tuple[int, bool]:
        # A panel is worth an older version, unless the job cannot run in that.
        heard = staff.has_panel and staff.execution_version >= oldest
        return -empty_seats(job, mode, staff, sized_for=anyone), heard

    options = []
    for version in reversed(EXECUTION_VERSIONS):
        with contextlib.suppress(JobError):  # no validator runs it, or not the one that is named
            options.append(_staff(job, [n for n in nodes if version in versions_of(n)], version))
    chosen = max(options, key=seats, default=None)
    if chosen and chosen.execution_version == newest:
        return chosen
    old = [f"the {node.role} {node.address}" for node in nodes if newest not in versions_of(node)]
    unnamed = len(old) - _NAMED_NODES
    named = ", ".join(old[:_NAMED_NODES]) + (f" and {unnamed} more" if unnamed > 0 else "")
    if chosen is None or chosen.execution_version < oldest:
        cause = f" for {' and '.join(settings)}" if settings else ""
        raise JobError(
            f"The job needs execution version {oldest}{cause}, and too few nodes run that. "
            f"Nothing was paid. These need a newer TDML: {named}."
        )
    warn(
        f"The job will run as execution version {chosen.execution_version}, since it needs nodes "
        f"that lack version {newest}. It may give a worse model: optimizers ignore the state that "
        "yours holds, a pipeline's own starts afresh each round, and losses are weighted by rows "
        f"even where labels are masked. These nodes need a newer TDML: {named}."
    )
    return chosen


def empty_seats(job: Job, mode: type[Mode], staff: Staff, *, sized_for: Staff) -> int:
    """How many `staff` cannot fill. A job that leaves its size open takes it from `sized_for`."""
    pipelines = pipelines_for(job, len(sized_for.servers), len(sized_for.trainers), mode)
    servers = mode.lay_out(job, pipelines, len(sized_for.servers)).pipelines
    trainers = pipelines * (1 if job.stages == "auto" else job.stages)
    fit = [node for node in staff.trainers if not mode.private_rows or _has_rows(node, job)]
    return max(0, servers - len(staff.servers)) + max(0, trainers - len(fit))


def _staff(job: Job, nodes: list[NodeState], version: int) -> Staff:
    admitted = [node.address for node in nodes if node.role is Role.VALIDATOR and node.admitted]
    allow = allowed(job)
    servers, trainers = (
        [node for node in nodes if node.role is role and (not allow or node.address in allow)]
        for role in (Role.SERVER, Role.TRAINER)
    )
    check_named(named := named_in(job), admitted)
    has_panel = len(admitted) > 1 + bool(named.standby) if named.panel is None else named.panel
    return Staff(version, bool(has_panel), servers, trainers)


def _has_rows(node: NodeState, job: Job) -> bool:
    return (listing := listing_of(node)) is not None and job.train in listing.datasets
