"""The examples, and the README's own, run as they are written."""

import csv
import gzip
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tdml_client
from benchmarks.scripts import LARGEST_GAP, loss_in
from tdml.core.blobs import MemoryBlobs
from tdml_client.preparation import Target, prepare
from tests.end_to_end.networks import QuickNetwork
from tests.training.harness import largest_gap

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_script(monkeypatch, capsys):
    monkeypatch.setattr(tdml_client, "LocalNetwork", QuickNetwork, raising=False)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(path, *arguments):
        monkeypatch.setattr(sys, "argv", [str(each) for each in (path, *arguments)])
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


@pytest.mark.exhaustive
def test_predict(run_script):
    assert "Equal to the local model: True" in run_script(ROOT / "examples/predict.py")


@pytest.mark.exhaustive
def test_serve(run_script):
    said = run_script(ROOT / "examples/serve.py")
    assert float(re.search(r"Accuracy: (\S+)", said)[1]) > 0.85
    assert "Equal to the local model: True" in said
    assert re.search(r"a (\d) is read as a \1", said)


@pytest.mark.exhaustive
def test_gradient_job(client):
    assert client.submit(job_in("gradient_job.py")).wait().rounds[-1].accuracy > 0.8


def lora_job():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 128, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    adapters = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(GPT2LMHeadModel(GPT2Config(**sizes)), adapters)
    tokens = torch.tensor(list(b"all work and no play " * 256)).view(-1, 16)
    train = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    settings = {"batch_size": 16, "pipelines": 2, "rounds": 3}
    return tdml_client.Job(model, train=train, loss=None, optimizer=optimizer, **settings)


@pytest.mark.exhaustive
def test_lora_job_trains_and_moves_only_the_adapters(client):
    job = lora_job()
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


@pytest.mark.exhaustive
def test_federated_members_do_better_together_than_any_alone(run_script):
    if not runpy.run_path(str(ROOT / "examples/fashion_mnist.py"))["FOLDER"].is_dir():
        pytest.skip("Install Debian's dataset-fashion-mnist.")
    printed = run_script(ROOT / "examples/federated.py")
    together, *alone = map(float, re.findall(r"([\d.]+)%", printed))
    assert len(alone) == 5 and together > max(alone)
    assert re.search(r"label-flip: .* in 0 of", printed)


@pytest.fixture
def compare(run_script, tmp_path, monkeypatch):
    """Runs a script as a job and locally, in an empty folder. Gives both saved folders."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def run(name, *arguments):
        script = ROOT / "examples" / name
        job = loss_in(run_script(script, *arguments, "--out", "job"))
        local = loss_in(run_script(script, *arguments, "--out", "local", "--local"))
        assert job == pytest.approx(local, rel=LARGEST_GAP)
        return tmp_path / "job", tmp_path / "local"

    return run


@pytest.fixture
def texts(run_script, tmp_path):
    """The first rows of the examples' CSV, with a tokenizer for them in the folder `tiny`."""
    from transformers import BertTokenizer

    run_script(ROOT / "examples/docstrings.py", path := tmp_path / "texts.csv")
    path.write_text("".join(lines := path.read_text().splitlines(keepends=True)[:61]))
    assert len({row["label"] for row in csv.DictReader(lines)}) == 5
    words = sorted(set(re.findall(r"[a-z]+", path.read_text().lower())))[:95]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    names = ["input_ids", "attention_mask"]
    tokenizer = BertTokenizer(vocabulary, eos_token="[SEP]", model_input_names=names)
    tokenizer.save_pretrained(tmp_path / "tiny")
    return path


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    """Files like Fashion-MNIST's, in which a picture's brightness gives its class."""
    labels = torch.randint(10, (192,), dtype=torch.uint8)
    images = torch.randint(20, (192, 784), dtype=torch.uint8) + 25 * labels[:, None]
    for name, header, rows in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
        packed = gzip.compress(bytes(header) + rows.numpy().tobytes())
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(packed)
    monkeypatch.setenv("FASHION_MNIST", str(tmp_path))
    sys.modules.pop("fashion_mnist", None)
    yield
    sys.modules.pop("fashion_mnist", None)


def assert_same_weights(folders, name="model.safetensors"):
    """The tiny models have no dropout. A loss alone would not show that they were trained."""
    assert largest_gap(*(load_file(folder / name) for folder in folders)) < 2e-5


def test_text_classification(compare, texts):
    from transformers import AutoTokenizer, DistilBertConfig, DistilBertModel

    sizes = {"vocab_size": 100, "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    config = DistilBertConfig(**sizes, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    DistilBertModel(config).save_pretrained("tiny")
    assert_same_weights(folders := compare("text_classification.py", texts, "--model", "tiny"))
    assert AutoTokenizer.from_pretrained(folders[0]).vocab_size == 100


@pytest.mark.exhaustive
def test_lora(compare, texts):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 100, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    GPT2LMHeadModel(config).save_pretrained("tiny")
    folders = compare("lora.py", texts, "--model", "tiny", "--rows", 60)
    assert_same_weights(folders, "adapter_model.safetensors")


@pytest.mark.exhaustive
def test_resnet(compare, pictures):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    ResNetForImageClassification(config).save_pretrained("tiny")
    assert_same_weights(compare("resnet.py", "--model", "tiny", "--rows", 128, "--epochs", 2))


@pytest.mark.exhaustive
def test_lightning_module(compare, pictures):
    folders = compare("lightning_module.py", "--rows", 128)
    # A bias before BatchNorm has only rounding errors for a gradient, and Adam magnifies those.
    heads = (torch.load(each / "weights.pt")["net.11.weight"] for each in folders)
    torch.testing.assert_close(*heads, atol=2e-4, rtol=0)
