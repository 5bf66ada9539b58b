"""Small models of each supported kind, with a loss and data, for any test that needs one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tdml.graph.export.program import export
from tdml.graph.export.sample import Sample

VOCABULARY = 50
LENGTH = 6


@dataclass(frozen=True)
class Case:
    model: nn.Module
    loss: Callable | None
    batch: Callable[[int], dict[str, torch.Tensor]]
    """Random columns with the given number of rows."""
    keywords: bool = False

    def export(self, rows=4, **options):
        return export(
            self.model, self.loss, Sample.flat(self.batch(rows), keywords=self.keywords), **options
        )


def classes(*shape, count=3):
    return lambda rows: {"0": torch.randn(rows, *shape), "1": torch.randint(count, (rows,))}


def tokens(rows):
    ids = torch.randint(VOCABULARY, (rows, LENGTH))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def labelled_tokens(rows):
    return {"0": torch.randint(1, VOCABULARY, (rows, LENGTH)), "1": torch.randint(3, (rows,))}


def mlp():
    layers = [nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)]
    return Case(nn.Sequential(*layers, nn.ReLU(), nn.Linear(16, 3)), F.cross_entropy, classes(8))


class Cnn(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)),
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(32, 3))

    def forward(self, images):
        features = self.features(images)
        return self.head(features.view(features.size(0), -1))


def cnn(dropout=0.25):
    return Case(Cnn(dropout), F.cross_entropy, classes(1, 8, 8))


def _images(size):
    return lambda rows: {
        "pixel_values": torch.randn(rows, 3, size, size),
        "labels": torch.randint(3, (rows,)),
    }


def resnet(**config):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = config or {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
    model = ResNetForImageClassification(ResNetConfig(num_labels=3, **config))
    return Case(model, F.cross_entropy, _images(32), keywords=True)


def resnet50():
    return resnet(depths=[3, 4, 6, 3])


def gpt2(dropout=0.1):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout),
    )
    return Case(GPT2LMHeadModel(config), None, tokens, keywords=True)


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "intermediate_size": 32, "image_size": 8, "patch_size": 4}
    config = ViTConfig(num_hidden_layers=2, num_attention_heads=2, num_labels=3, **sizes)
    return Case(ViTForImageClassification(config), None, _images(8), keywords=True)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes)
    return Case(LlamaForCausalLM(config), None, tokens, keywords=True)


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        target_modules=["c_attn"],
        layers_to_transform=[1],
        fan_in_fan_out=True,
        init_lora_weights=False,
    )
    return Case(get_peft_model(gpt2(dropout=0.0).model, config), None, tokens, keywords=True)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.lstm = nn.LSTM(8, 8, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(16, 3)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids))[0][:, -1])


def lstm():
    return Case(Lstm(), F.cross_entropy, labelled_tokens)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(8, 3)
        self.register_buffer("causal", torch.ones(LENGTH, LENGTH).triu(1).bool(), persistent=False)

    def forward(self, ids):
        hidden = self.encoder(self.embedding(ids), self.causal, src_key_padding_mask=ids == 0)
        return self.head(hidden.mean(1))


def encoder():
    return Case(Encoder(), F.cross_entropy, labelled_tokens)


class TwoInputs(nn.Module):
    """Its second input joins late, and a skip connection spans the layers between."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(10, 8)
        self.fourth, self.head, self.unused = nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(2, 2)

    def forward(self, early, late):
        skip = self.first(early)
        hidden = self.third(torch.cat([self.second(skip).relu(), late], 1))
        return self.head(self.fourth(hidden.tanh()) + skip).squeeze(1)


def regression():
    def batch(rows):
        return {"0": torch.randn(rows, 4), "1": torch.randn(rows, 2), "2": torch.randn(rows)}

    return Case(TwoInputs(), nn.MSELoss(), batch)


def bf16():
    def batch(rows):
        return {"0": torch.randn(rows, 8).bfloat16(), "1": torch.randint(3, (rows,))}

    return Case(mlp().model.bfloat16(), F.cross_entropy, batch)


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed, self.low, self.lower = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        with torch.no_grad():
            x = self.fixed(x)
            if self.training:
                self.mean.lerp_(x.mean(0), 0.1)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            x = self.lower(self.low(x - self.mean).relu())
        return self.head(x.float())


def regions():
    return Case(Regions(), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5])), classes(8))


ZOO = {
    build.__name__: build
    for build in (
        mlp,
        cnn,
        resnet,
        gpt2,
        vit,
        llama,
        lora,
        lstm,
        encoder,
        regression,
        bf16,
        regions,
    )
}


@cache
def exported(name):
    """`(case, program, state)`, shared between tests: copy before changing any of them."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        case = ZOO[name]()
        return case, *case.export()


def marked(names):
    """For a test that exports afresh: the export tests run these two in CI, and they are slow."""
    return [pytest.param(n, marks=pytest.mark.slow) if n in ("llama", "lora") else n for n in names]
