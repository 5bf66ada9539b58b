import contextlib
import gzip
import http.client
import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import msgspec
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tdml.core import TdmlError, digest_of
from tdml.core.tensors import TensorSpec, pack
from tdml.serving.answers import SignedAnswer
from tdml.serving.signature import Signature
from tdml_client.serving import bodies
from tdml_client.serving.backend import QuotaError
from tdml_client.serving.errors import RequestError, UnavailableError
from tdml_client.serving.gateway import Gateway
from tests.client.serving.fake_replicas import (
    DOMAIN,
    SIGNATURE,
    WALLET,
    FakeReplica,
    inputs,
    model,
    wait_until,
)

INFER = "/v2/models/demo/infer"
LIMIT_BYTES = 2**20


@contextlib.contextmanager
def serving(*replicas, signature=SIGNATURE, **settings):
    with Gateway("demo", signature, max_request_bytes=LIMIT_BYTES, **settings) as gateway:
        for replica in replicas:
            gateway.add(replica)
        yield gateway


@pytest.fixture(scope="module")
def gateway():
    with serving(FakeReplica()) as running:
        yield running


@pytest.fixture
def triton_client(gateway):
    with triton.InferenceServerClient(urlsplit(gateway.url).netloc) as client:
        yield client


def message(first=1, **fields):
    ids = {"name": "ids", "shape": [1, 2], "datatype": "INT64", "data": [first, 0]}
    scale = {"name": "scale", "shape": [1], "datatype": "FP32", "data": [0.5]}
    return json.dumps({"inputs": [ids, scale], **fields}).encode()


def begin(gateway, path=INFER, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(gateway.url).netloc, timeout=30)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def call(gateway, path=INFER, body=None, **headers):
    with contextlib.closing(begin(gateway, path, body, **headers)) as connection:
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def expecting(gateway, size_bytes, header="Accept: */*"):
    """A request that waits to be asked for its body, as curl's large ones do."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port), timeout=30)
    lines = f"POST {INFER} HTTP/1.1", "Host: localhost", "Expect: 100-continue", header
    connection.sendall("\r\n".join([*lines, f"Content-Length: {size_bytes}\r\n\r\n"]).encode())
    return connection


def metric(gateway, name, **labels):
    families = text_string_to_metric_families(call(gateway, "/metrics").text)
    samples = [each for family in families for each in family.samples]
    return sum(s.value for s in samples if (s.name, s.labels) == (f"tdml_serving_{name}", labels))


def triton_inputs(columns, binary=True):
    arrays = {name: column.numpy() for name, column in columns.items()}
    return [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in arrays.items()
    ]


def test_tritonclient_reads_health_and_metadata(triton_client):
    assert triton_client.is_server_live() and triton_client.is_server_ready()
    assert triton_client.is_model_ready("demo") and triton_client.is_model_ready("demo", "1")
    assert not triton_client.is_model_ready("other")
    assert not triton_client.is_model_ready("demo", "2")
    assert triton_client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = triton_client.get_model_metadata("demo", "1")
    assert metadata["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, 2]}
    assert [each["name"] for each in metadata["outputs"]] == ["scaled", "total"]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_infers(triton_client, binary, compression):
    result = triton_client.infer(
        "demo",
        triton_inputs(inputs(3, 20), binary),
        request_id="order-7",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "order-7"
    for name, expected in model(**inputs(3, 20)).items():
        assert np.array_equal(result.as_numpy(name), expected)


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_gets_only_the_output_it_asks_for_even_if_not_finite(triton_client, binary):
    columns = inputs(3) | {"scale": torch.tensor([torch.inf])}
    outputs = [triton.InferRequestedOutput("scaled", binary)]
    result = triton_client.infer("demo", triton_inputs(columns), "1", outputs)
    assert np.array_equal(result.as_numpy("scaled"), [[np.inf, np.nan]], equal_nan=True)
    assert ("data" in result.get_output("scaled")) != binary
    assert result.as_numpy("total") is None


@pytest.mark.parametrize("ids", [torch.ones(1, 3).long(), torch.ones(1, 2), inputs(-1)["ids"]])
def test_tritonclient_is_told_which_input_is_wrong(triton_client, ids):
    with pytest.raises(InferenceServerException, match=r"\[400\].*'ids'"):
        triton_client.infer("demo", triton_inputs(inputs(1) | {"ids": ids}))


def test_a_response_names_its_replica_and_carries_an_answer_that_verifies(gateway):
    response = json.loads(call(gateway, body=message(5)).text)
    (batch,) = json.loads(response["parameters"]["signed_answers"])
    signed = msgspec.convert(batch["stages"][0], SignedAnswer)
    assert response["id"] and response["parameters"]["replica"] == batch["replica"] == "a"
    assert signed.signer(DOMAIN) == WALLET.address
    assert signed.answer.input == digest_of(pack(inputs(5)))
    assert signed.answer.output == digest_of(pack(model(**inputs(5))))


def test_callers_in_threads_and_over_http_each_get_their_own_rows(gateway):
    def ask(n):
        if n % 2:
            return gateway.predict(inputs(n, n))["total"].tolist() == list(range(n, 2 * n))
        return json.loads(call(gateway, body=message(n)).text)["outputs"][1]["data"] == [n]

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(ask, range(48)))
    with pytest.raises(RequestError, match="'ids'"):
        gateway.predict(inputs(-1))


@pytest.mark.parametrize("value", [None, "raw text", iter([])])
def test_what_is_no_array_is_refused_by_its_type(gateway, value):
    with pytest.raises(RequestError, match=f"'ids' is of type {type(value).__name__}"):
        gateway.predict({**inputs(1), "ids": value})


def test_a_wrong_path_is_told_the_right_one(gateway):
    assert f"POST {INFER}" in json.loads(call(gateway, "/").text)["error"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v1", None, {}, 404),
        ("/v2/models/other/infer", message(), {}, 404),
        (INFER, None, {}, 405),
        (INFER, b"{", {}, 400),
        (INFER, message(), {"content_encoding": "br"}, 415),
        (INFER, message(), {"content_encoding": "gzip"}, 400),
        (INFER, gzip.compress(message())[:-4], {"content_encoding": "gzip"}, 400),
        (INFER, gzip.compress(bytes(8 * LIMIT_BYTES)), {"content_encoding": "gzip"}, 413),
        (INFER, b"", {"content_length": str(2**40)}, 413),
        (INFER, bytes(4 * LIMIT_BYTES), {}, 413),
        (INFER, [bytes(LIMIT_BYTES), b" "], {}, 413),
        (INFER, message(), {"origin": "http://localhost"}, 403),
        (INFER, message(), {"origin": "null"}, 403),
        ("/v2", None, {"host": "rebound.example"}, 403),
        ("/v2", None, {"host": "127.0.0.1.rebound.example:80"}, 403),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else "",
)
def test_each_refusal_has_its_status_and_an_error(gateway, path, body, headers, status):
    response = call(gateway, path, body, **headers)
    assert response.status == status and json.loads(response.text)["error"]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "[::1]:8000", "127.0.0.2"])
def test_loopback_is_known_by_any_of_its_names(gateway, host):
    assert call(gateway, "/v2", host=host).status == 200


def test_a_body_is_asked_for_only_if_it_is_within_the_limit(gateway):
    with expecting(gateway, LIMIT_BYTES + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    with expecting(gateway, len(message())) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(message())
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_a_body_at_the_limit_is_taken(gateway):
    assert call(gateway, body=message().ljust(LIMIT_BYTES)).status == 200


def test_a_small_request_cannot_ask_for_huge_outputs():
    wide = Signature(SIGNATURE.inputs, {"y": TensorSpec("uint8", (LIMIT_BYTES,))}, 8)
    with (
        serving(replica := FakeReplica(), signature=wide) as gateway,
        triton.InferenceServerClient(urlsplit(gateway.url).netloc) as client,
        pytest.raises(InferenceServerException, match=r"\[413\].*at most 8 rows"),
    ):
        client.infer("demo", triton_inputs(inputs(1, 9)))
    assert not replica.batches


def test_bodies_that_are_held_share_a_limit(monkeypatch):
    monkeypatch.setattr(bodies, "_MIN_HELD_BYTES", 0)
    monkeypatch.setattr(bodies, "_LARGEST_HELD_AT_ONCE", 1)
    body = message().ljust(LIMIT_BYTES)
    with serving(replica := FakeReplica(held=True)) as gateway:
        with contextlib.closing(begin(gateway, body=body)) as first:
            wait_until(lambda: replica.batches)
            assert call(gateway, body=body).status == 429
            replica.released.set()
            assert first.getresponse().status == 200
        assert call(gateway, body=body).status == 200


def test_a_body_that_never_comes_is_given_up():
    with serving(FakeReplica(), timeout_seconds=0.05) as gateway:
        assert call(gateway, body=b"{", content_length="2").status == 408


def test_readiness_and_overload_follow_the_replicas():
    with serving() as gateway:
        assert call(gateway, "/v2/health/live").status == 200 and not gateway.wait_ready(1, 0)
        assert call(gateway, "/v2/health/ready").status == 503
        response = call(gateway, body=message())
        assert (response.status, response.getheader("retry-after")) == (503, "1")

        gateway.add(replica := FakeReplica())
        assert gateway.wait_ready() and call(gateway, body=message()).status == 200
        replica.error = QuotaError("spent", 600)
        response = call(gateway, body=message())
        assert response.status == 429 and 500 < int(response.getheader("retry-after")) <= 600

        gateway.remove(replica)
        assert call(gateway, "/v2/models/demo/ready").status == 503
        for status in "200", "429", "503":
            assert metric(gateway, "request_seconds_count", status=status) == 1
        assert metric(gateway, "batch_seconds_count", replica="a", outcome="answered") == 1


def test_a_caller_that_hangs_up_costs_nothing(caplog):
    with serving(replica := FakeReplica(held=True)) as gateway:
        with contextlib.closing(begin(gateway, body=message(id="stays"))) as stays:
            wait_until(lambda: replica.batches)
            with contextlib.closing(begin(gateway, body=message(id="leaves"))):
                wait_until(lambda: metric(gateway, "queued_requests") == 1)
            wait_until(lambda: metric(gateway, "request_seconds_count", status="499") == 1)
            with expecting(gateway, 2) as connection:
                assert connection.recv(100).startswith(b"HTTP/1.1 100")
            wait_until(lambda: metric(gateway, "request_seconds_count", status="499") == 2)
            replica.released.set()
            assert stays.getresponse().status == 200
        gateway.predict(inputs(1), "next")
    assert [batch.request_ids for batch in replica.batches] == [("stays",), ("next",)]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"host": "0.0.0.0"}, "Give a token"),
        ({"host": ""}, "Give a token"),
        ({"token": " \n"}, "not empty"),
        ({"name": "org/model"}, "cannot name"),
        ({"timeout_seconds": float("nan")}, "above 0"),
        ({"port": 70000}, "Cannot listen"),
    ],
)
def test_unsafe_or_impossible_settings_are_refused(settings, cause):
    with pytest.raises(TdmlError, match=cause):
        Gateway(**{"name": "demo", "signature": SIGNATURE} | settings)


def test_a_token_guards_all_but_health_and_reaches_no_log(caplog):
    caplog.set_level(logging.DEBUG)
    with serving(FakeReplica(), token="s3cret\n") as gateway:
        assert call(gateway, "/v2/health/ready").status == 200
        for path in "/metrics", "/v2", "/v2/models/demo", "/nowhere":
            assert call(gateway, path).status == 401
        for wrong in "", "Bearer", "Bearer s3cre", "Bearer s3creté", "Basic s3cret", "s3cret":
            assert call(gateway, body=message(), authorization=wrong).status == 401
        right = {"authorization": "bearer s3cret", "host": "models.example"}
        assert call(gateway, body=message(), **right).status == 200
        with expecting(gateway, 0, "Authorization: Bearer s3cret\0") as malformed:
            assert b" 400 " in malformed.recv(100)
    assert "s3cret" not in caplog.text


def test_closing_answers_what_is_open_and_frees_the_port():
    with serving(replica := FakeReplica(held=True)) as gateway, ThreadPoolExecutor() as pool:
        answer = pool.submit(call, gateway, body=message())
        wait_until(lambda: replica.batches)
        closed = pool.submit(gateway.close)
        wait_until(lambda: call(gateway, "/v2/health/ready").status == 503)
        replica.released.set()
        assert answer.result().status == 200
        closed.result()
    with pytest.raises(UnavailableError, match="not running"):
        gateway.predict(inputs(1))
    gateway.remove(replica)
    Gateway("demo", SIGNATURE, port=(port := urlsplit(gateway.url).port)).close()
    socket.create_server(("127.0.0.1", port)).close()
