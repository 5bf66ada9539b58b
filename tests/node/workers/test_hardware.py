import os

import psutil
import pytest

from tdml.core.files import write_atomically
from tdml_node.workers import hardware

VERSION_2 = {
    "proc/self/cgroup": "0::/outer/inner\n",
    "sys/fs/cgroup/outer/memory.max": "4096\n",
    "sys/fs/cgroup/outer/inner/memory.max": "max\n",
    "sys/fs/cgroup/outer/cpu.max": "max 100000\n",
    "sys/fs/cgroup/outer/inner/cpu.max": "350000 100000\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1_IN_A_CONTAINER])
def test_the_tightest_limit_of_any_enclosing_group_counts(tmp_path, files):
    for name, text in files.items():
        write_atomically(tmp_path / name, text.encode())
    assert (hardware.memory_bytes(tmp_path), hardware.cores(tmp_path)) == (4096, 3)


def test_without_groups_the_whole_machine_counts(tmp_path):
    assert hardware.memory_bytes(tmp_path) == psutil.virtual_memory().total
    assert hardware.cores(tmp_path) == 16
