"""What this process may use of the machine, within the limits of its container or service."""

import contextlib
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from msgspec import msgpack

from tdml_node.workers.forkserver import ForkServer


def memory_bytes(root: Path = Path("/")) -> int:
    limits = [*_cgroup_values(root, "", "memory.max")]
    limits += _cgroup_values(root, "memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(each) for each in limits if each.isdigit())])


def data_bytes() -> int | None:
    """How much of this process RLIMIT_DATA counts. None where that caps nothing, as on macOS."""
    return getattr(psutil.Process().memory_info(), "data", 0) or None


def cores(root: Path = Path("/")) -> int:
    """Physical ones: a second thread on a core adds little to dense arithmetic."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    quotas = [each.split() for each in _cgroup_values(root, "", "cpu.max")]
    first_version = (_cgroup_values(root, "cpu", f"cpu.cfs_{x}_us") for x in ("quota", "period"))
    quotas += map(list, zip(*first_version, strict=False))
    counts += [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min(counts))


def free_card_bytes(forks: ForkServer, device: str) -> int | None:
    """None if PyTorch cannot use the card. A child asks, since CUDA does not survive a fork."""
    import torch

    if not torch.backends.cuda.is_built():
        return None
    child = forks.start(f"{__name__}:ask_card", device)
    with child.connection as pipe, contextlib.suppress(EOFError):
        return msgpack.decode(pipe.recv_bytes(9), type=int)
    return None


def ask_card(pipe: Connection, device: str) -> None:
    import torch

    from tdml_node.workers.cards import why_unusable

    if why_unusable(device) is None:
        pipe.send_bytes(msgpack.encode(torch.cuda.mem_get_info(device)[0]))


def _cgroup_values(root: Path, controller: str, name: str) -> Iterator[str]:
    """A setting of this process's group and of each above it. Version 2 names no controller."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with contextlib.suppress(OSError):
                    yield (root / "sys/fs/cgroup" / controller / level / name).read_text().strip()
