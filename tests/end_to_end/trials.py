"""Casting chosen nodes in a job, and reading how it went. One network can hold many trials."""

from tdml.chain.connection import Connection
from tdml.protocol.reasons import Reason
from tests.end_to_end.jobs import small_job

PATIENCE_SECONDS = 280


def node_called(network, adversary):
    return next(node.address for node in network.nodes if node.adversary == adversary)


def honest(network, role):
    return [node.address for node in network.of_role(role) if not node.adversary]


def submit_with(client, network, trainers, servers=None, **settings):
    """A job that needs every one of `trainers`, and can hire no other."""
    pipelines = len(trainers) // settings.get("stages", 1)
    servers = servers or honest(network, "server")[:pipelines]
    defaults = {"pipelines": pipelines, "rounds": 1, "hire_timeout": 600}
    return client.submit(small_job(allow=[*trainers, *servers], **defaults | settings))


def on_chain(run, reached=lambda job: True):
    """The job's state, once `reached` holds of it."""
    watch = run._session.watch
    watch.catch_up()
    assert watch.wait(lambda: reached(watch.ledger.jobs[run.id]), PATIENCE_SECONDS)
    return watch.ledger.jobs[run.id]


def first_attempt(run):
    return on_chain(run, lambda job: job.history or not job.running).history[0]


def reason_for(attempt, address):
    return Reason(attempt.outcome.reasons[address])


def said(lines, *words):
    """Whether one line has all the words."""
    return any(all(word in line for word in words) for line in lines)


def skip_ahead(network, seconds):
    """Put the chain's clock forward. Every running job of the network feels it."""
    Connection(network.rpc_url).request("evm_increaseTime", [seconds])
