"""A mode is one package and one line of registration. Here a copy of the library gets both."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tdml

ROOT = Path(__file__).parents[2]
REGISTRATION = '    "toy": "tdml.modes.toy.mode:MajorityVote",\n'
SCRIPT = """
import json, sys
from tdml_client import JobError, LocalNetwork, verify
network = LocalNetwork(servers=3, trainers=4, adversaries=["sign-flip"])
from tests.end_to_end.jobs import small_job
try:
    small_job(mode="toy", top_k=1)
except JobError as error:
    refusal = str(error)
job = small_job(mode="toy", pipelines=3, rounds=1, audit_rate=1)
with network:
    run = network.client().submit(job)
    result = run.wait(200)
    checked = verify(run.fetch(sys.argv[1], evidence=True), network.rpc_url, replay=True)
    cheat = next(node.address for node in network.nodes if node.adversary)
start = job.model.state_dict()
changes = [(value - start[name]).abs() for name, value in result.state_dict.items()]
moves = {round(x, 4) for change in changes for x in change.view(-1).tolist()}
print(json.dumps({
    "refusal": refusal, "status": result.status, "slashed": list(result.slashed), "cheat": cheat,
    "problems": checked.problems, "rerun": [checked.rerun, checked.segments],
    "moves": sorted(moves),
}))
"""


@pytest.mark.slow
def test_a_toy_mode_trains_convicts_and_verifies_on_a_real_network(tmp_path):
    library = shutil.copytree(Path(tdml.__file__).parent, tmp_path / "tdml")
    shutil.copytree(Path(__file__).parent / "toy", library / "modes" / "toy")
    registry = library / "modes" / "__init__.py"
    registry.write_text(registry.read_text().replace("MODES = {\n", "MODES = {\n" + REGISTRATION))

    path = os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", SCRIPT, tmp_path / "fetched"]
    ran = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout)
    assert found["refusal"].startswith("top_k has no meaning in the toy mode.")
    assert (found["status"], found["slashed"]) == ("completed", [found["cheat"]])
    assert (found["problems"], found["rerun"]) == ([], [12, 12])
    assert set(found["moves"]) - {0} == {0.125}
