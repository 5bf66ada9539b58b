"""Record the inputs and results that an execution version is held to from then on.

    python -m tests.saved.make_golden tests/saved/execution-2

Run it once for each released version. Threads decide the order of arrival in gradient mode,
so that order is stored as an input; everything else is seeded.
"""

import io
import json
import sys
import tarfile
from pathlib import Path

import torch
import torch.nn.functional as F
from msgspec import structs
from torch import nn

from tdml.aggregation.rules import RULES
from tdml.compression import CODECS
from tdml.core import encode
from tdml.core.blobs import MemoryBlobs
from tdml.graph.planning.plan import Machine
from tdml.modes import mode_of
from tdml.modes.placement import plan_for
from tdml.proof.profile import detect_profile
from tdml.protocol.metadata import StagePlan
from tdml.training.data import ShardWriter
from tdml.training.optimizers import STATE_SLOTS
from tdml_client import Job
from tdml_client.map_jobs import prepare_map
from tdml_client.preparation import Target, prepare
from tests.saved import golden


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8)
        self.body = nn.Sequential(
            *(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25)),
            *(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.25)),
        )
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens).mean(1)))


def points(rows, *shape):
    inputs = torch.randn(rows, *shape or (6,))
    return inputs, inputs.flatten(1)[:, :3].argmax(1)


def tokens(rows, kinds=10):
    inputs = torch.randint(kinds, (rows, 4))
    return inputs, inputs[:, 0] % 3


def dense():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), points


def wide():
    """Its first weight is large enough to be thinned by the sparse codec."""
    layers = nn.Linear(32, 72), nn.BatchNorm1d(72), nn.Tanh(), nn.Linear(72, 3)
    return nn.Sequential(*layers), lambda rows: points(rows, 32)


def tied():
    return Tied(), tokens


def convolution():
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers), lambda rows: points(rows, 1, 6, 6)


def table():
    layers = nn.Embedding(200, 4), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers), lambda rows: tokens(rows, 200)


def cases():
    """Settings of `Job`, and of `build`."""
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


class Shelf(MemoryBlobs):
    def __init__(self):
        super().__init__()
        self.written = set()

    def put(self, pieces):
        self.written.add(digest := super().put(pieces))
        return digest


def build(name, shelf, model=dense, optimizer="SGD", maps=None, own_rows=(), **settings):
    """Put a case's blobs on the shelf, and return the rest of its inputs."""
    torch.manual_seed(0)
    module, rows = model()
    options = {"lr": 0.05, "momentum": 0.9} if optimizer == "SGD" else {"lr": 0.01}
    optimizer = getattr(torch.optim, optimizer)(module.parameters(), **options)
    if settings.get("lr_schedule") == "tabulated":
        settings["lr_schedule"] = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    defaults = {"train": rows(75), "batch_size": 8, "pipelines": 2}
    defaults["loss"] = None if maps == "predict" else F.cross_entropy
    if not maps:
        defaults |= {"validation": rows(24), "optimizer": optimizer}
        defaults |= {"rounds": 2, "steps_per_round": 3}
    if maps == "predict":
        defaults["train"] = defaults["train"][0]
    if own_rows:
        defaults["train"] = "members"
    job = Job(module, **defaults | settings)
    if maps:
        prepared = prepare_map(maps, job, Target(job.pipelines), lambda _: shelf)
    else:
        prepared = prepare(job, Target(job.pipelines), lambda _: shelf)
    shelf.written.remove(prepared.spec_digest)  # its salt is random
    spec = structs.replace(prepared.spec, salt=name)
    plan = plan_for(spec, job.stages, [Machine(2**60, 1)] * job.stages)
    cuts, pipelines = tuple(stage.stop for stage in plan.stages), []
    for index in range(prepared.pipelines):
        trainers = mode_of(spec).placement.trainers_due(job.stages, index)
        plan = StagePlan(cuts * (trainers // len(cuts)))
        pipelines.append({"trainers": trainers, "plan": encode(plan).decode()})
    for pipeline, count in zip(pipelines, own_rows, strict=False):
        writer, names = ShardWriter(shelf), [column.name for column in spec.program.columns]
        writer.add(dict(zip(names, rows(count), strict=True)))
        pipeline["own rows"] = encode(writer.finish()).decode()
    return {
        "spec": shelf.put(encode(spec)),
        "notice": encode(prepared.notice).decode(),
        "model": prepared.model_digest,
        "profile": encode(detect_profile("cpu", 1)).decode(),
        "pipelines": pipelines,
        "arrivals": {},
    }


def main(folder):
    if folder.exists():
        sys.exit(f"{folder} exists, and a recorded version never changes. Record a new version.")
    shelf = Shelf()
    stored = {name: build(name, shelf, **settings) for name, settings in cases()}
    blobs = {digest: bytes(shelf.get(digest)) for digest in sorted(shelf.written)}
    results = {name: golden.Play(case, blobs.values()).results() for name, case in stored.items()}
    for name, fields in results.items():
        if not all(value for field, value in fields.items() if field.endswith("advanced")):
            sys.exit(f"A round of {name!r} did not advance, so it would pin too little.")
    folder.mkdir(parents=True)
    with tarfile.open(folder / golden.INPUTS, "w:xz") as archive:
        for name, data in ({golden.INDEX: json.dumps(stored, indent=1).encode()} | blobs).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    (folder / golden.RESULTS).write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    golden.become_portable()
    main(Path(sys.argv[1]))
