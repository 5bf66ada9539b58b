"""Telling a cluster's machines apart, more finely than their numeric profiles do.

Two CPUs of one profile can take different kernels, which is why trainers are probed. A probe that
passed on one node says nothing of an unlike one, where an honest seat's replay could then differ.
"""

import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from tdml.core import Digest, Record
from tdml.core.records import digest_record
from tdml.proof.profile import Profile, detect_profile

MAX_LISTED = 4

_MODEL = {"vendor_id", "cpu family", "model", "cache size", "CPU implementer", "CPU part"}
_FEATURES = {"flags", "Features"}
_VECTOR_FEATURE = re.compile(r"sse|avx|fma|amx|f16c|asimd|sve|sme|bf16|i8mm")
_CPU_SETTING = re.compile(r"(ATEN|MKL|OPENBLAS|ONEDNN|DNNL)_(?!NUM_THREADS)")
_CARD_SETTING = re.compile(r"(CUBLAS|CUDNN|TORCH_CUDNN|NVIDIA_TF32)_")


class Machine(Record, frozen=True):
    profile: Profile
    details: Digest
    """Of the CPU's model, the maths libraries and the settings that choose their kernels."""


def describe_machine(device: str, threads: int) -> Machine:
    patterns = [_CPU_SETTING] if device == "cpu" else [_CPU_SETTING, _CARD_SETTING]
    settings = {n: v for n, v in os.environ.items() if any(each.match(n) for each in patterns)}
    cudnn = None if device == "cpu" else torch.backends.cudnn.version()
    libraries = torch.__config__.show(), cudnn, np.__version__, platform.libc_ver()
    return Machine(detect_profile(device, threads), digest_record((_cpu(), libraries, settings)))


def choose_machines(workers: Mapping[Machine, int], own: Machine) -> tuple[Machine, ...]:
    """One for each profile: the validator's own kind first, and then those with most workers."""
    ranked = sorted(workers, key=lambda m: (m != own, -workers[m], str(m.profile), m.details))
    chosen: dict[Profile, Machine] = {}
    for machine in ranked:
        chosen.setdefault(machine.profile, machine)
    return tuple(chosen.values())[:MAX_LISTED]


def _cpu() -> list[str]:
    found = {platform.processor()}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = (each.strip() for each in line.partition(":"))
            if name in _MODEL:
                found.add(f"{name}: {value}")
            elif name in _FEATURES:
                found.update(filter(_VECTOR_FEATURE.search, value.split()))
    return sorted(found)
