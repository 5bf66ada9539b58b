"""TDML with `audit="rounds"`, counting what trainers send, receive and write to their disks.

Their connections to the validator, to their servers and to the chain all pass through proxies.
"""

import contextlib
from dataclasses import replace
from urllib.parse import urlsplit

import psutil

from benchmarks.speed.contenders.metered_roles import build_job, read_reports
from benchmarks.speed.meters import written_bytes
from benchmarks.speed.throttle import Throttle
from benchmarks.speed.workload import Workload, finish, mark
from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.watch import Watch
from tdml.protocol.state import JobState
from tdml.protocol.terms import Role
from tdml_client import LocalNetwork
from tdml_node.settings import NodeSettings


class _Network(LocalNetwork):
    def __init__(self, pipelines: int) -> None:
        super().__init__(servers=pipelines, trainers=pipelines)
        self._proxies: dict[str, list[Throttle]] = {"chain": [], "nodes": []}

    def counters(self) -> dict[str, float]:
        trainers = (psutil.Process(node.pid) for node in self.nodes if node.role == "trainer")
        facts = {"written": float(sum(map(written_bytes, trainers)))}
        for name, proxies in self._proxies.items():
            facts[f"up to {name}"] = sum(each.sent_bytes for each in proxies)
            facts[f"down from {name}"] = sum(each.fetched_bytes for each in proxies)
        return facts

    def _proxy(self, name: str, port: int = 0) -> Throttle:
        proxy = self._cleanup.enter_context(contextlib.closing(Throttle(port=port)))
        self._proxies[name].append(proxy)
        return proxy

    def _settings(self, role: Role, number: int) -> NodeSettings:
        settings = super()._settings(role, number)
        if role is Role.TRAINER:
            chain = self._proxy("chain", urlsplit(settings.rpc_url).port or 0)
            return replace(settings, rpc_url=f"http://{chain.endpoint}")
        own = self._proxy("nodes")
        return replace(settings, bind=own.target, advertise=own.endpoint)


def _has_trained(job: JobState) -> bool:
    """Once the first round is sealed, all that it read has come, and nothing of the second."""
    return bool(job.history or not job.running or (job.current and job.current.sealed))


def main(workload: Workload) -> None:
    with _Network(workload.pipelines) as network:
        job, connection = build_job(workload, audit="rounds"), Connection(network.rpc_url)
        with Watch(connection, Contracts(connection, network.contract)) as watch:
            run = network.client().submit(job)
            mark("submitted", **network.counters())
            watch.catch_up()
            watch.wait(lambda: _has_trained(watch.ledger.jobs[run.id]))
            mark("first round", **network.counters())
            watch.wait(lambda: not watch.ledger.jobs[run.id].running)
            mark("last round", **network.counters())
        reports = read_reports(run)
        findings = [each for report in reports for each in report.findings]
        if len(reports) != workload.rounds or not all(each.verdict.paid for each in findings):
            raise SystemExit("Not every seat did every round at the first attempt.")
        finish(
            model_bytes=sum(each.nbytes for each in job.model.state_dict().values()),
            drawn=sum(bool(each.sampled) for each in findings),
            replayed=sum(bool(each.audit.replayed) for each in findings),
        )


if __name__ == "__main__":
    main(Workload.from_command_line())
