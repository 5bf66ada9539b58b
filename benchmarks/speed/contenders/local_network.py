"""TDML on a local network, with audits, encryption and the chain at their defaults.

Like `tdml run`, it makes the network before it imports PyTorch.
"""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

from benchmarks.speed.meters import MemoryWatch
from benchmarks.speed.throttle import Throttle
from benchmarks.speed.workload import Workload, finish, mark
from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.watch import Watch
from tdml.protocol.terms import Role
from tdml_client import LocalNetwork, Run
from tdml_node.settings import NodeSettings

if TYPE_CHECKING:
    from tdml_client import Job

_POOL_ROWS = 1024
_CNN_VALIDATION_ROWS = 2048


class _Network(LocalNetwork):
    throttle: Throttle | None = None

    def _settings(self, role: Role, number: int) -> NodeSettings:
        settings = super()._settings(role, number)
        if self.throttle and role is Role.VALIDATOR:
            return replace(settings, bind=self.throttle.target, advertise=self.throttle.endpoint)
        return settings


def job_for(workload: Workload) -> "Job":
    from benchmarks.speed import models
    from benchmarks.speed.contenders.jobs import job_on

    held_out = _CNN_VALIDATION_ROWS if workload.model == "cnn" else 2 * workload.batch_size
    loaded = _POOL_ROWS if workload.model == "tiny" else workload.rows
    features, labels = models.load_rows(workload, 0, loaded + held_out)
    train = features[:loaded], labels[:loaded]
    dealt = models.Repeated(train, workload.rows) if workload.model == "tiny" else train
    return job_on(workload, dealt, (features[loaded:], labels[loaded:]))


def _follow(run: Run, workload: Workload, throttle: Throttle | None) -> None:
    for closed in run.follow(retries=True):
        seats = workload.pipelines * (1 + workload.stages)
        paid = [v for v in closed.verdicts.values() if v in ("accepted", "outranked")]
        if len(paid) != seats:
            raise SystemExit(f"Only {len(paid)} of {seats} seats did round {closed.number}.")
        if throttle is None:
            mark("round")
            continue
        mark("round", sent_bytes=throttle.sent_bytes, fetched_bytes=throttle.fetched_bytes)
        throttle.links.bits_per_second = workload.link_bits_per_second


def _gas_of_second_round(network: LocalNetwork, job: int) -> int:
    """All that anyone spent from its opening to the next, which the first round's is not like."""
    connection = Connection(network.rpc_url)
    with Watch(connection, Contracts(connection, network.contract)) as watch:
        first, stop = (each.opened.block for each in watch.ledger.jobs[job].history[1:3])
    return sum(
        int(connection.request("eth_getBlockByNumber", [hex(number), False])["gasUsed"], 16)
        for number in range(first, stop)
    )


def main(workload: Workload) -> None:
    network = _Network(servers=workload.pipelines, trainers=workload.pipelines * workload.stages)
    job, facts = job_for(workload), {}
    with contextlib.ExitStack() as stack:
        if workload.link_bits_per_second:
            network.throttle = stack.enter_context(contextlib.closing(Throttle()))
        client = stack.enter_context(network).client()
        if workload.watch_memory:
            validator = next(node for node in network.nodes if node.role == "validator")
            memory = stack.enter_context(contextlib.closing(MemoryWatch(validator.pid)))
        mark("network")
        run = client.submit(job)
        mark("submitted")
        _follow(run, workload, network.throttle)
        job.model.load_state_dict(run.wait().state_dict)
        mark("model")
        if workload.watch_memory:
            facts["validator_peak_bytes"] = memory.peak_bytes
        if workload.rounds > 2:
            facts["round_gas"] = _gas_of_second_round(network, run.id)
        finish(**facts)


if __name__ == "__main__":
    main(Workload.from_command_line())
