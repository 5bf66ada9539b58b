"""Export the portable jobs afresh, store them, and rewrite every digest.

    python -m tests.arithmetic.goldens.make

Once an execution version is released, its jobs and digests never change.
"""

import io
import json
import tarfile
import warnings

import torch
import transformers
from torch import nn

from tdml.aggregation.rules import RULES
from tdml.compression import CODECS
from tdml.training.optimizers import STATE_SLOTS
from tests.arithmetic.goldens import digests, jobs, machines
from tests.graph import zoo
from tests.saved import golden, make_golden, models
from tests.saved.models import tokens

BOTH = ["portable", "portable-fast"]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def points(rows, *shape):
    """With few distinct values, which compress well."""
    inputs, labels = models.points(rows, *shape)
    return inputs.round() * 0.7, labels


def of_zoo(case):
    return case.model, case.batch if case.keywords else lambda n: tuple(case.batch(n).values())


def cnn():
    layers = (
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2), nn.GroupNorm(2, 6), nn.SiLU()),
        *(nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1), nn.Dropout2d(0.2)),
        *(nn.Conv2d(4, 4, 3, stride=2, groups=4), nn.AvgPool2d(2, 1)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 3)),
    )
    return nn.Sequential(*layers), lambda rows: points(rows, 2, 8, 8)


def resnet():
    model = zoo.resnet(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1]).model
    model.classifier.insert(1, nn.Dropout(0.1))
    return model, images(12)


def vit():
    dropout = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    shapes = {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1, "num_labels": 3}
    config = transformers.ViTConfig(**SIZES | shapes | dropout)
    return transformers.ViTForImageClassification(config), images(8)


def images(size):
    return lambda rows: dict(
        zip(("pixel_values", "labels"), points(rows, 3, size, size), strict=True)
    )


def bert():
    shapes = {"vocab_size": zoo.VOCABULARY, "max_position_embeddings": zoo.LENGTH}
    config = transformers.BertConfig(num_hidden_layers=1, **SIZES | shapes)
    return transformers.BertForMaskedLM(config), zoo.tokens


def gpt2():
    return of_zoo(zoo.gpt2())


def llama():
    shapes = {"vocab_size": zoo.VOCABULARY, "num_hidden_layers": 1, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(attention_dropout=0.1, **SIZES | shapes)
    return transformers.LlamaForCausalLM(config), zoo.tokens


def t5():
    shapes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=zoo.VOCABULARY, decoder_start_token_id=0, **shapes)
    return transformers.T5ForConditionalGeneration(config), zoo.tokens


def lstm():
    case = zoo.lstm()
    case.model.lstm.dropout = 0.2
    return of_zoo(case)


def embedding():
    layers = nn.EmbeddingBag(12, 8, padding_idx=0), nn.Dropout(0.2), nn.Linear(8, 3)
    return nn.Sequential(*layers), lambda rows: tokens(rows, 12)


def sparse_embedding():
    layers = nn.Embedding(20, 4, sparse=True), nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 3)
    return nn.Sequential(*layers), lambda rows: tokens(rows, 20)


def sparse_table():
    """SparseAdam takes no dense gradient."""
    model, rows = sparse_embedding()
    model[-1].requires_grad_(False)
    return model, rows


def matrices():
    """Muon takes nothing else."""
    return nn.Sequential(nn.Linear(6, 8, False), nn.Tanh(), nn.Linear(8, 3, False)), points


def families():
    """Settings of `make_golden.build`. Each runs at both precisions."""
    own_loss, cosine = {"loss": None}, {"lr_schedule": "cosine", "warmup_steps": 1}
    yield cnn, {"pipelines": 2, "rounds": 2, "compression": "int8", "clip_norm": 1.0}
    yield resnet, own_loss | {"pipelines": 2, "stages": 2, "aggregator": "mean"}
    yield vit, own_loss | cosine | {"optimizer": "Adam", "micro_batches": 2}
    yield bert, own_loss | {"optimizer": "NAdam", "compression": "bf16", "lr_schedule": "linear"}
    yield gpt2, own_loss | cosine | {"optimizer": "AdamW", "stages": 2, "clip_norm": 0.5}
    yield llama, own_loss | {"optimizer": "AdamW", "rounds": 2, "clip_norm": 1.0}
    yield t5, own_loss | {"optimizer": "Adafactor"}
    yield lstm, {"optimizer": "RMSprop", "clip_norm": 0.25}
    yield embedding, {"optimizer": "Adamax", "pipelines": 3, "aggregator": "median"}
    yield sparse_embedding, {"optimizer": "Adagrad", "pipelines": 2}


def settings():
    """All else that decides the bits, on the smallest models."""
    for name in STATE_SLOTS:  # RAdam takes its usual form from the sixth step
        yield f"optimizer-{name}", {"optimizer": name, "steps_per_round": 7}
    yield "optimizer-Muon", {"optimizer": "Muon", "model": matrices}
    yield "optimizer-SparseAdam", {"optimizer": "SparseAdam", "model": sparse_table}
    for rule in RULES:
        chosen = {"aggregator": rule, "pipelines": 5, "top_k": 4 if rule == "trimmed-mean" else 3}
        yield f"aggregator-{rule}", chosen | {"outer_momentum": 0.5, "steps_per_round": 1}
    gradient = {"mode": "gradient", "servers": 1, "pipelines": 2}
    for name in CODECS:
        chosen = {"model": models.wide, "compression": name, "steps_per_round": 2}
        yield f"codec-{name}", chosen | {"rounds": 2}
        yield f"gradient-codec-{name}", gradient | chosen
    clipped = {"model": models.tied, "optimizer": "AdamW", "clip_norm": 0.5}
    yield "gradient-clipped", gradient | clipped | {"servers": 2, "replicas": 1}
    yield "gradient-asynchronous", gradient | {"consistency": "async"}
    yield "gradient-sparse-table", gradient | {"model": models.table}
    for code, trainers in {"bibd": 7, "paley": 5, "coset": 6, "biregular": 14}.items():
        chosen = {"coding": code, "pipelines": trainers, "steps_per_round": 1}
        yield f"gradient-code-{code}", gradient | chosen
    yield "federated", {"own_rows": (12, 20, 90), "pipelines": 3, "aggregator": "mean"}
    yield "predict", {"maps": "predict", "model": models.tied, "stages": 2}
    yield "evaluate", {"maps": "evaluate"}


def build(name, shelf, arithmetics, chosen):
    usual = {"arithmetic": arithmetics[0], "pipelines": 1}
    if "maps" not in chosen:
        usual |= {"rounds": 1}
    return make_golden.build(name, shelf, **usual | chosen) | {"arithmetics": arithmetics}


def note_arrivals(stored, blobs):
    """In gradient mode threads decide their order, so a job that is unchanged keeps its own."""
    before = jobs.stored_jobs()[0] if (jobs.FOLDER / golden.INPUTS).exists() else {}
    for name, job in stored.items():
        if name in before and before[name] | {"arrivals": {}} == job:
            job["arrivals"] = before[name]["arrivals"]
        elif name.startswith("gradient"):
            jobs.Play(job, blobs, BOTH[0]).results()


def main():
    shelf, stored = make_golden.Shelf(), {}
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):  # of settings that no real job would choose
        for model, chosen in families():
            name = f"family-{model.__name__}"
            stored[name] = build(name, shelf, BOTH, chosen | {"model": model})
        for name, chosen in settings():
            stored[name] = build(name, shelf, BOTH[:1], chosen)
    blobs = {digest: bytes(shelf.get(digest)) for digest in sorted(shelf.written)}
    note_arrivals(stored, blobs.values())
    with tarfile.open(jobs.FOLDER / golden.INPUTS, "w:xz") as archive:
        for name, data in ({golden.INDEX: json.dumps(stored, indent=1).encode()} | blobs).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    digests.FILE.write_text(machines.run(machines.DEFINITION, "--print", "job", "operator"))


if __name__ == "__main__":
    main()
