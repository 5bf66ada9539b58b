"""Finds and runs anvil, an independent Ethereum node with a mempool and reorgs."""

import contextlib
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools" / "node_modules" / "@foundry-rs"
LISTENING = r"Listening on (\S+)"


def find_foundry(tool):
    """The native binary, since npm's wrapper hides exit codes. Skips without it, except in CI."""
    found = next(TOOLS.glob(f"{tool}-*/bin/{tool}"), None) or shutil.which(tool)
    if not found:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{tool} is missing: npm install --prefix .tools @foundry-rs/{tool}@1.7.1")
    return str(found)


@contextlib.contextmanager
def running_anvil(*options, hardfork="cancun"):
    """Yields the URL of a fresh chain."""
    command = [find_foundry("anvil"), "--port", "0", "--hardfork", hardfork, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = next(m[1] for line in process.stdout if (m := re.match(LISTENING, line)))
            threading.Thread(target=drain, args=(os.dup(process.stdout.fileno()),)).start()
            yield f"http://{address}"
        finally:
            process.kill()


def drain(descriptor):
    """anvil logs each request, and would stall on a full pipe."""
    with os.fdopen(descriptor, "rb") as log:
        while log.read(1 << 16):
            pass
