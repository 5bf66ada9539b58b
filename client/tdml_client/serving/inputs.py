"""Checks a caller's inputs against the model's. Every refusal names the input."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdml.core.tensors import TensorSpec
from tdml.serving.signature import Signature
from tdml_client.serving.errors import RequestError
from tdml_client.serving.raw_tensors import Columns, RawTensor


def refusal(name: str, flaw: str) -> RequestError:
    return RequestError(f"The input {name[:80]!r} {flaw}")


def check_names(given: Collection[str], signature: Signature) -> None:
    listed = ", ".join(map(repr, signature.inputs))
    seen = set()
    for name in given:
        if name not in signature.inputs:
            raise refusal(str(name), f"is not one of the model's. It takes: {listed}.")
        if name in seen:
            raise refusal(name, "is given twice.")
        seen.add(name)
    for name in signature.inputs:
        if name not in seen:
            raise refusal(name, f"is missing. The model takes: {listed}.")


def count_rows(shapes: Mapping[str, Sequence[int]], signature: Signature) -> int:
    """The first dimension, which all the inputs must share."""
    first = next(iter(shapes))
    for name, shape in shapes.items():
        row = signature.inputs[name].shape
        if not shape or tuple(shape[1:]) != row:
            raise refusal(
                name,
                f"has the shape {str(list(shape))[:80]}, and the model takes {[-1, *row]}, "
                "where -1 is the number of rows.",
            )
        if shape[0] < 1:
            raise refusal(name, f"has {shape[0]} rows. Send at least one.")
        if shape[0] != shapes[first][0]:
            raise refusal(name, f"has {shape[0]} rows, and {first!r} has {shapes[first][0]}.")
    return shapes[first][0]


def columns_of(values: Mapping[str, Any], signature: Signature) -> Columns:
    """From tensors, arrays or nested lists, of any type whose values the model's can hold."""
    check_names(values, signature)
    arrays = {name: _array_of(name, each, signature.inputs[name]) for name, each in values.items()}
    count_rows({name: array.shape for name, array in arrays.items()}, signature)
    return {name: convert(name, array, signature.inputs[name]) for name, array in arrays.items()}


def convert(name: str, values: NDArray[Any] | Tensor, row: TensorSpec) -> RawTensor:
    """Floats are rounded to the model's type. No other value may change."""
    if isinstance(values, Tensor):
        return RawTensor.of(values, row)
    dtype, kind = row.torch_dtype, values.dtype.kind
    if kind not in ("b" if dtype is torch.bool else "iufc" if dtype.is_complex else "iuf"):
        raise refusal(name, f"holds values of type {values.dtype}, and takes {row.dtype}.")
    if dtype.is_floating_point or dtype.is_complex:
        return RawTensor.of(_rounded(name, values, row), row)
    if dtype is not torch.bool:
        _check_integers(name, values, row.dtype)
    return RawTensor.of(torch.from_numpy(values.astype(row.dtype, order="C")), row)


def _array_of(name: str, values: Any, row: TensorSpec) -> NDArray[Any] | Tensor:
    """A tensor stays one only if it has the model's type."""
    if isinstance(values, Tensor):
        tensor = values.detach().to_dense().cpu().resolve_conj().resolve_neg()
        if tensor.dtype is row.torch_dtype:
            return tensor
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        raise refusal(name, "is not an array of numbers with rows of one length.") from None
    if not array.ndim and array.dtype.kind in "OSU":
        kind = type(values).__name__
        raise refusal(name, f"is of type {kind}. Give a tensor, an array or lists of numbers.")
    return array


def _rounded(name: str, values: NDArray[Any], row: TensorSpec) -> Tensor:
    wide = values.astype(np.complex128 if row.torch_dtype.is_complex else np.float64, order="C")
    limits = torch.finfo(row.torch_dtype)
    parts = wide.reshape(-1).view(np.float64)
    # The largest value, printed in few digits, is a little above itself, and rounds back.
    beyond = parts[np.abs(parts) > limits.max * (1 + limits.eps / 4)]
    if row.dtype != "float8_e4m3fn":  # it has no infinity
        beyond = beyond[np.isfinite(beyond)]
    if beyond.size:
        raise refusal(name, f"holds {beyond[0]}, which is beyond the range of {row.dtype}.")
    return torch.from_numpy(wide).to(row.torch_dtype)


def _check_integers(name: str, values: NDArray[Any], dtype: str) -> None:
    if not values.size:
        return
    if values.dtype.kind == "f":
        # Above 2**53 a float may already have been rounded to another integer.
        exact = (np.abs(values.astype(np.float64)) < 2.0**53) & (values == np.trunc(values))
        if not exact.all():
            raise refusal(name, f"holds {values[~exact][0]}, and takes integers of type {dtype}.")
    limits = np.iinfo(dtype)
    for value in int(values.min()), int(values.max()):
        if not limits.min <= value <= limits.max:
            raise refusal(name, f"holds {value}, which is beyond the range of {dtype}.")
