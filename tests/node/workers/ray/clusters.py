"""A real Ray cluster on loopback, whose nodes a test can kill one by one."""

import os
import secrets
import shutil
import socket
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tdml.core.retry import retry
from tdml_node.workers.forkserver import ForkServer

PATIENCE_SECONDS = 240
_ROOT = Path(__file__).parents[4]
SOURCES = os.pathsep.join(map(str, (_ROOT, _ROOT / "node", _ROOT / "client")))
_SETTINGS = {
    "PYTHONPATH": SOURCES,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or it would report that they are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it on loopback
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # with it, the head's process for a client can die as it forks
    "RAY_enable_worker_prestart": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill
}


def wait_until(condition):
    def check():
        found = condition()
        assert found, "it did not happen in time"
        return found

    return retry(check, on=AssertionError, seconds=PATIENCE_SECONDS)


class RayCluster:
    """Its head offers no CPU, as is usual. It has no dashboard."""

    def __init__(self):
        if not find_spec("ray"):
            pytest.skip("Ray is not installed")
        self._root = Path(tempfile.mkdtemp(prefix="ray"))  # short, for the paths of its sockets
        # Without this file Ray asks the clouds' metadata addresses, even with its statistics off.
        (self._root / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self._port = spare.getsockname()[1]
        self.address = f"ray://127.0.0.1:{self._port}"
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        folders = dict.fromkeys(("HOME", "RAY_TMPDIR"), str(self._root))
        self._forks = ForkServer.spawn(environment=_SETTINGS | folders | self.credentials)
        self._nodes = {}

    def __enter__(self):
        try:
            self.start_head()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill_all()
        self._forks.close()
        shutil.rmtree(self._root, ignore_errors=True)

    def start_head(self):
        self._launcher = self._forks.start(f"{__name__}:launch")
        head = {"include_dashboard": False, "no_monitor": True, "num_cpus": 0}
        self._start("head", {}, head | {"ray_client_server_port": self._port})
        wait_until(lambda: _accepts(self._port))

    def add(self, name, environment=(), cpus=1, cards=0):
        """Its workers find its name in `PYTHON_NODE_NAME`."""
        self._start(name, dict(environment), {"num_cpus": cpus, "num_gpus": cards, "memory": 2**33})

    def folder(self, name):
        """A node's working folder."""
        (folder := self._root / name).mkdir(exist_ok=True)
        return folder

    def processes(self, name):
        return _with_children(self._nodes[name])

    def kill(self, name):
        """As a power cut would. `ray stop` would end every cluster on the machine."""
        _kill(self._nodes.pop(name))

    def kill_all(self):
        _kill([self._launcher._process, *(p for each in self._nodes.values() for p in each)])
        self._nodes.clear()

    def _start(self, name, environment, options):
        pipe = self._launcher.connection
        pipe.send((self.folder(name), environment | {"PYTHON_NODE_NAME": name}, options))
        assert pipe.poll(PATIENCE_SECONDS)
        self._nodes[name] = [psutil.Process(pid) for pid in pipe.recv()]


def launch(pipe):
    """Starts each node that it is asked for, and answers with the ids of its processes."""
    from ray.cluster_utils import Cluster

    cluster, usual = Cluster(), dict(os.environ)
    common = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    while True:
        folder, environment, options = pipe.recv()
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(usual | environment)
        node = cluster.add_node(**common | options, include_log_monitor=False)
        pipe.send([process.pid for _, process in node.live_processes()])


def _with_children(processes):
    family = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            family += [process, *process.children(recursive=True)]
    return family


def _kill(processes):
    for process in _with_children(processes):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
