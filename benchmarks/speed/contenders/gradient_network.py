"""TDML in gradient mode, with one server. Audits, encryption and the chain are as usual."""

from benchmarks.speed import models
from benchmarks.speed.workload import Workload, finish, mark
from tdml_client import Job, LocalNetwork

_IMAGES, _TRAIN_ROWS, _VALIDATION_ROWS = 60_000, 12_800, 256


def main(workload: Workload) -> None:
    model = models.build_model(workload)
    job = Job(
        model,
        train=models.load_rows(workload, 0, _TRAIN_ROWS),
        validation=models.load_rows(workload, _IMAGES - _VALIDATION_ROWS, _VALIDATION_ROWS),
        loss=models.loss,
        optimizer=models.build_optimizer(model, workload),
        mode="gradient",
        consistency="sync",
        pipelines=workload.pipelines,
        servers=1,
        batch_size=workload.batch_size,
        rounds=workload.rounds,
        steps_per_round=workload.steps_per_round,
    )
    with LocalNetwork(servers=1, trainers=workload.pipelines) as network:
        run = network.client().submit(job)
        for closed in run.follow(retries=True):
            if list(closed.verdicts.values()) != ["accepted"] * (1 + workload.pipelines):
                raise SystemExit(f"Not every seat did round {closed.number}.")
            mark("round")
        run.wait()
        mark("model")
        finish()


if __name__ == "__main__":
    main(Workload.from_command_line())
