"""A released execution version gives the same bits for good, or old receipts stop verifying.

When this fails, mend the code or put the change in a new version. Never record the results again.
"""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.saved import golden

FOLDER = Path(__file__).parent / "execution-1"
RECORDED = json.loads((FOLDER / golden.RESULTS).read_text())

pytestmark = [
    pytest.mark.skipif(
        platform.machine().lower() not in ("x86_64", "amd64"),
        reason="The golden results are those of x86-64 arithmetic.",
    ),
    pytest.mark.skipif(
        torch.__version__.partition("+")[0] != golden.TORCH,
        reason=f"The golden results are those of torch {golden.TORCH}, not {torch.__version__}.",
    ),
]


@pytest.fixture(scope="module")
def computed():
    command = [sys.executable, "-m", golden.__name__, FOLDER]
    environment, root = os.environ | golden.PORTABLE, Path(__file__).parents[2]
    run = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_every_stored_case_has_its_results(computed):
    assert list(computed) == list(RECORDED)


@pytest.mark.parametrize("case", RECORDED)
def test_execution_version_1_gives_its_recorded_results(computed, case):
    found, recorded = computed[case], RECORDED[case]
    assert "error" not in found, found["error"]
    for field, value in recorded.items():  # in the order of computing, so the cause comes first
        assert found.get(field) == value, f"{case}: {field} has changed"
    assert found.keys() == recorded.keys()
