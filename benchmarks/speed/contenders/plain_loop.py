"""All the pipelines' rows through one model, in one process."""

from benchmarks.speed.models import build_model, load_rows, train_one_pass
from benchmarks.speed.workload import Workload, finish, mark

if __name__ == "__main__":
    workload = Workload.from_command_line()
    model, rows = build_model(workload), load_rows(workload, 0, workload.rows)
    for _ in range(workload.rounds):
        train_one_pass(model, rows, workload)
        mark("round")
    mark("model")
    finish()
