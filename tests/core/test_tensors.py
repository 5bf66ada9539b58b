import json
import math
from contextlib import suppress

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdml.core import FormatError, records
from tdml.core.tensors import DTYPES, TensorSpec, pack, unpack

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def packed(tensors):
    return bytearray(b"".join(pack(tensors)))


def specs_of(tensors):
    return {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}


def bits(tensors):
    return {
        name: (
            tensor.dtype,
            tensor.shape,
            torch.empty(tensor.numel(), dtype=tensor.dtype)
            .copy_(tensor.flatten())
            .view(torch.uint8)
            .tolist(),
        )
        for name, tensor in tensors.items()
    }


def by_hand(header, body=b""):
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return bytearray(len(text).to_bytes(8, "little") + text + body)


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@st.composite
def any_tensor(draw):
    """Any dtype, any bit pattern, any order of dimensions in memory."""
    dtype = draw(st.sampled_from(list(DTYPES.values())))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    size, top = math.prod(shape) * dtype.itemsize, 2 if dtype is torch.bool else 256
    raw = torch.randint(top, (size,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).view(shape).permute(draw(st.permutations(range(len(shape)))))


any_tensors = st.dictionaries(st.text('ab.0"\\\né😀', max_size=4), any_tensor(), max_size=5)


@seeded
@given(any_tensors)
def test_the_same_bits_come_back(tensors):
    data, specs = packed(tensors), specs_of(tensors)
    assert bits(unpack(data)) == bits(unpack(bytes(data), specs)) == bits(tensors)


@seeded
@given(any_tensors)
def test_the_bytes_are_those_that_safetensors_writes_whatever_the_order_and_layout(tensors):
    plain = {
        name: tensors[name].clone(memory_format=torch.contiguous_format)
        for name in reversed(tensors)
    }
    assert packed(tensors) == packed(plain) == safetensors.torch.save(plain)


@seeded
@given(any_tensors, st.data())
def test_damaged_bytes_are_refused_or_are_the_canonical_form_of_something(tensors, draws):
    data = packed(tensors)
    place = draws.draw(st.integers(0, len(data) - 1))
    for wrong_length in (data[:place], data + b"\0"):
        with pytest.raises(FormatError):
            unpack(wrong_length)
    data[place] = draws.draw(st.integers(0, 255))
    with suppress(FormatError):
        assert packed(unpack(data)) == data


@pytest.mark.parametrize(
    "tensor",
    [
        torch.nn.Parameter(torch.ones(2, 3)),
        torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
        torch.arange(12.0).bfloat16().view(3, 4).T,
        torch.arange(12.0).half()[3::20],
        torch.tensor(True).expand(2, 2),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.eye(3).to_sparse(),
    ],
)
def test_a_tensor_is_packed_by_its_values_not_its_storage(tensor):
    back = unpack(packed({"t": tensor}))["t"]
    assert back.dtype == tensor.dtype and back.tolist() == tensor.to_dense().tolist()


def test_any_true_byte_is_packed_as_one():
    odd = torch.tensor([0, 7], dtype=torch.uint8).view(torch.bool)
    assert packed({"t": odd}) == packed({"t": torch.tensor([False, True])})


def test_packing_and_unpacking_copy_nothing():
    tensor = torch.zeros(4)
    pieces = list(pack({"t": tensor}))
    tensor += 1
    data = bytearray(b"".join(pieces))
    unpack(data)["t"].add_(1)
    assert unpack(data)["t"].tolist() == [2] * 4


def test_tensors_from_a_read_only_or_misaligned_buffer_are_safe_to_use():
    data = bytes(packed({"t": torch.zeros(4, dtype=torch.float64)}))
    for buffer in (data, memoryview(bytearray(b"x" + data))[1:]):
        assert unpack(buffer)["t"].add_(1).data_ptr() % 8 == 0
        assert unpack(buffer)["t"].tolist() == [0] * 4


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "cannot hold their header"),
        (b"\xff" * 16, "cannot hold their header"),
        (by_hand([]), "Not packed tensors"),
        (by_hand({"a": entry("F32", [-1], 0, 0)}), "Not packed tensors"),
        (by_hand({"a": entry("F32", [1] * 65, 0, 4)}, bytes(4)), "Not packed tensors"),
        (by_hand({"a": entry("F99", [], 0, 4)}, bytes(4)), "dtype 'F99'"),
        (by_hand({"a": entry("U8", [2**40], 0, 2**40)}), "take 1,099,511,627,"),
        (by_hand({"a": entry("U8", [0, 2**40, 2**40], 0, 0)}), "No tensor can have"),
        (by_hand({"a": entry("BOOL", [], 0, 1)}, b"\2"), "neither 0 nor 1"),
        (by_hand({"__metadata__": entry("U8", [], 0, 1)}, b"x"), "reserves"),
        (by_hand({"a": entry("U8", [], 0, 1), "b": entry("U8", [], 0, 1)}, b"xy"), "canonical"),
        (by_hand({"b": entry("U8", [], 0, 1), "a": entry("U8", [], 1, 2)}, b"xy"), "canonical"),
    ],
)
def test_malformed_bytes_are_refused_with_the_cause(data, cause):
    with pytest.raises(FormatError, match=cause):
        unpack(data)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({}, "'w' is missing"),
        ({"w": torch.ones(3, 2)}, r"is float32\[3, 2\], and should be float32\[2, 3\]"),
        ({"w": torch.ones(2, 3).int()}, "is int32"),
        ({"w": torch.ones(2, 3), "x": torch.ones(0)}, "'x' was not expected"),
    ],
)
def test_tensors_unlike_those_expected_are_refused(sent, cause):
    with pytest.raises(FormatError, match=cause):
        unpack(packed(sent), {"w": TensorSpec("float32", (2, 3))})


def test_a_spec_from_a_peer_is_checked():
    for spec in ({"dtype": "object", "shape": []}, {"dtype": "int8", "shape": [-1]}):
        with pytest.raises(FormatError):
            records.decode(records.encode(spec), TensorSpec)
    with pytest.raises(FormatError, match=r"dtype 'torch\.complex128'"):
        packed({"t": torch.ones(1, dtype=torch.complex128)})
