"""A tensor's `data` in JSON, which has no complex numbers, NaN or infinity."""

import math
from functools import cache
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from tdml.core.tensors import TensorSpec
from tdml_client.serving.inputs import convert, refusal
from tdml_client.serving.raw_tensors import RawTensor

_Float = float | Literal["NaN", "Infinity", "-Infinity"]
_SPELLINGS = {math.inf: "Infinity", -math.inf: "-Infinity"}


def read_data(name: str, data: msgspec.Raw, row: TensorSpec, rows: int) -> RawTensor:
    """Flat in row-major order, or nested as the shape is. A complex number is two numbers."""
    dtype, text = row.torch_dtype, bytes(data)
    shape = (rows, *row.shape, *[2] * dtype.is_complex)
    count = math.prod(shape)
    # Counted first, since a parsed number takes many times the memory of its text.
    if (given := text.count(b",") + 1) > max(count, rows):
        raise refusal(name, f"has {given:,} values, and its shape needs {count:,}.")
    depth = len(shape) if text.count(b"[") > 1 else 1
    try:
        values = _parse(text, depth, row)
    except msgspec.ValidationError as error:
        raise refusal(name, f"has data that is not an array of {row.dtype}: {error}.") from None
    except OverflowError:
        raise refusal(name, f"holds an integer beyond the range of {row.dtype}.") from None
    except ValueError:
        raise refusal(name, "has ragged data: its nested arrays differ in length.") from None
    if depth > 1 and values.shape != shape:
        raise refusal(name, f"has data nested as {list(values.shape)}, not as {list(shape)}.")
    if values.size != count:
        raise refusal(name, f"has {values.size:,} values, and its shape needs {count:,}.")
    values = values.view(np.complex128) if dtype.is_complex else values
    return convert(name, values.reshape(rows, *row.shape), row)


def write_data(raw: RawTensor) -> list[Any]:
    """Flat. What is not finite is spelt out, where an encoder would write `null`."""
    tensor = raw.tensor()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    values: list[Any] = tensor.flatten().tolist()
    if tensor.is_floating_point() and not all(map(math.isfinite, values)):
        return [each if math.isfinite(each) else _SPELLINGS.get(each, "NaN") for each in values]
    return values


def _parse(text: bytes, depth: int, row: TensorSpec) -> NDArray[Any]:
    dtype = row.torch_dtype
    if dtype is torch.bool:
        return np.array(_decoder(bool, depth).decode(text), np.bool_)
    if dtype.is_floating_point or dtype.is_complex:
        return np.array(_decoder(_Float, depth).decode(text), np.float64)
    try:
        return np.array(_decoder(int, depth).decode(text), row.dtype)
    except msgspec.ValidationError:  # Some encoders write 3 as 3.0.
        return np.array(_decoder(float, depth).decode(text), np.float64)


@cache
def _decoder(kind: Any, depth: int) -> msgspec.json.Decoder[Any]:
    for _ in range(depth):
        kind = list[kind]
    return msgspec.json.Decoder(kind)
