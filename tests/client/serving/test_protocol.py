import json
import math

import numpy as np
import pytest
import torch

from tdml.core.tensors import DTYPES, TensorSpec
from tdml.serving.signature import Signature
from tdml_client.serving.batching import Part, Prediction
from tdml_client.serving.errors import RequestError
from tdml_client.serving.inputs import columns_of
from tdml_client.serving.protocol import DATATYPES, Model
from tdml_client.serving.raw_tensors import RawTensor
from tests.client.serving.fake_replicas import SIGNATURE


def echo(dtype, row=(2,)):
    specs = {"x": TensorSpec(dtype, row)}
    return Model("m", "1", Signature(specs, specs, 8))


def read(dtype, data=None, binary=None, **changes):
    entry = {"name": "x", "shape": [2, 2], "datatype": DATATYPES[dtype]}
    if data is not None:
        entry["data"] = data
    if binary is not None:
        entry["parameters"] = {"binary_data_size": len(binary)}
    text = json.dumps({"inputs": [entry | changes]}).encode()
    return echo(dtype).read_request(text + (binary or b""), str(len(text)))


def echoed(dtype, request):
    part = Part(0, 0, request.rows, "a", (), request.columns)
    body, _ = echo(dtype).write_response(request, Prediction("id", [part]))
    return json.loads(body, parse_constant=pytest.fail)["outputs"][0]["data"]


def tensor_of(columns):
    return RawTensor.join([columns["x"]]).tensor()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_keeps_its_extremes_in_binary_and_in_flat_and_nested_json(dtype):
    kind = DTYPES[dtype]
    if kind is torch.bool:
        values = [True, False, False, True]
    elif kind.is_floating_point or kind.is_complex:
        values = [torch.finfo(kind).min, torch.finfo(kind).max, torch.finfo(kind).tiny, -0.0]
    else:
        values = [torch.iinfo(kind).min, torch.iinfo(kind).max, torch.iinfo(kind).max - 1, 0]
    tensor = torch.tensor(values, dtype=kind).view(2, 2)
    binary = tensor.view(torch.uint8).numpy().tobytes()
    nested = (torch.view_as_real(tensor) if kind.is_complex else tensor).tolist()
    flat = echoed(dtype, read(dtype, binary=binary))
    for data in flat, nested:
        assert bytes(read(dtype, data).columns["x"].data) == binary


def test_values_that_are_not_finite_are_spelt_out_in_valid_json():
    binary = np.float32([math.nan, math.inf, -math.inf, 1]).tobytes()
    spelt = ["NaN", "Infinity", "-Infinity", 1.0]
    assert echoed("float32", read("float32", binary=binary)) == spelt
    assert echoed("float32", read("float32", spelt)) == spelt


def test_numbers_are_taken_as_other_languages_write_them():
    assert tensor_of(read("int32", [1.0, 2, -3.0, 4e2]).columns).tolist() == [[1, 2], [-3, 400]]
    floats = tensor_of(read("float32", [1, 3.4028235e38, 0, 1e-60]).columns)
    assert floats.tolist() == [[1, torch.finfo().max], [0, 0]]


@pytest.mark.parametrize(
    ("dtype", "changes", "cause"),
    [
        ("int8", {"data": [1, 2, 3, 128]}, "beyond the range"),
        ("int8", {"data": [1, 2, 3, 128.0]}, "beyond the range"),
        ("uint8", {"data": [1, 2, 3, -1]}, "beyond the range"),
        ("int64", {"data": [1, 2, 3, 2**63]}, "beyond the range"),
        ("int64", {"data": [1, 2, 3, 10**30]}, "int64"),
        ("int64", {"data": [1, 2, 3.0, 2**53 + 1]}, "takes integers"),
        ("int64", {"data": [1, 2, 3, 1.5]}, "1.5"),
        ("int64", {"data": [1, 2, 3, True]}, "bool"),
        ("int64", {"data": [1, 2, 3, "4"]}, "str"),
        ("bool", {"data": [1, 0, 1, 2]}, "bool"),
        ("float16", {"data": [1, 2, 3, 65520]}, "beyond the range"),
        ("float32", {"data": [1, 2, 3, -1e39]}, "beyond the range"),
        ("float64", {"data": [1, 2, 3, 10**400]}, "range"),
        ("float8_e4m3fn", {"data": [1, 2, 3, "Infinity"]}, "beyond the range"),
        ("float32", {"data": [1, 2, 3, None]}, "null"),
        ("float32", {"data": "1,2"}, "array"),
        ("float32", {"data": [1, 2, 3]}, "3 values"),
        ("float32", {"data": [1, 2, 3, 4, 5]}, "5 values"),
        ("float32", {"data": [[1, 2, 3], [4]]}, "ragged"),
        ("float32", {"data": [[1, 2], 3, 4]}, "array"),
        ("float32", {"data": [[1, 2, 3, 4]]}, r"nested as \[1, 4\]"),
        ("float32", {"data": [1, 2, 3, 4], "shape": [4]}, r"takes \[-1, 2\]"),
        ("float32", {"data": [1, 2, 3, 4], "shape": []}, "shape"),
        ("float32", {"data": [1, 2, 3, 4], "shape": [-1, 2]}, "-1 rows"),
        ("float32", {"data": [1, 2, 3, 4], "shape": [2.5, 2]}, "malformed"),
        ("float32", {"data": [1, 2, 3, 4], "shape": [2**50, 2]}, "4 values"),
        ("float32", {"data": [], "shape": [0, 2]}, "0 rows"),
        ("float32", {"data": [1, 2, 3, 4], "datatype": "FP64"}, "takes FP32"),
        ("float32", {}, "either"),
        ("float32", {"data": [1, 2, 3, 4], "binary": bytes(16)}, "either"),
        ("float32", {"binary": bytes(15)}, "15 bytes"),
        ("float32", {"parameters": {"binary_data_size": 16}}, "0 left"),
        ("bool", {"binary": bytes([0, 1, 2, 0])}, "neither 0 nor 1"),
    ],
)
def test_a_wrong_input_is_named_with_the_cause(dtype, changes, cause):
    with pytest.raises(RequestError, match=f"The input 'x' .*{cause}"):
        read(dtype, **changes)


IDS = {"name": "ids", "shape": [1, 2], "datatype": "INT64", "data": [1, 2]}
SCALE = {"name": "scale", "shape": [1], "datatype": "FP32", "data": [1]}
CLASSES = {"name": "total", "parameters": {"classification": 3}}


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"inputs": [IDS]}, "'scale' is missing"),
        ({"inputs": [IDS, SCALE, IDS]}, "'ids' is given twice"),
        ({"inputs": [IDS, SCALE | {"name": "size"}]}, "'size' is not one of"),
        ({"inputs": [IDS, SCALE | {"shape": [2]}]}, "'scale' has 2 rows, and 'ids' has 1"),
        ({"inputs": [IDS, 3]}, "An input is malformed"),
        ({"inputs": [IDS, SCALE | {"data": [math.nan]}]}, "in quotes"),
        ({"inputs": [IDS, SCALE], "outputs": [{"name": "y"}]}, "no output 'y'"),
        ({"inputs": [IDS, SCALE], "outputs": [CLASSES]}, "classification"),
        ({"inputs": [IDS, SCALE], "id": 7}, r"\$.id"),
        ({"instances": [[1, 2]]}, "`inputs`"),
        (b"", "not JSON"),
        (b'{"id": "\xff", "inputs": []}', "not JSON"),
        pytest.param(b'{"extra": ' + b"[" * 200_000, "levels deep", id="deep"),
    ],
)
def test_a_wrong_message_is_refused_with_the_cause(message, cause):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    with pytest.raises(RequestError, match=cause):
        Model("m", "1", SIGNATURE).read_request(body, None)


@pytest.mark.parametrize("length", ["-1", "x", "", "9999", "²", None])
def test_the_json_and_the_binary_tensors_must_fill_the_body(length):
    text = json.dumps({"inputs": [IDS, SCALE]}).encode()
    with pytest.raises(RequestError, match=r"Content-Length|1 bytes that belong to no input"):
        Model("m", "1", SIGNATURE).read_request(
            text + b"!", str(len(text)) if length is None else length
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int16"])
def test_predict_takes_any_array_whose_values_fit(dtype):
    expected = torch.tensor([[1, 2], [3, 4]], dtype=DTYPES[dtype])
    for values in (
        [[1, 2], [3, 4]],
        np.array([[1.0, 3], [2, 4]]).T,
        np.array([[3, 4], [1, 2]], ">i4")[::-1],
        torch.tensor([[1.0, 3], [2, 4]], requires_grad=True).T,
        expected.to(torch.bfloat16),
    ):
        assert torch.equal(tensor_of(columns_of({"x": values}, echo(dtype).signature)), expected)


@pytest.mark.parametrize(
    "values",
    [[[1, 2], [3]], [["a", "b"]], None, [[0.5, 1]], [[math.nan, 1]], torch.tensor([[1, 2**15]])],
)
def test_predict_changes_no_value_silently(values):
    with pytest.raises(RequestError, match="The input 'x'"):
        columns_of({"x": values}, echo("int16").signature)
