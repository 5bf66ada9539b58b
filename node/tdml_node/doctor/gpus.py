"""Why a machine's NVIDIA GPU is not in use. It asks the system, since PyTorch may not see one."""

import os
from contextlib import suppress
from pathlib import Path

import torch

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def why_no_gpu(device: str, root: Path = Path("/")) -> tuple[str, str] | None:
    """The cause and the way out, for a node that computes on its CPU though `--device` is this.

    None if there is no sign of a GPU.
    """
    opened = any(root.glob("dev/nvidia[0-9]*")) or (root / "dev/dxg").exists()  # the latter: WSL
    in_container = (root / ".dockerenv").exists() or (root / "run/.containerenv").exists()
    has_cuda = torch.backends.cuda.is_built()
    if not opened:
        if in_container and (has_cuda or _has_card(root)):
            sign = "The host has a GPU" if _has_card(root) else "This image is built for a GPU"
            return (
                f"{sign}, and the container was given none.",
                "Start it with `--gpus all`, or by compose's GPU profile. The host needs the "
                "NVIDIA Container Toolkit.",
            )
        if _has_card(root):
            return "The machine has a GPU with no driver.", "Install NVIDIA's driver."
        return None
    if not has_cuda:
        return (
            f"The machine has a GPU, and torch {torch.__version__} is built without CUDA.",
            "Install a CUDA build of PyTorch, or use an image that has one.",
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "The machine has a GPU, and CUDA_VISIBLE_DEVICES hides it.", "Unset that variable."
    if device == "cpu":
        return "The machine has a GPU, and --device cpu leaves it unused.", "Give --device auto."
    return (
        f"The machine has a GPU that torch {torch.__version__} cannot compute on.",
        "Compare `nvidia-smi` with that build: the driver or the card may be too old for it.",
    )


def _has_card(root: Path) -> bool:
    """A container sees its host's bus."""
    for each in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((each / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
                return True
    return False
