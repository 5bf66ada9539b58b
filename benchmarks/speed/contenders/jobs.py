"""A workload as a TDML job."""

from typing import Any

import torch

from benchmarks.speed import models
from benchmarks.speed.workload import Workload
from tdml_client import Job


def job_on(
    workload: Workload,
    train: Any,
    validation: models.Columns,
    *,
    adamw: bool = False,
    **settings: Any,
) -> Job:
    """With the peers' optimizer, which starts each round afresh, or with AdamW, which does not."""
    model = models.build_model(workload)
    if adamw:
        settings["optimizer"] = torch.optim.AdamW(model.parameters(), lr=workload.lr)
    else:
        settings["optimizer"] = models.build_optimizer(model, workload)
        settings["optimizer_state"] = "reset"
    return Job(
        model,
        train=train,
        validation=validation,
        loss=models.loss,
        batch_size=workload.batch_size,
        micro_batches=workload.micro_batches,
        rounds=workload.rounds,
        steps_per_round=workload.steps_per_round,
        pipelines=workload.pipelines,
        stages=workload.stages,
        compression=workload.compression,
        **settings,
    )
