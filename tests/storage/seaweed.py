"""A real S3 server on loopback. Import `seaweed` and `s3_url` to use them as fixtures.

Install it with: micromamba create -y -p .tools/seaweedfs -c conda-forge seaweedfs
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

BUCKET = "tdml"

_TOOLS = Path(__file__).parents[2] / ".tools" / "seaweedfs" / "bin"
_PORT_OPTIONS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def find_weed():
    return shutil.which("weed", path=_TOOLS) or shutil.which("weed")


@contextmanager
def run_seaweed(folder, host="127.0.0.1"):
    """Serve an empty `BUCKET`, and give the variables that lead an `S3Store` to it."""
    pytest.importorskip("obstore")
    weed = find_weed()
    if weed is None:
        pytest.skip("SeaweedFS is not installed; tests/storage/seaweed.py says how to get it")
    ports = dict(zip(_PORT_OPTIONS, _free_ports(host, len(_PORT_OPTIONS)), strict=True))
    credentials = {"accessKey": secrets.token_hex(8), "secretKey": secrets.token_hex(16)}
    admin = {"name": "tests", "credentials": [credentials], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [admin]}))
    options = ports | {
        "dir": folder,
        "ip": host,
        "ip.bind": host,
        "master.telemetry": "false",
        "master.raftHashicorp": "true",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    log = folder / "weed.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=folder, env={}, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 90
            while not _accepts(host, ports["s3.port"]):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            subprocess.run(
                [
                    weed,
                    "shell",
                    f"-master={host}:{ports['master.port']}.{ports['master.port.grpc']}",
                ],
                input=f"s3.bucket.create -name {BUCKET}\n".encode(),
                cwd=folder,
                env={},
                capture_output=True,
                check=True,
                timeout=60,
            )
            yield {
                "AWS_ENDPOINT_URL": f"http://{host}:{ports['s3.port']}",
                "AWS_ACCESS_KEY_ID": credentials["accessKey"],
                "AWS_SECRET_ACCESS_KEY": credentials["secretKey"],
                "NO_PROXY": host,
            }
        finally:
            server.kill()


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with run_seaweed(tmp_path_factory.mktemp("seaweed")) as variables:
        yield variables


@pytest.fixture
def s3_url(seaweed, monkeypatch):
    """An empty prefix, with this process's environment set to reach it."""
    forget_aws_variables(monkeypatch)
    for name, value in seaweed.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


def forget_aws_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


def _free_ports(host, count):
    with ExitStack() as stack:
        doors = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [door.getsockname()[1] for door in doors]


def _accepts(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
