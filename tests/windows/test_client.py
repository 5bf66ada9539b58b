"""The client works on Windows, against a network that runs on Linux."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WINE = Path(os.environ.get("TDML_WINE_PYTHON", ROOT / ".tools/wine/python"))
IMITATION = [sys.executable, "-X", "warn_default_encoding", "-m", "tests.windows.imitation"]

MAIN_STEPS = ["imports", "damage", "commands", "refusals"]
OTHER_STEPS = ["files", "killed", "abandoned", "keystore", "sdk", "serve"]


def walk(command, steps, network, folder):
    path = os.pathsep.join(map(str, [ROOT, ROOT / "node", ROOT / "client"]))
    done = subprocess.run(
        [*command, "tests.windows.client_path", network.rpc_url, *steps],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    said = done.stdout.decode(errors="replace")
    assert done.returncode == 0 and "Traceback" not in said, said
    assert [line[8:] for line in said.splitlines() if line.startswith("passed: ")] == steps
    assert not list((folder / "temporary").glob("tdml-*"))


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(MAIN_STEPS, marks=pytest.mark.slow, id="main"),
        pytest.param(OTHER_STEPS, marks=pytest.mark.exhaustive, id="other"),
    ],
)
def test_it_needs_nothing_that_windows_lacks(steps, network, tmp_path):
    walk(IMITATION, steps, network, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.skipif(not WINE.exists(), reason="`make test-windows` installs Python under Wine")
def test_it_runs_on_python_for_windows(network, tmp_path):
    walk([WINE, "-m"], MAIN_STEPS + OTHER_STEPS, network, tmp_path)
