"""TDML on a local network, with the CPU time of the validator and the trainers read apart.

Its one argument is the kind of audit.
"""

import sys
import tempfile
from pathlib import Path

import psutil
import torch

from benchmarks.speed import models
from benchmarks.speed.meters import cpu_seconds
from benchmarks.speed.workload import Workload, finish, mark
from tdml.core import decode
from tdml.judging.report import Report
from tdml.receipts.receipt import Receipt
from tdml_client import Job, LocalNetwork, Run

_VALIDATION_ROWS = 256


def build_job(workload: Workload, **settings: object) -> Job:
    model = models.build_model(workload)
    features, labels = models.load_rows(workload, 0, workload.rows + _VALIDATION_ROWS)
    return Job(
        model,
        train=(features[: workload.rows], labels[: workload.rows]),
        validation=(features[workload.rows :], labels[workload.rows :]),
        loss=models.loss,
        optimizer=torch.optim.AdamW(model.parameters(), lr=workload.lr),
        batch_size=workload.batch_size,
        rounds=workload.rounds,
        steps_per_round=workload.steps_per_round,
        pipelines=workload.pipelines,
        compression=workload.compression,
        **settings,  # type: ignore[arg-type]
    )


def _cpu_seconds(network: LocalNetwork, role: str) -> float:
    return sum(cpu_seconds(psutil.Process(n.pid)) for n in network.nodes if n.role == role)


def read_reports(run: Run) -> list[Report]:
    with tempfile.TemporaryDirectory() as scratch:
        receipt = Receipt.read((run.fetch(Path(scratch, "model")) / "receipt.json").read_bytes())
    return [decode(receipt.documents[each.report].encode(), Report) for each in receipt.attempts]


def main(workload: Workload, audit: str) -> None:
    with LocalNetwork(servers=workload.pipelines, trainers=workload.pipelines) as network:
        run = network.client().submit(build_job(workload, audit=audit))
        for closed in run.follow(retries=True):
            if not closed.advanced or len(closed.verdicts) != 2 * workload.pipelines:
                raise SystemExit(f"Not every seat did round {closed.number}.")
            mark("round", **{r: _cpu_seconds(network, r) for r in ("validator", "trainer")})
        for report in read_reports(run):
            mark(
                "report",
                drawn=sum(bool(each.sampled) for each in report.findings),
                suspects=sum(bool(each.suspicion) for each in report.findings),
                replayed=sum(bool(each.audit.replayed) for each in report.findings),
            )
        finish()


if __name__ == "__main__":
    main(Workload.from_command_line(), sys.argv[2])
