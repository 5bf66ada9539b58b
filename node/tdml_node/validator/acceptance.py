"""Accepting or declining a posted job. Its validator and its standby check it alike."""

import logging
from functools import partial

from tdml.arithmetic.portable.errors import NotPortableError
from tdml.core import FormatError, TdmlError
from tdml.core.retry import retry
from tdml.core.units import UNLIMITED_BYTES
from tdml.graph.planning.plan import Machine
from tdml.judging.combiner import score_model
from tdml.judging.context import Stores
from tdml.judging.hearing import cannot_serve_pool
from tdml.modes import mode_of
from tdml.modes.placement import plan_for
from tdml.protocol.metadata import Notice, is_portable, notice_of
from tdml.protocol.state import JobState, Seat
from tdml.protocol.terms import MAX_TRAINERS
from tdml.rpc.errors import PASSING_ERRORS
from tdml.scheduling.validation import validate_spec
from tdml.services.job_vaults import FOLDS, MODELS, WORK
from tdml.training.spec import JobSpec
from tdml_node.runtime.node_terms import NodeTerms
from tdml_node.validator.deadlines import margin_seconds
from tdml_node.validator.local_faults import CancelledError, RetryingExecutor, retry_local_faults
from tdml_node.validator.mirror import UploadMirror
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.upload_check import admit_upload, read_upload

OUTSIDE_POOL = "its numeric profile is not that of the pool from which the job's panel is drawn"

_log = logging.getLogger(__name__)


def consider(service: ValidatorService, job: int) -> None:
    """Accept a posted job, or decline it with the reason."""
    node = service.node

    def check() -> None:
        posted = node.job(job)
        margin = margin_seconds(posted, posted.terms.hire_timeout, node.contracts.safe_timeout)
        retry(
            partial(_check, service, posted),
            on=PASSING_ERRORS,  # the standby copies the job from a validator that may restart
            stop_if=lambda _: node.watch.now() > posted.deadline - margin,
            pause_seconds=1,
        )

    try:
        retry_local_faults(node, job, check)
    except CancelledError:
        return
    except Exception as error:  # a stranger's job can be wrong in ways that nobody foresaw
        if (now := node.job(job)).running:
            _log.warning("Job %d: declining it: %s", job, error)
            reason = f"The standby declines: {error}" if node.address == now.standby else str(error)
            node.send(node.contracts.decline, job, reason)
    else:
        node.send(node.contracts.accept, job)


def readable_notice(job: JobState) -> Notice:
    if (notice := notice_of(job)) is None:
        raise FormatError("The job's notice cannot be read. The validator may need an upgrade.")
    return notice


def why_unable(service: ValidatorService, job: JobState) -> str | None:
    """Why this machine would not get the bits that the job's panel does."""
    if is_portable(job):
        return service.node.host.portability.why_unable(job)
    outside = all(cannot_serve_pool(job, each) for each in service.executor.profiles)
    return OUTSIDE_POOL if outside else None


def _check(service: ValidatorService, job: JobState) -> None:
    node, notice = service.node, readable_notice(job)
    executor = RetryingExecutor(node, service.executor, job.id)
    _refuse_if(NodeTerms.of(node).why_refuse(job) or why_unable(service, job))
    if (notice.stages or 1) > job.terms.max_trainers:
        raise FormatError("The job has more stages than its terms have seats for.")
    service.job_store.adopt(job, node.watch.ledger.jobs)
    held = service.job_store.job(job)
    mirror = UploadMirror(node, job, held) if node.address == job.standby else None
    spec, vaults = (mirror or held).spec, held.vaults
    executor.run(validate_spec, spec, job.terms, notice, node.settings.memory_bytes)
    _refuse_if(NodeTerms.of(node).why_work_differs(job, spec))
    if notice.portable:
        _try_graph(service, spec, notice)
    if mirror:
        read_upload(mirror, job.model)
    admit_upload(held, job.model, executor)
    stores = Stores(vaults[MODELS], vaults[WORK], {}, vaults[FOLDS])
    if spec.folds:
        executor.run(score_model, spec, job.model, [0], stores, executor.device)


def _try_graph(service: ValidatorService, spec: JobSpec, notice: Notice) -> None:
    """Portable arithmetic refuses some arguments only when they run. No trainer has paid gas yet.

    These are the probes that the trainers will most likely bring, and their results are kept.
    """
    executor, placement = service.executor, mode_of(spec).placement
    memory_bytes = UNLIMITED_BYTES if notice.stages else service.node.settings.memory_bytes
    machines = [Machine(memory_bytes, 1)] * (notice.stages or MAX_TRAINERS)
    try:
        cuts = tuple(each.stop for each in plan_for(spec, notice.stages, machines).stages)
        for stage in range(len(cuts)):
            executor.probe_digest(spec, placement.probe(Seat("", 0, stage), cuts), executor.profile)
    except NotPortableError:
        raise
    except TdmlError as error:  # it may be this machine's, and enrolment will tell
        _log.info("A job's graph could not be tried in advance: %s", error)


def _refuse_if(reason: str | None) -> None:
    if reason:
        raise TdmlError(f"The validator will not take the job: {reason}.")
