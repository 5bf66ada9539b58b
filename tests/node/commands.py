"""Runs `tdml-node` as an operator does, in a process of its own."""

import json
import os
import re
import subprocess
import sys

from tests.chain.fixtures import eventually

PATIENCE_SECONDS = 200
URL = r"http://127\.0\.0\.1:\d+"


class Command:
    """Its variables and its data folder are its own, whatever the test run's are."""

    def __init__(self, folder, *arguments, launcher=(), **variables):
        folder.mkdir(parents=True, exist_ok=True)
        self._output, self._log = folder / "output", folder / "log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TDML_")}
        with self._output.open("w") as output, self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-m", "tdml_node.cli", *map(str, arguments)],
                cwd=folder,
                env=inherited | {"XDG_DATA_HOME": str(folder)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def says(self, pattern):
        def look():
            ended = self.process.poll() is not None
            found = re.search(pattern, self._output.read_text() + self.log)
            assert found or not ended, self.log
            return found

        return eventually(look, PATIENCE_SECONDS)[0]

    def address(self):
        """Waits until the node has registered."""
        return self.says(r"0x\w{40}(?= is ready)")

    def answer(self):
        with self:
            assert self.process.wait(PATIENCE_SECONDS) == 0, self.log
        return json.loads(self._output.read_text())

    def terminate(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_SECONDS)
