"""Whether a node's disk can hold one more job, beside all that its running jobs will still add."""

import shutil
import time

from tdml.core.units import format_bytes
from tdml.protocol.metadata import Notice, notice_of
from tdml.protocol.state import JobState, JobStatus
from tdml.scheduling.disk import disk_needed
from tdml.storage.folder import FolderStore
from tdml_node.runtime.node import Node

_SENDING_SECONDS = 60.0
"""How long room is kept for a job before the chain shows the node's application."""


def why_no_room(node: Node, job: JobState, notice: Notice) -> str | None:
    """If there is room, it is set aside, so that two jobs taken at once cannot both count on it."""
    with node.host.disk_lock:
        if (reason := _why_full(node, job, notice)) is None:
            running = (each.id for each in _running_jobs(node))
            kept = {n: node.room_given[n] for n in running if n in node.room_given}
            node.room_given = kept | {job.id: time.monotonic()}
        return reason


def _why_full(node: Node, job: JobState, notice: Notice) -> str | None:
    host, needed = node.host, _still_needed(node, job, notice)
    reserved = sum(_reserved_bytes(each, job if each is node else None) for each in host.nodes)
    rooms = {"--disk leaves": node.settings.disk_bytes - host.used_bytes()}
    if isinstance(host.store, FolderStore):
        folder = next(each for each in (host.store.path, *host.store.path.parents) if each.exists())
        rooms["its disk has"] = shutil.disk_usage(folder).free
    limit = min(rooms, key=rooms.__getitem__)
    if needed + reserved < rooms[limit]:
        return None
    others = f", of which its running jobs will take {format_bytes(reserved)}" * bool(reserved)
    free = format_bytes(max(0, rooms[limit]))
    return f"the job needs {format_bytes(needed)} more, and {limit} {free} free{others}"


def _reserved_bytes(node: Node, but: JobState | None) -> int:
    return sum(
        _still_needed(node, job, notice)
        for job in _running_jobs(node)
        if (but is None or job.id != but.id) and _has_part(node, job) and (notice := notice_of(job))
    )


def _running_jobs(node: Node) -> list[JobState]:
    return [job for job in node.watch.ledger.jobs.copy().values() if job.running]


def _has_part(node: Node, job: JobState) -> bool:
    given = node.room_given.get(job.id)
    if node.address in (job.validator, job.standby):
        return node.address in job.bonded or (given is not None and job.status is JobStatus.POSTED)
    sending = given is not None and time.monotonic() < given + _SENDING_SECONDS
    return sending or node.address in job.applicants or job.seat(node.address) is not None


def _still_needed(node: Node, job: JobState, notice: Notice) -> int:
    settings, bucket = node.settings, not isinstance(node.host.store, FolderStore)
    needed = disk_needed(settings.role, settings.memory_bytes, notice, bucket=bucket)
    return max(0, needed - node.stored_bytes(job))
