"""The state of a worker's CUDA context, which outlives each piece of work.

In a worker that has not used a card, only `why_unusable` starts CUDA.
"""

import torch

from tdml.proof.executor import OutOfMemoryError


def count(device: str) -> int:
    """The cards that a node with this `--device` may use."""
    return torch.cuda.device_count() if torch.device(device).index is None else 1


def why_unusable(device: str) -> str | None:
    """PyTorch also lists a card that has failed, or is too old for any of its kernels."""
    if device == "cpu":
        return None
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:  # the latter from a build without CUDA
        cause = str(error).partition("\n")[0].rstrip(".")
        return f"PyTorch cannot compute on {device!r} here: {cause}. Use the device cpu."
    return None


def check_memory_sufficed() -> None:
    """Refuse a result that no replay may reproduce.

    When cuDNN cannot allocate a workspace it silently takes another kernel, with other bits.
    """
    if _ran_out_of_memory():
        raise OutOfMemoryError("The card ran out of memory for the kernels that a replay uses.")


def is_spoiled() -> bool:
    """A device-side assert fails every later call, and cuDNN keeps the kernel it fell back on."""
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return _ran_out_of_memory()


def release_memory() -> None:
    torch.cuda.empty_cache()


def _ran_out_of_memory() -> bool:
    if not torch.cuda.is_initialized():
        return False
    cards = range(torch.cuda.device_count())
    return any(torch.cuda.memory_stats(card).get("num_ooms") for card in cards)
