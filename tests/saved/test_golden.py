"""A released execution version gives the same bits for good, or old receipts stop verifying.

When this fails, mend the code or put the change in a new version. Never record the results again.
"""

import json
import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.saved import golden
from tests.saved.cases import CASES

FOLDERS = {version: Path(__file__).parent / f"execution-{version}" for version in CASES}
RECORDED = {n: json.loads((folder / golden.RESULTS).read_text()) for n, folder in FOLDERS.items()}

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


@cache
def played(version):
    command = [sys.executable, "-m", golden.__name__, FOLDERS[version]]
    environment, root = os.environ | golden.PORTABLE, Path(__file__).parents[2]
    return subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)


def computed(version):
    run = played(version)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("version", RECORDED)
def test_every_stored_case_has_its_results(version):
    assert list(computed(version)) == list(RECORDED[version])


@pytest.mark.parametrize(
    ("version", "case"), [(version, case) for version in RECORDED for case in RECORDED[version]]
)
def test_an_execution_version_gives_its_recorded_results(version, case):
    found, recorded = computed(version)[case], RECORDED[version][case]
    assert "error" not in found, found["error"]
    for field, value in recorded.items():  # in the order of computing, so the cause comes first
        assert found.get(field) == value, f"{case}: {field} has changed"
    assert found.keys() == recorded.keys()
