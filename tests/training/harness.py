"""A job run through the real round and aggregation code in this process, and a loop to match."""

import torch

from tdml.core.blobs import MemoryBlobs
from tdml.graph.planning.plan import Machine
from tdml.judging.combiner import score_model
from tdml.judging.context import Stores
from tdml.modes.local_sgd.aggregate import aggregate
from tdml.modes.placement import plan_for
from tdml.proof.executor import InlineExecutor
from tdml.proof.pipeline import record_pipeline
from tdml.proof.profile import detect_profile
from tdml.proof.trace import Numerics
from tdml.training.data import join
from tdml.training.parts import Snapshot, read_parts
from tdml.training.spec import Assignment, Task
from tdml.training.stage_round import StageRound
from tdml_client import Job
from tdml_client.preparation import Target, prepare

NUMERICS = Numerics(detect_profile("cpu", 1), "")


class UnpinnedExecutor(InlineExecutor):
    """Leaves this process's threads and numerics as they are."""

    def run(self, function, *arguments, profile=None):
        return function(*arguments)


def job_for(case, rows=16, **settings):
    """A one-pipeline job for a model of the zoo. The global generator decides its data."""

    def data(count):
        columns = case.batch(count)
        return columns if case.keywords else tuple(columns.values())

    defaults = {
        "train": data(rows),
        "validation": data(4),
        "loss": case.loss,
        "optimizer": torch.optim.SGD(case.model.parameters(), lr=0.05, momentum=0.9),
        "batch_size": 8,
        "rounds": 1,
        "steps_per_round": 3,
        "pipelines": 1,
    }
    return Job(case.model, **defaults | settings)


class Trial:
    def __init__(self, job, pipelines=1):
        self.job, self.blobs = job, MemoryBlobs()
        self.prepared = prepare(job, Target(job.pipelines or pipelines), lambda _: self.blobs)
        self.spec = self.prepared.spec

    def cuts(self, stages):
        plan = plan_for(self.spec, stages, [Machine(2**60, 1)] * stages)
        return tuple(stage.stop for stage in plan.stages)

    def tasks(self, stages=1, *, round=1, pipeline=0, model=None, work=None, before=()):
        """`before` are the pipeline's deliveries in the round before."""
        model, cuts = model or self.prepared.model_digest, self.cuts(stages)
        carries = before and self.spec.recipe.carry_state
        previous = [each.gradient_hash for each in before] if carries else [None] * stages
        places = (
            Assignment(round, pipeline, stage, cuts, model, previous_update=previous[stage])
            for stage in range(stages)
        )
        stores = (self.blobs, self.blobs, work or self.blobs)
        return [Task(self.spec, place, *stores, carried=self.blobs) for place in places]

    def deliveries(self, stages=1, **place):
        work = [StageRound(task) for task in self.tasks(stages, **place)]
        return record_pipeline(work, [NUMERICS] * stages)

    def train(self, stages=1):
        """The state dict after every round of the job, with every pipeline accepted."""
        model, last = self.prepared.model_digest, {}
        for round in range(1, self.spec.recipe.rounds + 1):
            work, updates = MemoryBlobs(), {}
            for pipeline in range(len(self.spec.shards)):
                place = {"round": round, "pipeline": pipeline, "model": model, "work": work}
                handed_in = self.deliveries(stages, before=last.get(pipeline), **place)
                updates[pipeline] = {n: d for s in handed_in for n, d in s.update.parts.items()}
                last[pipeline] = handed_in
            stores = Stores(models=self.blobs, artifacts=work, shards={}, folds=self.blobs)
            losses, notice = dict.fromkeys(updates, 0.0), self.prepared.notice
            counts = {pipeline: each[-1].update.count or 0 for pipeline, each in last.items()}
            counts = counts if len(set(counts.values())) > 1 else None
            job = UnpinnedExecutor(), self.spec, notice, round, model
            _, model = aggregate(*job, losses, updates, stores, self.blobs, counts)
        return self.state_dict(model)

    def state_dict(self, model=None):
        snapshot = Snapshot.read(model or self.prepared.model_digest, self.blobs)
        tensors = read_parts(self.spec.parts, snapshot, self.blobs)
        return {key: tensors[each.name] for each in self.spec.program.tensors for key in each.keys}

    def score(self):
        """The starting model's, on all of the validation rows."""
        stores, folds = Stores(self.blobs, self.blobs, {}, self.blobs), range(len(self.spec.folds))
        return score_model(self.spec, self.prepared.model_digest, folds, stores, "cpu")

    def plain_loop(self, scheduler=None):
        """Train the job's own model with its own optimizer, over pipeline 0's batches."""
        job, reader = self.job, StageRound(self.tasks()[0])
        if not job.model.training:
            job.model.train()
        for step in range(self.spec.recipe.total_steps):
            if job.optimizer_state == "reset" and step % job.steps_per_round == 0:
                job.optimizer.state.clear()
            job.optimizer.zero_grad()
            self.plain_loss(join(reader.micro_batches(step))).backward()
            if job.clip_norm:
                torch.nn.utils.clip_grad_norm_(job.model.parameters(), job.clip_norm)
            job.optimizer.step()
            if scheduler:
                scheduler.step()
        return job.model.state_dict()

    def plain_loss(self, batch):
        job = self.job
        if not isinstance(job.train, dict):
            *inputs, target = (batch[name] for name in sorted(batch))
            return job.loss(job.model(*inputs), target)
        if job.loss is None:
            return job.model(**batch).loss
        inputs = {name: column for name, column in batch.items() if name != "labels"}
        return job.loss(job.model(**inputs).logits, batch["labels"])


def largest_gap(first, second):
    assert first.keys() == second.keys()
    gaps = [(first[key].double() - second[key].double()).abs().max() for key in first]
    return float(torch.stack(gaps).max())  # which, unlike Python's max, keeps a NaN


def largest_move(trial, trained):
    """Of the parameters only: a counter moves by one whether or not anything is learnt."""
    start, names = trial.state_dict(), dict(trial.job.model.named_parameters())
    return largest_gap({key: start[key] for key in names}, {key: trained[key] for key in names})
