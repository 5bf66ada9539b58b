"""The tutorial, step by step: its files are saved, its commands run, and its outputs compared."""

import json
import os
import re
import shlex
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.node.commands import Command

pytestmark = pytest.mark.slow

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
BLOCK = re.compile(r"(?:Save this as `(\S+)`.*?)?^```(\w+)\n(.*?)^```", re.S | re.M)


def test_the_tutorial_gives_what_it_shows(tmp_path):
    install, start, started, *steps = BLOCK.findall(TUTORIAL.read_text())
    assert "pip install ." in install[2]
    program, *arguments = shlex.split(start[2])
    assert program == "tdml-node"
    with ExitStack() as stack:
        free_ports = {"TDML_CHAIN_PORT": "0", "TDML_API_PORT": "0"}
        network = stack.enter_context(Command(tmp_path / "first", *arguments, **free_ports))
        stack.callback(network.terminate)
        network.says(re.escape(started[2].strip()))
        rpc_url, api_url = (network.says(rf"(?<={name})http\S+") for name in ("URL=", "board: "))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | {"PATH": path, "TDML_RPC_URL": rpc_url}
        said = ""
        for name, language, text in steps:
            if language == "python":
                (tmp_path / name).write_text(text.replace("http://127.0.0.1:8545", rpc_url))
            elif language == "sh":
                done = subprocess.run(
                    ["sh", "-ec", text], cwd=tmp_path, env=variables, capture_output=True, text=True
                )
                said = done.stdout + done.stderr
                assert done.returncode == 0, said
                assert "Warning" not in said
            else:
                assert text.strip() in said
        with urllib.request.urlopen(f"{api_url}/v1/jobs/1") as answer:
            assert len(json.load(answer)["slashed"]) == 1
