"""The messages of the Open Inference Protocol, with its extension for binary tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct, field

from tdml.core.records import MAX_DEPTH, too_deep
from tdml.core.tensors import MAX_DIMENSIONS, TensorSpec
from tdml.serving.signature import Signature
from tdml_client.serving.batching import Prediction
from tdml_client.serving.errors import RequestError
from tdml_client.serving.inputs import check_names, count_rows, refusal
from tdml_client.serving.json_tensors import read_data, write_data
from tdml_client.serving.raw_tensors import Columns, RawTensor

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
"""In a message with binary tensors, how many bytes of JSON come before them."""

DATATYPES = {
    "bool": "BOOL",
    **{
        f"{sign}int{bits}": f"{sign.upper()}INT{bits}"
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    # The protocol has no names for these.
    "float8_e4m3fn": "FP8_E4M3",
    "float8_e5m2": "FP8_E5M2",
    "complex64": "COMPLEX64",
}


class _Parameters(Struct, frozen=True):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str = ""


class _Named(Struct):
    name: str


class _Input(_Named):
    shape: Annotated[list[Annotated[int, Meta(ge=-1, lt=2**53)]], Meta(max_length=MAX_DIMENSIONS)]
    datatype: str
    data: Raw = field(default_factory=Raw)
    parameters: _Parameters | None = None


class _Output(_Named):
    parameters: _Parameters | None = None


class _Message(Struct):
    inputs: Annotated[list[Raw], Meta(max_length=4096)]
    outputs: Annotated[list[_Output], Meta(max_length=4096)] | None = None
    id: Annotated[str, Meta(max_length=256)] | None = None
    parameters: _Parameters | None = None


_NO_PARAMETERS = _Parameters()


@dataclass(frozen=True, slots=True)
class InferRequest:
    id: str | None
    rows: int
    columns: Columns
    binary_outputs: dict[str, bool]
    """For each output that is wanted, whether it is wanted in binary."""


@dataclass(frozen=True)
class Model:
    name: str
    version: str
    signature: Signature

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [self.version],
            "platform": "tdml",
            "inputs": _described(self.signature.inputs),
            "outputs": _described(self.signature.outputs),
        }

    def read_request(self, body: bytes, json_length: str | None) -> InferRequest:
        """Raise `RequestError` for anything that the model cannot take."""
        text, binary = _split(body, json_length)
        message = _read_message(text)
        inputs = [_read_input(each) for each in message.inputs]
        check_names([each.name for each in inputs], self.signature)
        rows = count_rows({each.name: each.shape for each in inputs}, self.signature)
        columns = dict(self._read_columns(inputs, rows, binary))
        return InferRequest(message.id, rows, columns, self._wanted_outputs(message))

    def write_response(
        self, request: InferRequest, prediction: Prediction
    ) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if binary tensors follow that."""
        outputs: list[dict[str, object]] = []
        binary = []
        for name, in_binary in request.binary_outputs.items():
            raw = prediction.output(name)
            entry = {"name": name, "datatype": DATATYPES[raw.row.dtype], "shape": raw.shape}
            if in_binary:
                outputs.append(entry | {"parameters": {"binary_data_size": len(raw.data)}})
                binary.append(raw.data)
            else:
                outputs.append(entry | {"data": write_data(raw)})
        text = msgspec.json.encode(
            {
                "model_name": self.name,
                "model_version": self.version,
                "id": prediction.id,
                "parameters": _provenance(prediction),
                "outputs": outputs,
            }
        )
        return b"".join([text, *binary]), len(text) if binary else None

    def _read_columns(
        self, inputs: list[_Input], rows: int, binary: memoryview
    ) -> Iterator[tuple[str, RawTensor]]:
        for each in inputs:
            name, row = each.name, self.signature.inputs[each.name]
            if each.datatype != (wanted := DATATYPES[row.dtype]):
                raise refusal(
                    name, f"has the datatype {each.datatype[:20]!r}, and the model takes {wanted}."
                )
            size_bytes = (each.parameters or _NO_PARAMETERS).binary_data_size
            if (size_bytes is None) != bool(each.data):
                raise refusal(name, "needs either `data` or `binary_data_size`, and not both.")
            if size_bytes is None:
                yield name, read_data(name, each.data, row, rows)
            else:
                yield name, _read_binary(name, binary, size_bytes, row, rows)
                binary = binary[size_bytes:]
        if binary:
            raise RequestError(f"The body has {len(binary):,} bytes that belong to no input.")

    def _wanted_outputs(self, message: _Message) -> dict[str, bool]:
        default = (message.parameters or _NO_PARAMETERS).binary_data_output
        wanted = {}
        for each in message.outputs or ():
            parameters = each.parameters or _NO_PARAMETERS
            if each.name not in self.signature.outputs:
                listed = ", ".join(map(repr, self.signature.outputs))
                raise RequestError(f"The model has no output {each.name[:80]!r}. It has: {listed}.")
            if parameters.classification or parameters.shared_memory_region:
                raise RequestError(
                    f"The output {each.name!r} asks for classification or shared memory, which "
                    "this server lacks. Ask for the plain tensor."
                )
            asked = parameters.binary_data
            wanted[each.name] = default if asked is None else asked
        return wanted or dict.fromkeys(self.signature.outputs, default)


def _described(rows: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": DATATYPES[row.dtype], "shape": [-1, *row.shape]}
        for name, row in rows.items()
    ]


def _split(body: bytes, json_length: str | None) -> tuple[bytes, memoryview]:
    if json_length is None:
        return body, memoryview(b"")
    if not json_length.isdecimal() or len(json_length) > 18 or int(json_length) > len(body):
        raise RequestError(
            f"Inference-Header-Content-Length is {json_length[:20]!r}. It must be the length of "
            f"the JSON at the start of the body, which has {len(body):,} bytes."
        )
    return body[: int(json_length)], memoryview(body)[int(json_length) :]


def _read_message(text: bytes) -> _Message:
    if too_deep(text):
        raise RequestError(f"The request nests more than {MAX_DEPTH} levels deep.")
    try:
        return msgspec.json.decode(text, type=_Message)
    except msgspec.ValidationError as error:
        raise RequestError(f"Not an inference request: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = ' Write "NaN" and "Infinity" in quotes.' * (b"NaN" in text or b"Infinity" in text)
        raise RequestError(f"The request is not JSON: {error}.{hint}") from None


def _read_input(text: Raw) -> _Input:
    try:
        try:
            return msgspec.json.decode(text, type=_Input)
        except msgspec.ValidationError as error:
            name = msgspec.json.decode(text, type=_Named).name
            raise refusal(name, f"is malformed: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"An input is malformed: {error}.") from None


def _read_binary(
    name: str, binary: memoryview, size_bytes: int, row: TensorSpec, rows: int
) -> RawTensor:
    if size_bytes != (needed := rows * row.size_bytes):
        raise refusal(name, f"has {size_bytes:,} bytes, and its shape and type need {needed:,}.")
    if size_bytes > len(binary):
        raise refusal(name, f"has {size_bytes:,} bytes, and the body has {len(binary):,} left.")
    data = binary[:size_bytes]
    if row.dtype == "bool" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise refusal(name, "is of type BOOL, and holds a byte that is neither 0 nor 1.")
    return RawTensor(row, rows, data)


def _provenance(prediction: Prediction) -> dict[str, str]:
    """The protocol's parameters are scalars, so the signed answers go as JSON in a string."""
    batches = [
        {
            "replica": part.replica,
            "first_row": part.first_in_batch,
            "rows": part.rows,
            "stages": part.answers,
        }
        for part in prediction.parts
    ]
    return {
        "replica": ",".join(dict.fromkeys(part.replica for part in prediction.parts)),
        "signed_answers": msgspec.json.encode(batches).decode(),
    }
