"""Tensors as plain bytes, which are cut and joined by rows without PyTorch's thread pool."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tdml.core.tensors import TensorSpec


class RawTensor(NamedTuple):
    """Row-major and little-endian, as the Open Inference Protocol sends them."""

    row: TensorSpec
    rows: int
    data: memoryview

    @classmethod
    def of(cls, tensor: Tensor, row: TensorSpec) -> "RawTensor":
        # A dimension of size one counts as contiguous at any stride, which `view` would refuse.
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
        return cls(row, len(tensor), flat.view(torch.uint8).numpy().data)

    @classmethod
    def join(cls, parts: Sequence["RawTensor"]) -> "RawTensor":
        """A copy, which is writable and aligned whatever the parts are."""
        data = memoryview(bytearray().join(part.data for part in parts))
        return cls(parts[0].row, sum(part.rows for part in parts), data)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, *self.row.shape

    def cut(self, first: int, rows: int) -> "RawTensor":
        row_bytes = len(self.data) // self.rows
        return RawTensor(self.row, rows, self.data[first * row_bytes : (first + rows) * row_bytes])

    def tensor(self) -> Tensor:
        """A view of what `join` gave."""
        if not self.data:
            return torch.empty(self.shape, dtype=self.row.torch_dtype)
        return torch.frombuffer(self.data, dtype=self.row.torch_dtype).view(self.shape)


Columns = dict[str, RawTensor]
