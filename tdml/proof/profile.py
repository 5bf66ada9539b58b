"""The numeric profile: what must be equal on two machines for their bits to be equal."""

import os
import platform
from operator import attrgetter
from typing import Annotated

import torch
from msgspec import Meta

from tdml.core import Record, TdmlError, digest_of
from tdml.graph.runtime.distributed import Parallelism

Label = Annotated[str, Meta(max_length=120)]


class Profile(Record, frozen=True):
    build: Label
    device: Label
    """`cpu`, or `cuda` and the card's name."""
    instructions: Label
    threads: Annotated[int, Meta(ge=1, le=256)]
    ranks: Annotated[int, Meta(ge=1, le=64)] = 1
    parallelism: Parallelism | None = None
    """How a stage is spread, if there is more than one rank."""

    def __str__(self) -> str:
        spread = f", {self.ranks} {self.parallelism}-parallel ranks" if self.ranks > 1 else ""
        machine = f"torch {self.build} on {self.device} ({self.instructions})"
        return f"{machine}, threads={self.threads}{spread}"

    def unlike(self, own: "Profile") -> str | None:
        """Why a machine with the profile `own` cannot compute under this one, if it cannot."""
        machine = attrgetter("build", "device", "instructions")
        if machine(self) == machine(own):
            return None
        return f"it runs {self}, which cannot be reproduced with {own}"


PORTABLE_PROFILE = Profile("portable", "any", "any", 1)
"""In a portable job's traces it stands for every machine's, so the same work has one digest."""


def detect_profile(device: str, threads: int) -> Profile:
    """This machine's profile. On a GPU this starts CUDA, so call it in a worker."""
    name = "cpu"
    if device != "cpu":
        if not torch.cuda.is_available():
            raise TdmlError(f"PyTorch finds no {device} device here. Use --device cpu.")
        name = f"cuda {torch.cuda.get_device_name(device)}"
    return Profile(
        build=f"{torch.__version__} {digest_of(torch.version.git_version.encode())[:8]}",
        device=name,
        instructions=f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        threads=threads,
    )


def pin_numerics(threads: int) -> None:
    """Make this process repeat its results, whatever the job's graph asks for."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(True)
    # A stage zeroes what its graph leaves uninitialised; filling every buffer costs a pass more.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    # By default cuDNN keeps 10 bits of a float32, and the model would depend on who was hired.
    torch.backends.cudnn.allow_tf32 = False
