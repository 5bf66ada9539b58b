"""Looking into a trainer's report that the job's own graph raises an error."""

from collections.abc import Callable
from functools import partial

from tdml.arithmetic.portable.errors import SelfTestError
from tdml.core import MissingBlobError, StorageError, TdmlError
from tdml.proof.executor import Executor, is_out_of_memory
from tdml.proof.pipeline import rerun_pipeline
from tdml.proof.probe import run_probe
from tdml.proof.trace import Numerics
from tdml.protocol.metadata import cuts_of
from tdml.protocol.state import JobState, Seat
from tdml.services.job_vaults import MODELS, WORK, shard_name
from tdml.training.spec import Task
from tdml_node.validator.job_store import StoredJob


def reproduce_failure(
    executor: Executor, held: StoredJob, job: JobState, seat: Seat, *, enrolled: bool
) -> str | None:
    """The reason to end the job, if the seat's probe or its pipeline's round fails here too."""
    spec, vaults, cuts = held.spec, held.vaults, cuts_of(job.pipelines[seat.pipeline])
    scratch, round = vaults[f"{WORK}/scratch"].without_copies(), job.next_attempt[0]
    mode, placement = held.mode, held.mode.placement
    try:
        placement.check_cuts(cuts)  # or a server's bad plan would pass for the job's fault
        if not enrolled:
            probe = placement.probe(seat, cuts)
            error = executor.run(error_of, partial(run_probe, spec, probe, executor.device))
            return error and f"The job's graph fails on the probe's made-up rows. {error}"
        if mode.elastic or mode.private_rows or mode.serves:  # it needs peers, or others' rows
            return None
        stores = vaults[MODELS], vaults[shard_name(seat.pipeline)], scratch
        stages = (Seat(seat.address, seat.pipeline, stage) for stage in range(len(cuts)))
        tasks = [
            Task(spec, placement.assignment(each, cuts, job.pipelines, round, job.model), *stores)
            for each in stages
        ]
        rerun = partial(rerun_pipeline, tasks, Numerics(executor.profile, ""), executor.device)
        error = executor.run(error_of, rerun)
        where = f"round {round}, on shard {seat.pipeline}"
        return error and f"The job's graph fails in {where}. {error}"
    except TdmlError:
        return None
    finally:
        scratch.store.delete_prefix()


def error_of(work: Callable[[], object]) -> str | None:
    """What `work` raises, unless that says more about this machine than about the job."""
    try:
        work()
    except (MissingBlobError, StorageError, SelfTestError):
        return None
    except Exception as error:
        return None if is_out_of_memory(error) else f"{type(error).__name__}: {error}"
    return None
