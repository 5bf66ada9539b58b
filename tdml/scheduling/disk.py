"""The disk that a job takes of one node, from what the chain shows."""

from tdml.core.units import format_bytes
from tdml.protocol.metadata import Listing, Notice
from tdml.protocol.terms import Role


def disk_needed(role: Role, memory_bytes: int, notice: Notice, *, bucket: bool = False) -> int:
    """0 if the notice does not say."""
    if (work := notice.work) is None:
        return 0
    disks = work.disks
    if role is Role.VALIDATOR:
        return disks.bucket if bucket else disks.validator
    if role is Role.SERVER:
        return disks.server
    if notice.stages or memory_bytes >= work.whole_memory_bytes:
        return disks.trainer
    # It gets no more of the model than its memory holds.
    return disks.rows + (disks.trainer - disks.rows) * memory_bytes // work.whole_memory_bytes


def why_disk_too_small(role: Role, listing: Listing, notice: Notice) -> str | None:
    needed = disk_needed(role, listing.hardware.memory_bytes, notice, bucket=listing.bucket)
    if listing.disk_bytes is None or needed <= listing.disk_bytes:
        return None
    has, due = format_bytes(listing.disk_bytes), format_bytes(needed)
    return f"it stores at most {has} (--disk), and the job needs {due}"
