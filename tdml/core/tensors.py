"""Named tensors as canonical bytes in the safetensors format: equal tensors, equal digest."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Self

import msgspec
import torch
from msgspec import Meta
from torch import Tensor

from tdml.core.digests import Bytes
from tdml.core.errors import FormatError
from tdml.core.records import Record

MAX_HEADER_BYTES = 32 * 2**20
MAX_DIMENSIONS = 64

# In the order in which safetensors lays them out: widest first, so that every tensor is aligned.
_CODES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _CODES}

_NAME_OF_DTYPE = {dtype: name for name, dtype in DTYPES.items()}
_NAME_OF_CODE = {code: name for name, code in _CODES.items()}
_ORDER = {name: index for index, name in enumerate(_CODES)}
_WORD_BYTES = 8
_RESERVED_NAME = "__metadata__"

_Shape = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=MAX_DIMENSIONS)]


class TensorSpec(Record, frozen=True):
    dtype: str
    shape: _Shape

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise FormatError(
                f"TDML cannot carry tensors of dtype {self.dtype[:40]!r}. "
                f"Use one of: {', '.join(DTYPES)}."
            )
        # An empty tensor takes no bytes, but its strides must still fit in 64 bits.
        if math.prod(size or 1 for size in self.shape) >= 2**60:
            raise FormatError(f"No tensor can have the shape {str(self.shape)[:80]}.")

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(_NAME_OF_DTYPE.get(tensor.dtype) or str(tensor.dtype), tuple(tensor.shape))

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class _Entry(Record, frozen=True):
    dtype: str
    shape: _Shape
    data_offsets: tuple[int, int]


_HEADER_DECODER = msgspec.json.Decoder(dict[str, _Entry])


def pack(tensors: Mapping[str, Tensor]) -> Iterator[Bytes]:
    """The header, then each tensor's bytes, whatever the mapping's order, layout or device.

    Contiguous CPU tensors are not copied: leave them unchanged until the pieces have been used.
    """
    header, layout = _lay_out({name: TensorSpec.of(tensor) for name, tensor in tensors.items()})
    yield header
    for name, entry in layout.items():
        if entry.data_offsets[0] != entry.data_offsets[1]:
            yield _bytes_of(whole(tensors[name]))


def packed_bytes(specs: Mapping[str, TensorSpec]) -> int:
    """How many bytes `pack` gives for tensors of these specs."""
    return len(_lay_out(specs)[0]) + sum(spec.size_bytes for spec in specs.values())


def whole(tensor: Tensor) -> Tensor:
    """A tensor that is cut over several ranks, gathered; any other as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def unpack(buffer: Bytes, expected: Mapping[str, TensorSpec] | None = None) -> dict[str, Tensor]:
    """The tensors in untrusted bytes, which must be exactly what `pack` would give for them.

    They are views of a writable buffer, and copies of any other. A view is aligned to its dtype
    only, and some kernels round differently by address: clone it before a bit-exact computation.
    """
    data = memoryview(buffer).cast("B")
    specs = _read_specs(data) if expected is None else expected
    header, layout = _lay_out(specs)
    if bytes(data[: len(header)]) != header:
        raise FormatError(_explain_header(_read_specs(data), specs))
    size_bytes = len(header) + sum(spec.size_bytes for spec in specs.values())
    if len(data) != size_bytes:
        raise FormatError(f"These tensors take {size_bytes:,} bytes, and {len(data):,} were given.")
    if data.readonly or torch.frombuffer(data, dtype=torch.uint8).data_ptr() % _WORD_BYTES:
        data = memoryview(bytearray(data))
    body = data[len(header) :]
    return {
        name: _view(name, specs[name], body[slice(*layout[name].data_offsets)]) for name in specs
    }


def _lay_out(specs: Mapping[str, TensorSpec]) -> tuple[bytes, dict[str, _Entry]]:
    if _RESERVED_NAME in specs:
        raise FormatError(f"safetensors reserves the name {_RESERVED_NAME}. Rename that tensor.")
    layout = {}
    start = 0
    for name in sorted(specs, key=lambda name: (_ORDER[specs[name].dtype], name)):
        spec = specs[name]
        end = start + spec.size_bytes
        layout[name] = _Entry(_CODES[spec.dtype], spec.shape, (start, end))
        start = end
    text = msgspec.json.encode(layout)
    text += b" " * (-len(text) % _WORD_BYTES)
    _check_header_size(len(text))
    return len(text).to_bytes(_WORD_BYTES, "little") + text, layout


def _bytes_of(tensor: Tensor) -> memoryview:
    dense = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()
    # A dimension of size one counts as contiguous at any stride, which `view` would refuse.
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if tensor.dtype is torch.bool and raw.max() > 1:
        raw = raw.clamp(max=1)
    return raw.numpy().data


def _view(name: str, spec: TensorSpec, data: memoryview) -> Tensor:
    if not data:
        return torch.empty(spec.shape, dtype=spec.torch_dtype)
    flat = torch.frombuffer(data, dtype=spec.torch_dtype)
    if flat.dtype is torch.bool and flat.view(torch.uint8).max() > 1:
        raise FormatError(f"The bool tensor {name[:80]!r} holds a byte that is neither 0 nor 1.")
    return flat.view(spec.shape)


def _read_specs(data: memoryview) -> dict[str, TensorSpec]:
    end = _WORD_BYTES + int.from_bytes(data[:_WORD_BYTES], "little")
    if end > len(data):
        raise FormatError(f"Not packed tensors: {len(data):,} bytes cannot hold their header.")
    _check_header_size(end - _WORD_BYTES)
    try:
        layout = _HEADER_DECODER.decode(data[_WORD_BYTES:end])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"Not packed tensors: {error}") from None
    return {
        name: TensorSpec(_NAME_OF_CODE.get(entry.dtype, entry.dtype), entry.shape)
        for name, entry in sorted(layout.items())
    }


def _check_header_size(size_bytes: int) -> None:
    if size_bytes > MAX_HEADER_BYTES:
        raise FormatError(
            f"The list of tensors takes {size_bytes:,} bytes, over the limit of "
            f"{MAX_HEADER_BYTES:,}. Use fewer tensors or shorter names."
        )


def _explain_header(found: Mapping[str, TensorSpec], expected: Mapping[str, TensorSpec]) -> str:
    for name, spec in expected.items():
        if name not in found:
            return f"The tensor {name[:80]!r} is missing."
        if found[name] != spec:
            return f"The tensor {name[:80]!r} is {found[name]}, and should be {spec}."
    if extra := found.keys() - expected.keys():
        return f"The tensor {min(extra)[:80]!r} was not expected."
    return "These tensors are not in canonical form: their order, offsets or spacing differ."
