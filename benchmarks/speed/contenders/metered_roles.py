"""TDML on a local network, with the CPU time of the validator and the trainers read apart.

Its one argument is the kind of audit.
"""

import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.speed import models
from benchmarks.speed.contenders.jobs import job_on
from benchmarks.speed.meters import cpu_seconds
from benchmarks.speed.workload import Workload, finish, mark
from tdml.core import decode
from tdml.judging.report import Report
from tdml.receipts.receipt import Receipt
from tdml_client import Job, LocalNetwork, Run

_VALIDATION_ROWS = 256


def build_job(workload: Workload, audit: str) -> Job:
    rows = workload.rows
    features, labels = models.load_rows(workload, 0, rows + _VALIDATION_ROWS)
    train, validation = (features[:rows], labels[:rows]), (features[rows:], labels[rows:])
    return job_on(workload, train, validation, adamw=True, audit=audit)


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
