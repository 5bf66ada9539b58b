"""What Amazon's S3 does and a local server does not: regions, and SlowDown."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from tdml.core import StorageError
from tdml.storage.locations import open_store
from tests.rpc.tunnel import Tunnel
from tests.storage.seaweed import forget_aws_variables

pytest.importorskip("obstore")


class Bucket(BaseHTTPRequestHandler):
    """It is in eu-north-1, and every object in it has 7 bytes."""

    def do_HEAD(self):
        signature = unquote(self.path) + self.headers.get("Authorization", "")
        usual = 200 if "/eu-north-1/s3/" in signature else 301
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else usual)
        self.send_header("x-amz-bucket-region", "eu-north-1")
        self.send_header("Content-Length", "7")
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.statuses = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        forget_aws_variables(monkeypatch)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        monkeypatch.setattr("tdml.storage.s3._FIRST_PAUSE_SECONDS", 0.001)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"AWS_REGION": "us-west-2"},
        {"AWS_DEFAULT_REGION": "us-west-2"},
        {"AWS_REGION": "eu-north-1"},
    ],
)
def test_requests_and_signed_urls_name_the_buckets_own_region(server, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store = open_store("s3://bucket/prefix")
    for url in (store.presign_get("a", 60), store.presign_put("a", 7, 60)):
        assert "/eu-north-1/s3/" in unquote(url)
    assert store.size("a") == 7


def test_a_region_that_could_not_be_found_is_asked_for_again(server):
    store, server.statuses = open_store("s3://bucket"), [500]
    with pytest.raises(StorageError, match="AWS_REGION"):
        store.size("a")
    assert store.size("a") == 7


def test_a_run_of_slow_down_answers_is_waited_out(server):
    store = open_store("s3://bucket")
    store.size("a")
    server.statuses = [503] * 6
    assert store.size("a") == 7 and not server.statuses


def test_a_nodes_own_bucket_is_reached_through_the_proxy(server, monkeypatch):
    with Tunnel() as tunnel:
        tunnel.name_in(monkeypatch, "HTTP_PROXY")
        assert open_store("s3://bucket").size("a") == 7
    assert len(tunnel.asked) == 2
