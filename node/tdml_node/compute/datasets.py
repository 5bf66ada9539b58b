"""A trainer's own rows, which federated jobs name and never receive."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tdml.core import Blobs, TdmlError
from tdml.core.tensors import TensorSpec
from tdml.graph.ir import Column
from tdml.training.data import CHUNK_BYTES, Shard, ShardWriter


def count_rows(path: Path) -> int:
    try:
        with safe_open(path, "pt") as file:
            lengths = {tuple(file.get_slice(name).get_shape()[:1]) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise TdmlError(
            f"Cannot read the dataset {path}: {error}. Give a safetensors file."
        ) from None
    if len(lengths) != 1 or lengths <= {(), (0,), (1,)}:
        raise TdmlError(f"The tensors in {path} must all have the same number of rows, 2 or more.")
    return int(lengths.pop()[0])


def load_dataset(path: Path, columns: Sequence[Column], blobs: Blobs) -> Shard:
    """The file's rows as a shard, if they are of the kind that the job trains on."""
    count, writer = count_rows(path), ShardWriter(blobs)
    step = max(1, CHUNK_BYTES // max(1, sum(column.spec.size_bytes for column in columns)))
    with safe_open(path, "pt") as file:
        for column in columns:
            present = column.name in file.keys()  # noqa: SIM118
            found = TensorSpec.of(_read(file, column, 0, 1)[0]) if present else "missing"
            if found != column.spec:
                raise TdmlError(
                    f"The job needs a column {column.name!r} with rows of {column.spec}, "
                    f"and in {path} it is {found}."
                )
        for first in range(0, count, step):
            stop = min(first + step, count)
            writer.add({each.name: _read(file, each, first, stop) for each in columns})
    return writer.finish()


def _read(file: Any, column: Column, first: int, stop: int) -> Tensor:
    """Doubles become float32 where the client's own did."""
    rows: Tensor = file.get_slice(column.name)[first:stop]
    return rows.float() if (rows.dtype, column.spec.dtype) == (torch.float64, "float32") else rows
