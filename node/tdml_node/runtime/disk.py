"""Whether a node's disk can hold one more job, beside all that its running jobs will still add."""

import shutil
import time
from pathlib import Path

from tdml.core.units import format_bytes
from tdml.protocol.metadata import Notice, notice_of
from tdml.protocol.state import JobState, JobStatus
from tdml.scheduling.disk import disk_needed
from tdml.storage.folder import FolderStore
from tdml.storage.store import Store
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.settings import NodeSettings

_SENDING_SECONDS = 60.0
"""How long room is kept for a job before the chain shows the node's application."""
_LISTING_SECONDS = 600.0
_spare_room: dict[Store, tuple[float, int]] = {}
"""By bucket: until when its last listing stands, and the bytes that no job was promised since."""


def why_no_room(node: Node, job: JobState, notice: Notice) -> str | None:
    """If there is room, it is set aside, so that two jobs taken at once cannot both count on it."""
    with node.host.disk_lock:
        if (reason := _why_full(node, job, notice)) is None:
            running = (each.id for each in _running_jobs(node))
            kept = {n: node.room_given[n] for n in running if n in node.room_given}
            node.room_given = kept | {job.id: time.monotonic()}
        return reason


def why_full(store: Store, left_bytes: int, needed_bytes: int, reserved_bytes: int) -> str | None:
    """`left_bytes` is what --disk leaves, and `reserved_bytes` what other jobs will still add."""
    rooms = {"--disk leaves": left_bytes}
    if isinstance(store, FolderStore):
        rooms["its disk has"] = free_bytes(store.path)
    limit = min(rooms, key=rooms.__getitem__)
    if needed_bytes + reserved_bytes < rooms[limit]:
        return None
    others = f", of which its running jobs will take {format_bytes(reserved_bytes)}"
    needed, free = format_bytes(needed_bytes), format_bytes(max(0, rooms[limit]))
    return f"the job needs {needed} more, and {limit} {free} free{others * bool(reserved_bytes)}"


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.absolute().parents) if each.exists())


def has_part(address: Address, job: JobState, room_given: float | None = None) -> bool:
    """Whether a running job takes the node's disk. `room_given` is when it last found room."""
    if address in (job.validator, job.standby):
        return address in job.bonded or (room_given is not None and job.status is JobStatus.POSTED)
    sending = room_given is not None and time.monotonic() < room_given + _SENDING_SECONDS
    return sending or address in job.applicants or job.seat(address) is not None


def still_needed(settings: NodeSettings, store: Store, notice: Notice, stored_bytes: int) -> int:
    bucket = not isinstance(store, FolderStore)
    needed = disk_needed(settings.role, settings.memory_bytes, notice, bucket=bucket)
    return max(0, needed - stored_bytes)


def _why_full(node: Node, job: JobState, notice: Notice) -> str | None:
    """A bucket takes a request for each 1,000 blobs, so it is listed only if room may be short."""
    host, now = node.host, time.monotonic()
    until, spare = _spare_room.pop(host.store, (0.0, 0))
    if now < until and (whole := still_needed(node.settings, host.store, notice, 0)) < spare:
        _spare_room[host.store] = until, spare - whole
        return None
    needed = _still_needed(node, job, notice)
    reserved = sum(_reserved_bytes(each, job if each is node else None) for each in host.nodes)
    left = node.settings.disk_bytes - host.used_bytes()
    if not isinstance(host.store, FolderStore):
        _spare_room[host.store] = now + _LISTING_SECONDS, left - reserved - needed
    return why_full(host.store, left, needed, reserved)


def _reserved_bytes(node: Node, but: JobState | None) -> int:
    return sum(
        _still_needed(node, job, notice)
        for job in _running_jobs(node)
        if but is None or job.id != but.id
        if has_part(node.address, job, node.room_given.get(job.id)) and (notice := notice_of(job))
    )


def _running_jobs(node: Node) -> list[JobState]:
    return [job for job in node.watch.ledger.jobs.copy().values() if job.running]


def _still_needed(node: Node, job: JobState, notice: Notice) -> int:
    return still_needed(node.settings, node.host.store, notice, node.stored_bytes(job))
