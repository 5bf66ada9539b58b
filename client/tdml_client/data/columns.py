"""A user's arrays, frames and numbers as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdml.core import JobError

_BARELY_SUPPORTED = (torch.uint16, torch.uint32, torch.uint64)
"""PyTorch can hardly compute with these, so they become int64 where that is exact."""


def keeps_doubles(model: nn.Module) -> bool:
    """NumPy makes doubles by default, which a float32 model would refuse."""
    dtypes = {each.dtype for each in model.parameters()}
    return not dtypes or torch.float64 in dtypes


def as_tensor(value: Any, *, keep_doubles: bool) -> Tensor | None:
    """None if the value is not numbers."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
    except (TypeError, ValueError, RuntimeError):
        return None
    narrow = tensor.dtype == torch.float64 and not keep_doubles
    if tensor.dtype in _BARELY_SUPPORTED:
        wide = tensor.long()
        tensor = wide if not (wide < 0).any() else tensor
    return (tensor.float() if narrow else tensor).detach().cpu()


def is_frame(value: Any) -> bool:
    """Whether it is a pandas DataFrame, told without importing pandas."""
    return all(hasattr(type(value), name) for name in ("iloc", "columns"))


def as_array(column: Any, where: str) -> Tensor | np.ndarray:
    """A whole column, with a row for each example. `where` names it."""
    if isinstance(column, Tensor | np.ndarray):
        return _numbers(column) if column.dtype == object else column
    if is_frame(column):
        arrays = [
            _from_series(series, f"The frame's column {name!r}, in {where},")
            for name, series in column.items()
        ]
        return np.stack(arrays, axis=1) if arrays else np.asarray(column)
    if hasattr(type(column), "iloc"):
        return _from_series(column, where.capitalize())
    try:
        return np.asarray(column)
    except ValueError:
        raise ragged(where) from None


def ragged(where: str) -> JobError:
    return JobError(
        f"The rows of {where} differ in shape. Pad them to one shape, or give a DataLoader whose "
        "collate_fn pads each batch."
    )


def _numbers(objects: Any) -> np.ndarray:
    """An array of Python objects, as `frame.values` is for mixed types, in one type if it can."""
    try:
        found = np.array(objects.tolist())
    except ValueError:
        return objects  # type: ignore[no-any-return]
    return found if found.dtype.kind in "biuf" else objects


def _from_series(series: Any, name: str) -> np.ndarray:
    """A missing value becomes NaN, which is refused later with its row."""
    array = np.asarray(series)
    if array.dtype == object:
        array = _numbers(series.astype(object).where(series.notna(), np.nan).to_numpy())
    if array.dtype.kind not in "biuf":
        raise JobError(
            f"{name} holds {series.dtype} values that are not numbers of one shape. Encode it, "
            "as pd.get_dummies does, or drop it."
        )
    return array
