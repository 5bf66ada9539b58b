"""The CPU time, the memory and the disk writes of a process together with its descendants."""

import contextlib
import threading

import psutil

_SAMPLE_SECONDS = 0.02


def _family(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def cpu_seconds(root: psutil.Process) -> float:
    """User and system time, with that of descendants that have ended."""
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = _family(root)
            total = sum(sum(process.cpu_times()[:4]) for process in family)
            # One that ended meanwhile may have been counted twice, or not at all.
            if all(process.is_running() for process in family):
                return float(total)
        if not root.is_running():
            raise psutil.NoSuchProcess(root.pid)


def written_bytes(root: psutil.Process) -> int:
    """What a family has written to files, by the kernel's count, even if it was soon deleted."""
    return sum(process.io_counters().write_bytes for process in _family(root))


class MemoryWatch:
    """Samples what a family holds: all the largest member's pages, and the others' private ones."""

    def __init__(self, pid: int) -> None:
        self.peak_bytes = 0
        self._root, self._closed = psutil.Process(pid), threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            with contextlib.suppress(psutil.Error):
                sizes = [process.memory_full_info() for process in _family(self._root)]
                shared_bytes = max(each.rss - each.uss for each in sizes)
                held_bytes = shared_bytes + sum(each.uss for each in sizes)
                self.peak_bytes = max(self.peak_bytes, held_bytes)
