"""What was recorded of each execution version: settings of `Job`, and of `make_golden.build`."""

import torch
from torch import nn

from tdml.aggregation.rules import RULES
from tdml.compression import CODECS
from tdml.training.optimizers import STATE_SLOTS
from tests.saved import models
from tests.saved.models import convolution, table, tied, wide


def version_1():
    one = {"pipelines": 1, "rounds": 1}
    yield "local, one stage", {"steps_per_round": 12, "audit_rate": 0.2, "pipelines": 1}
    rich = {"model": tied, "clip_norm": 0.5, "micro_batches": 3, "warmup_steps": 2, "seed": -7}
    rich |= {"optimizer": "AdamW", "lr_schedule": "cosine"}
    yield "local, three stages", rich | {"stages": 3}
    yield "local, linear schedule", {"lr_schedule": "linear", "pipelines": 1}
    yield "local, tabulated schedule", {"lr_schedule": "tabulated", "pipelines": 1}
    yield "local, convolution", one | {"model": convolution}
    for name in STATE_SLOTS:
        yield f"local, optimizer {name}", one | {"optimizer": name}
    for rule in RULES:
        kept = 4 if rule == "trimmed-mean" else 3  # so that no two rules give the same model
        chosen = {"aggregator": rule, "pipelines": 5, "top_k": kept, "outer_momentum": 0.5}
        yield f"local, aggregator {rule}", chosen | {"steps_per_round": 2}
    yield "federated", {"own_rows": (12, 20, 90), "pipelines": 3, "aggregator": "mean"}

    gradient = {"mode": "gradient", "servers": 1}
    for name in (*CODECS, "sparse:0.5"):
        chosen = {"model": wide, "compression": name}
        yield f"local, codec {name}", chosen | {"rounds": 1}
        yield f"gradient, codec {name}", gradient | chosen
    yield "gradient, synchronous", gradient
    yield "gradient, clipped AdamW", gradient | rich | {"servers": 2, "replicas": 1}
    three = gradient | {"pipelines": 3}
    yield "gradient, replicas", three | {"servers": 3, "replicas": 2, "optimizer": "Adam"}
    yield "gradient, asynchronous", three | {"consistency": "async", "servers": 2}
    yield "gradient, bounded staleness", three | {"consistency": 1}
    yield "gradient, backup workers", three | {"backup_workers": 1}
    yield "gradient, sparse table", gradient | {"model": table}
    codes = {"bibd": 7, "bibd:stacked": 7, "paley": 5, "coset": 6, "repetition": 3, "biregular": 14}
    for code, trainers in codes.items():
        chosen = {"coding": code, "pipelines": trainers, "rounds": 1, "steps_per_round": 2}
        yield f"gradient, code {code}", gradient | chosen | {"clip_norm": 1.0}

    yield "predict", {"maps": "predict", "model": tied, "stages": 2}
    yield "evaluate", {"maps": "evaluate"}


def three_optimizers(model):
    """They have taken a step, so the job begins with their state."""
    table, hidden, *rest = model.parameters()
    optimizers = [
        torch.optim.SparseAdam([table], lr=0.01),
        torch.optim.Muon([hidden], lr=0.01),
        torch.optim.Adagrad(rest, lr=0.01, initial_accumulator_value=0.1),
    ]
    model(models.tokens(8, 200)[0]).square().mean().backward()
    for each in optimizers:
        each.step()
        each.zero_grad()
    return optimizers


def version_2():
    """Few, and each with many settings. Version 1's cases hold the code that the two share."""
    rich = {"model": tied, "clip_norm": 0.5, "micro_batches": 2, "warmup_steps": 2, "seed": -7}
    rich |= {"optimizer": "AdamW", "lr_schedule": "cosine"}
    yield "local, carried state in three stages", rich | {"stages": 3, "rounds": 3}
    outer = {"optimizer_state": "reset", "outer_lr": 0.7, "outer_momentum": 0.9}
    yield "local, reset and outer optimizer", outer | {"optimizer": "Adam", "pipelines": 3}
    listed = {"model": models.tagger, "loss": models.token_loss, "micro_batches": 2}
    listed |= {"loader": {"batch_size": 20, "shuffle": True, "collate_fn": models.padded}}
    yield "local, DataLoader and ignored labels", listed | {"epochs": 2, "rounds": 3}
    weighted = {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), label_smoothing=0.1)}
    shared = {"model": models.normalised, "global_batch_size": 32, "micro_batches": 2}
    yield "local, global batch and class weights", weighted | shared | {"epochs": 3, "rounds": 3}
    sparse = {"model": wide, "compression": "sparse", "rounds": 3}
    yield "local, error feedback and rounded state", sparse | {"optimizer": "AdamW"}
    yield "local, error feedback and reset", sparse | {"optimizer_state": "reset", "pipelines": 1}
    several = {"model": models.sparse_table, "optimizer": three_optimizers, "pipelines": 1}
    yield "local, several optimizers of an extended job", several | {"first_step": 5}
    yield "local, masks and branches", {"model": models.routed, "optimizer": "Adam"}
    ctc = {"model": models.transcriber, "loss": models.ctc_loss}
    yield "local, CTC and samplers", ctc | {"pipelines": 1, "rounds": 1}
    whole = {"audit": "rounds", "audit_rate": 0.4, "stages": 2, "rounds": 4, "steps_per_round": 2}
    yield "local, whole rounds audited", whole
    yield "local, updates beyond the bound", {"max_update_norm": 0.01}
    yield "local, portable", {"arithmetic": "portable", "optimizer": "AdamW", "pipelines": 1}
    members = {"own_rows": (12, 20, 90), "pipelines": 3, "aggregator": "mean"}
    yield "federated, clipped updates", members | {"max_update_norm": 0.2}

    gradient = {"mode": "gradient", "servers": 1}
    split = {"servers": 2, "replicas": 1, "loss": nn.CrossEntropyLoss(torch.arange(1.0, 11.0))}
    yield "gradient, class weights", gradient | rich | split
    yield "gradient, DataLoader", gradient | listed | {"epochs": 1, "rounds": 2}
    yield "gradient, asynchronous", gradient | sparse | {"consistency": "async", "rounds": 2}

    yield "predict", {"maps": "predict", "model": tied, "stages": 2}
    yield "evaluate", weighted | {"maps": "evaluate"}
    yield "service", {"requests": (1, 3), "model": tied, "stages": 2, "batch_size": 3}


CASES = {1: version_1, 2: version_2}
