"""The examples, and the README's own, run as they are written."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import tdml_client
from tdml.core.blobs import MemoryBlobs
from tdml_client.preparation import Target, prepare
from tests.end_to_end.networks import QuickNetwork

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_script(monkeypatch, capsys):
    monkeypatch.setattr(tdml_client, "LocalNetwork", QuickNetwork, raising=False)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(path):
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return run


def job_in(name):
    return runpy.run_path(str(ROOT / "examples" / name))["job"]


def test_the_readme_trains_a_model_and_slashes_the_cheat(run_script, tmp_path):
    script = tmp_path / "readme.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    accuracy, slashed = run_script(script).split(maxsplit=1)
    assert float(accuracy) > 0.85
    assert slashed.count("0x") == 1


def test_predict(run_script):
    assert "Equal to the local model: True" in run_script(ROOT / "examples/predict.py")


def test_gradient_job(client):
    assert client.submit(job_in("gradient_job.py")).wait().rounds[-1].accuracy > 0.8


def test_lora_job_trains_and_moves_only_the_adapters(client):
    job = job_in("lora_job.py")
    before = {name: value.clone() for name, value in job.model.state_dict().items()}
    result = client.submit(job).wait()
    job.model.load_state_dict(result.state_dict)
    changed = {
        name for name, value in before.items() if not torch.equal(value, result.state_dict[name])
    }
    assert changed == {name for name in before if "lora_" in name}
    assert result.rounds[-1].loss < result.rounds[0].loss
    # A trainer fetches only the parts that it lacks, and only mutable ones ever change.
    parts = prepare(job, Target(2), lambda _: MemoryBlobs()).spec.parts
    assert all("lora_" in each.name for part in parts if part.mutable for each in part.tensors)


def test_federated_members_do_better_together_than_any_alone(run_script):
    if not runpy.run_path(str(ROOT / "examples/fashion_mnist.py"))["FOLDER"].is_dir():
        pytest.skip("Install Debian's dataset-fashion-mnist.")
    printed = run_script(ROOT / "examples/federated.py")
    together, *alone = map(float, re.findall(r"([\d.]+)%", printed))
    assert len(alone) == 5 and together > max(alone)
    assert re.search(r"label-flip: .* in 0 of", printed)
