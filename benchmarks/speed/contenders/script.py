"""TDML as the README's script uses it: PyTorch, then the job, and only then the network."""

from benchmarks.speed import models
from benchmarks.speed.contenders.jobs import job_on
from benchmarks.speed.workload import Workload, finish, mark
from tdml_client import LocalNetwork

_VALIDATION_ROWS = 2048


def main(workload: Workload) -> None:
    rows, pipelines = workload.rows, workload.pipelines
    features, labels = models.load_rows(workload, 0, rows + _VALIDATION_ROWS)
    job = job_on(workload, (features[:rows], labels[:rows]), (features[rows:], labels[rows:]))
    mark("job")
    with LocalNetwork(servers=pipelines, trainers=pipelines) as network:
        mark("network")
        run = network.client().submit(job)
        mark("submitted")
        for closed in run.follow(retries=True):
            paid = [v for v in closed.verdicts.values() if v in ("accepted", "outranked")]
            if len(paid) != 2 * pipelines:
                raise SystemExit(f"Only {len(paid)} seats did round {closed.number}.")
            mark("round")
        job.model.load_state_dict(run.wait().state_dict)
        mark("model")
        finish()


if __name__ == "__main__":
    main(Workload.from_command_line())
