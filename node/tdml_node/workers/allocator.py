"""Keeps glibc from handing a step's tensors back to the kernel, only to fault them in again."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the names of mallopt's settings, in malloc.h
_LARGEST_REUSED_BYTES = 32 * 2**20  # the most that glibc allows

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(limit_bytes: int) -> None:
    if _LIBC:
        _LIBC.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        _LIBC.mallopt(_TRIM_THRESHOLD, limit_bytes)


def release_freed_memory() -> None:
    if _LIBC:
        _LIBC.malloc_trim(0)
