"""The last release's own code, from git, in processes of its own."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tdml.chain.connection import Connection
from tdml.chain.discovery import default_contract

COMMIT = "3ddc04c"
_DAEMON = """
import logging, sys
from pathlib import Path
from tdml.protocol.terms import Role
from tdml_node.daemons import run_daemon
from tdml_node.settings import DEV_PASSWORD, DEV_STAKE, NodeSettings
role, home, rpc_url, contract = sys.argv[1:]
logging.basicConfig(filename=Path(home) / "log", level=logging.INFO)
settings = NodeSettings(
    role=Role(role), home=Path(home), rpc_url=rpc_url, contract=contract,
    password=DEV_PASSWORD, memory_bytes=2**32, stake=DEV_STAKE, max_jobs=16,
)
run_daemon(settings, lambda node: print(node.address, flush=True))
"""


class PreviousRelease:
    def __init__(self, folder):
        command = ["git", "archive", COMMIT, "tdml", "node", "client", "tests/end_to_end/jobs.py"]
        packed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
        if packed.returncode:
            pytest.skip(f"This checkout lacks commit {COMMIT}. `git fetch --unshallow` brings it.")
        with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
            archive.extractall(folder, filter="data")
        path = os.pathsep.join(str(folder / each) for each in (".", "node", "client"))
        self._options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": path}, "text": True}

    @contextlib.contextmanager
    def running(self, script, *arguments):
        """Gives the process, whose standard output is a pipe. It ends when its input does."""
        # Only the release has `tdml.wire`, so this cannot run today's code by mistake.
        command = [sys.executable, "-c", "import tdml.wire\n" + script, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, **self._options) as process:
            try:
                yield process
            finally:
                process.stdin.close()
                process.terminate()

    def answer(self, script, *arguments):
        """The JSON that a script prints."""
        with self.running(script, *arguments) as process:
            printed = process.stdout.read()
            assert process.wait() == 0
        return json.loads(printed)

    @contextlib.contextmanager
    def daemon(self, role, network):
        """Gives its address, once it has registered."""
        (home := network.home / f"old-{role}").mkdir()
        contract = default_contract(Connection(network.rpc_url))
        with self.running(_DAEMON, role, home, network.rpc_url, contract) as process:
            address = process.stdout.readline().strip()
            assert address, "It did not start."
            yield address
