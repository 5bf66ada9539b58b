"""Record the inputs and results that an execution version is held to from then on.

    python -m tests.saved.make_golden tests/saved/execution-2

Run it once for each released version, which the folder's name gives. Threads decide the order of
arrival in gradient mode, so that order is stored as an input; everything else is seeded.
"""

import io
import json
import sys
import tarfile
from pathlib import Path

import torch
import torch.nn.functional as F
from msgspec import structs
from torch.utils.data import DataLoader

from tdml.core import encode
from tdml.core.blobs import MemoryBlobs
from tdml.core.tensors import pack
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.graph.planning.plan import Machine
from tdml.modes import mode_of
from tdml.modes.placement import plan_for
from tdml.proof.profile import detect_profile
from tdml.protocol.metadata import StagePlan
from tdml.training.data import ShardWriter
from tdml_client import Job
from tdml_client.map_jobs import prepare_map
from tdml_client.preparation import Target, prepare
from tdml_client.serving import preparation as serving
from tdml_client.serving.served_model import ServedModel
from tdml_client.serving.settings import ServiceSettings
from tests.saved import golden
from tests.saved.cases import CASES
from tests.saved.models import dense


class Shelf(MemoryBlobs):
    def __init__(self):
        super().__init__()
        self.written = set()

    def put(self, pieces):
        self.written.add(digest := super().put(pieces))
        return digest


def build(name, shelf, version=EXECUTION_VERSIONS[-1], model=dense, first_step=0, **settings):
    """Put a case's blobs on the shelf, and return the rest of its inputs."""
    torch.manual_seed(0)
    module, rows = model()
    own_rows, requests = settings.pop("own_rows", ()), settings.pop("requests", ())
    if own_rows:
        settings["train"] = "members"
    if requests:
        served = ServedModel.of_module(module, rows(4)[0])
        prepared = serving._write(served, ServiceSettings.of(module, 1, settings), lambda _: shelf)
    else:
        prepared = _prepare(module, rows, version, lambda _: shelf, **settings)
    shelf.written.remove(prepared.spec_digest)  # its salt is random
    recipe = structs.replace(prepared.spec.recipe, first_step=first_step)
    spec = structs.replace(prepared.spec, salt=name, recipe=recipe)
    pipelines = _pipelines(spec, prepared.pipelines, settings.get("stages", 1))
    names = [column.name for column in spec.program.columns]
    for pipeline, count in zip(pipelines, own_rows, strict=False):
        writer = ShardWriter(shelf)
        writer.add(dict(zip(names, rows(count), strict=True)))
        pipeline["own rows"] = encode(writer.finish()).decode()
    stored = {
        "spec": shelf.put(encode(spec)),
        "notice": encode(prepared.notice).decode(),
        "model": prepared.model_digest,
        "profile": encode(detect_profile("cpu", 1)).decode(),
        "pipelines": pipelines,
        "arrivals": {},
    }
    if requests:
        stored["requests"] = [(n, shelf.put(pack({names[0]: rows(n)[0]}))) for n in requests]
    return stored


def _prepare(module, rows, version, vault, optimizer="SGD", maps=None, loader=None, **settings):
    """`optimizer` is a name or a function of the model, and `loader` has a `DataLoader`'s."""
    if callable(optimizer):
        optimizer = optimizer(module)
    else:
        options = {"lr": 0.05, "momentum": 0.9} if optimizer == "SGD" else {"lr": 0.01}
        optimizer = getattr(torch.optim, optimizer)(module.parameters(), **options)
    if settings.get("lr_schedule") == "tabulated":
        settings["lr_schedule"] = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def data(count):
        return DataLoader(rows(count), **loader) if loader else rows(count)

    defaults = {"train": data(75), "loss": F.cross_entropy, "pipelines": 2}
    if not loader and "global_batch_size" not in settings:
        defaults["batch_size"] = 8
    if not maps:
        defaults |= {"validation": data(24), "optimizer": optimizer}
    if not maps and "epochs" not in settings:
        defaults |= {"rounds": 2, "steps_per_round": 3}
    if maps == "predict":
        defaults |= {"train": defaults["train"][0], "loss": None}
    job = Job(module, **defaults | settings)
    target = Target(job.pipelines, execution_version=version)
    return prepare_map(maps, job, target, vault) if maps else prepare(job, target, vault)


def _pipelines(spec, count, stages):
    plan = plan_for(spec, stages, [Machine(2**60, 1)] * stages)
    cuts, pipelines = tuple(stage.stop for stage in plan.stages), []
    for index in range(count):
        trainers = mode_of(spec).placement.trainers_due(stages, index)
        plan = StagePlan(cuts * (trainers // len(cuts)))
        pipelines.append({"trainers": trainers, "plan": encode(plan).decode()})
    return pipelines


def main(folder):
    if folder.exists():
        sys.exit(f"{folder} exists, and a recorded version never changes. Record a new version.")
    shelf, version = Shelf(), int(folder.name.removeprefix("execution-"))
    stored = {name: build(name, shelf, version, **settings) for name, settings in CASES[version]()}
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
