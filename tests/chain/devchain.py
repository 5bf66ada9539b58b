"""Runs the dev chain in a process of its own, which a test can kill and start again."""

import subprocess
import sys

SCRIPT = """
import sys, pathlib
from tdml_node.devchain import serve
serve(pathlib.Path(sys.argv[1]), "127.0.0.1", int(sys.argv[2]), lambda url: print(url, flush=True))
"""


class DevChain:
    def __init__(self, folder):
        self.folder = folder
        self.port = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """A restart keeps the port."""
        command = [sys.executable, "-c", SCRIPT, str(self.folder), str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        with self.process.stdout as output:
            self.url = output.readline().strip()
        assert self.url, "the dev chain did not start"
        self.port = int(self.url.rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.wait()
