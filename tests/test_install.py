"""What a user gets from `pip install`: the newest of all that pyproject.toml allows."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.exhaustive
def test_the_demo_runs_from_the_wheel_in_an_empty_environment_with_no_constraints():
    ours = ("PYTHONPATH", "PIP_CONSTRAINT")
    variables = {name: value for name, value in os.environ.items() if name not in ours}
    with tempfile.TemporaryDirectory() as scratch:  # pytest would keep its gigabytes

        def run(*command):
            ran = subprocess.run(
                command, cwd=scratch, env=variables, capture_output=True, text=True
            )
            assert ran.returncode == 0, ran.stdout[-2000:] + ran.stderr[-4000:]
            return ran.stdout

        run(sys.executable, "-m", "venv", "venv")
        run("venv/bin/pip", "wheel", "--no-deps", "--wheel-dir", "dist", Path(__file__).parents[1])
        run("venv/bin/pip", "install", "--no-compile", *Path(scratch).glob("dist/*.whl"))
        result = json.loads(run("venv/bin/tdml", "demo", "--json"))
    assert result["status"] == "completed" and result["accuracy"] >= 0.95
    assert list(result["slashed"]) == list(result["adversaries"]) != []
