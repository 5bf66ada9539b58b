"""Warnings, before anything is paid, of the ways in which a job would not match the user's loop."""

from typing import TYPE_CHECKING

import torch
from torch.utils.data import DataLoader

from tdml.core import warn
from tdml.core.defaults import is_given
from tdml.graph.ir import Program
from tdml.graph.operators import operator
from tdml.modes.base import Mode
from tdml.training.recipe import Recipe

if TYPE_CHECKING:
    from tdml_client.job import Job

_LEAST_SPARSE_ROUNDS = 20


def why_several(job: "Job", mode: type[Mode]) -> str | None:
    """What makes a job take several pipelines, when it does not say how many."""
    settings = (name for name in ("top_k", "aggregator") if is_given(getattr(job, name)))
    return next(settings, None) if mode.single_by_default else mode.label


def warn_of_chosen_pipelines(job: "Job", mode: type[Mode], pipelines: int) -> None:
    if job.pipelines is None and (cause := why_several(job, mode)):
        warn(
            f"pipelines is left out, and {cause} calls for several, so the job takes as many as "
            f"can be staffed now: {pipelines}. That number changes the model. "
            "Set pipelines to choose it yourself."
        )


def quorum_of(job: "Job") -> int:
    """As the terms hold it, where 0 stands for all pipelines."""
    return job.quorum if job.quorum and job.quorum != job.pipelines else 0


def warn_of_quorum(job: "Job", top_k: int) -> None:
    if not (quorum := quorum_of(job)):
        return
    warn(
        f"With quorum={quorum} of {job.pipelines} pipelines, the model depends on which of them "
        "are fast, so two runs can differ. A pipeline that is late has its update left out and "
        "starts again with a fresh optimizer. If it is always late, its rows are never trained "
        "on. Leave quorum out to wait for all."
    )
    by_count = job.aggregator in ("trimmed-mean", "multi-krum")
    if quorum <= top_k < (job.pipelines or 0) and (by_count or job.top_k):
        warn(
            f"top_k is {top_k}, so in a round with only {quorum} updates {job.aggregator} leaves "
            f"none out. To keep its defence, make top_k less than quorum."
        )


def warn_of_few_sparse_rounds(recipe: Recipe, mode: Mode) -> None:
    """Where servers compute, an update is sent in every step, so the rounds do not matter."""
    sparse = (recipe.compression or "").startswith("sparse")
    if sparse and recipe.rounds < _LEAST_SPARSE_ROUNDS and not mode.placement.servers_compute:
        warn(
            "A sparse update leaves most of a change for later rounds, and the job has only "
            f"{recipe.rounds}. What is still unsent at the end never reaches the model. Set rounds "
            f'to {_LEAST_SPARSE_ROUNDS} or more, or use compression="int8".'
        )


def warn_of_autocast(job: "Job") -> None:
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        also = "" if job.arithmetic == "native" else 'use arithmetic="native", and '
        warn(
            f"Autocast is on here, and the job will run without it. To keep it, {also}put "
            '`with torch.autocast("cpu", dtype=torch.bfloat16):` inside the model\'s forward.'
        )


def warn_of_split_batches(program: Program, recipe: Recipe, asked: int) -> None:
    """Of whatever looks across the rows of a batch, if a job would cut that batch up.

    `asked` is the job's `micro_batches`, which leaves out the script's own accumulation.
    """
    pieces = min(asked, len(recipe.micro_sizes(recipe.batch_size)))
    rows = f"{recipe.micro_sizes(recipe.batch_size)[0]} row(s) at a time"
    if program.coupled and pieces * recipe.batch_shares > 1:
        warn(
            "The loss couples the rows of a batch, as a contrastive loss or mixup does, or is not "
            "a sum of terms that are each divided by one count of the data. It will see "
            f"{rows}, and so differ from your loop's. To match that, use one pipeline and one "
            "micro-batch."
        )
    nodes = program.train.nodes if program.train and pieces > 1 else ()
    norms = (n for n in nodes if operator(n.op).family == "batch_norm" and n.args.get("training"))
    if norm := next(norms, None):
        warn(
            f"Layer {norm.layer or 'model'!r} takes statistics of the batch, and with "
            f"micro_batches={asked} it will see {rows}."
        )
    elif pieces > 1 and (changed := [t.name for t in program.tensors if t.role == "buffer"]):
        warn(
            f"The buffer {changed[0]!r} changes in each forward pass, and with "
            f"micro_batches={asked} a step has {pieces} of those."
        )


def warn_of_scoring_on_training_rows(job: "Job") -> None:
    held_out = job.validation is not None or not (job.epochs or isinstance(job.train, DataLoader))
    if not held_out and (job.patience or job.keep != "last"):
        warn(
            "The job has no validation data, so patience and keep will go by rows that it also "
            "trains on. Give validation."
        )


def warn_of_ready_batches(rows: object) -> None:
    """A default collator gives each batch as a list, where a Dataset gives each row as a tuple."""
    first = rows[0] if isinstance(rows, list) and rows else None
    if isinstance(first, list) and all(isinstance(each, torch.Tensor) for each in first):
        sizes = {each.shape[:1] for each in first}
        if len(sizes) == 1 and sizes.isdisjoint({(), (1,)}):
            warn(
                "The data is a list whose items look like batches, and the job takes each for one "
                "row. If they are batches, give DataLoader(batches, batch_size=None)."
            )


def warn_of_short_staff(servers_due: int, servers: int, trainers_due: int, trainers: int) -> None:
    """A job of one pipeline waits for its nodes. One of several starts with those that it has."""
    if servers_due > 1 and (servers < servers_due or trainers < trainers_due):
        warn(
            f"The job needs {servers_due} servers and {trainers_due} trainers, and can hire "
            f"{servers} and {trainers}. Unless more register, it will run with fewer pipelines, "
            "and the rows of the rest will not be trained on. Lower pipelines."
        )
