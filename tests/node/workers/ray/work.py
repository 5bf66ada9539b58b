"""Work that a Ray node's worker must be able to import."""

import os
import threading
from pathlib import Path

import torch

from tdml.core import Blobs, Digest, digest_of


def node() -> str:
    return os.environ["PYTHON_NODE_NAME"]


def threads() -> int:
    return torch.get_num_threads()


def ranks() -> int:
    return torch.distributed.get_world_size()


def hang_once(mark: Path) -> str:
    """The first call leaves its node's name and its process's id, and never returns."""
    if not mark.exists():
        (draft := mark.with_suffix(".draft")).write_text(f"{node()} {os.getpid()}")
        draft.rename(mark)
        threading.Event().wait()
    return node()


def reverse(blobs: Blobs, digest: Digest) -> tuple[str, Digest]:
    return node(), blobs.put(blobs.get(digest)[::-1])


def environment_digests() -> list[Digest]:
    return [digest_of(value.encode()) for value in os.environ.values()]


def tell_cards(pipe) -> None:
    pipe.send_bytes(os.environ["CUDA_VISIBLE_DEVICES"].encode())
