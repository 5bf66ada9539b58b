"""Telling whether two files hold any of the same rows, without keeping the rows."""

from pathlib import Path

import numpy as np
import torch
from blake3 import blake3
from safetensors import safe_open

from tdml.core import Bytes, Digest, digest_of
from tdml.core.streams import PIECE_BYTES


def digest_file(path: Path) -> Digest:
    with path.open("rb") as file:
        return digest_of(iter(lambda: file.read(PIECE_BYTES), b""))


def fingerprint_rows(path: Path, key: bytes) -> bytes:
    """Eight bytes for each row of the file's widest columns, as float32.

    Labels alone would make all files alike, and whole rows would make a relabelled file new.
    """
    prints = bytearray()
    with safe_open(path, "pt") as file:
        columns = [file.get_slice(name) for name in file.keys()]  # noqa: SIM118
        widths = [int(np.prod(column.get_shape()[1:])) for column in columns]
        widest = [each for each, width in zip(columns, widths, strict=True) if width == max(widths)]
        step = max(1, PIECE_BYTES // (4 * max(1, *widths)))
        # Among columns of one number each there is no telling which is the label.
        for group in [[each] for each in widest] if max(widths) > 1 else [widest]:
            count = group[0].get_shape()[0]
            for first in range(0, count, step):
                stop = min(first + step, count)
                pieces = [each[first:stop].float().reshape(stop - first, -1) for each in group]
                for row in torch.cat(pieces, dim=1).numpy():
                    prints += blake3(row.tobytes(), key=key).digest(8)
    return np.unique(np.frombuffer(prints, "<u8")).tobytes()


def share_a_row(first: Bytes, second: Bytes) -> bool:
    ours, theirs = np.frombuffer(first, "<u8"), np.frombuffer(second, "<u8")
    return bool(np.isin(ours, theirs, assume_unique=True).any())
