"""Hearing an appeal on version 1 of the contracts, where a vote is cast openly."""

import logging
from functools import partial

from tdml.arithmetic.portable.errors import SelfTestError
from tdml.core import StorageError, TdmlError
from tdml.judging.review import hear, reopen
from tdml.proof.executor import Executor, WorkerError
from tdml.protocol.state import AppealState, JobState
from tdml.protocol.terms import Ruling
from tdml.rpc.errors import retry_while
from tdml.scheduling.validation import validate_spec
from tdml.services.remote_job import RemoteJob
from tdml_node.runtime.node import Node
from tdml_node.validator.panel_access import disputed_shards

_log = logging.getLogger(__name__)


def hear_appeal(node: Node, executor: Executor, job: JobState, appeal: AppealState) -> None:
    """Fetch the evidence, replay it, and vote. The validator has half the hearing to produce it."""
    store = node.store.under(f"hearings/{job.id}/{appeal.id}")
    remote = RemoteJob(job, node.contracts.domain, node.identity, node.directory, store)
    give_up = max(appeal.deadline - job.terms.hearing_timeout / 2, node.watch.now() + 1)
    weigh = partial(_weigh, remote, executor, job, appeal)
    try:
        ruling = retry_while(weigh, lambda: node.watch.now() < give_up)
    except (StorageError, WorkerError, SelfTestError):  # its own trouble is no vote: it tries again
        raise
    except TdmlError as error:
        _log.warning("Job %d: the evidence for appeal %d is missing: %s", job.id, appeal.id, error)
        ruling = Ruling.RESTORED
    store.delete_prefix()
    if any(each.id == appeal.id for each in node.job(job.id).open_appeals):
        _log.info("Job %d: voting %s on appeal %d.", job.id, ruling, appeal.id)
        node.send(node.contracts.vote, job.id, appeal.id, ruling)


def _weigh(remote: RemoteJob, executor: Executor, job: JobState, appeal: AppealState) -> Ruling:
    attempt = job.attempt(appeal.round, appeal.attempt)
    if attempt is None or attempt.outcome is None:
        raise TdmlError("The disputed round was never closed.")
    context = remote.context(attempt)
    # The graph is a stranger's, and the validator that passed it is the one on trial.
    executor.run(validate_spec, context.spec, job.terms, context.notice)
    _, report = remote.fetch_round(attempt, attempt.outcome.report)
    for shard in disputed_shards(remote.spec, job, appeal):
        remote.fetch_shard(shard)
    return hear(context, appeal, report, executor, partial(reopen, job, remote.fetch_round))
