"""What a validator shows the panels of its own job."""

from collections.abc import Sequence

from tdml.core import Digest
from tdml.judging.hearing import seats_to_replay
from tdml.modes import mode_of
from tdml.protocol.metadata import service_of
from tdml.protocol.state import AppealState, JobState
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import FOLDS, MODELS, REPORTS, SPEC, WORK, shard_name
from tdml.training.spec import JobSpec
from tdml.wallet import Address


def appeals_before(job: JobState, member: Address) -> list[AppealState]:
    """The open appeals that a node has to hear."""
    return [each for each in job.open_appeals if member in (each.panel or job.terms.panel)]


def sits_on_panel(job: JobState, caller: Address) -> bool:
    return bool(appeals_before(job, caller))


def disputed_shards(spec: JobSpec, job: JobState, appeal: AppealState) -> list[int]:
    """The rows that a panel must see to hear an appeal."""
    if (attempt := job.attempt(appeal.round, appeal.attempt, appeal.subject)) is None:
        return []
    placement, seats = mode_of(spec).placement, seats_to_replay(job, appeal)
    return sorted({n for seat in seats for n in placement.disputed_shards(seat, attempt.pipelines)})


def delivers_updates(spec: JobSpec) -> bool:
    """A job that trains nothing has its results in its updates."""
    return spec.program.train is None


def panel_keys(job: JobState, member: Address, spec: JobSpec) -> list[str]:
    names = [SPEC, MODELS, REPORTS]
    # A service's work key opens every request on its way, and none of its evidence.
    for appeal in () if service_of(job) else appeals_before(job, member):
        names += [WORK] * bool(appeal.round or delivers_updates(spec))
        names += [FOLDS] * bool(spec.attachment and not appeal.round)
        names += map(shard_name, disputed_shards(spec, job, appeal))
    return list(dict.fromkeys(names))


def check_panel_read(spec: JobSpec, digests: Sequence[Digest]) -> None:
    """The model's config and tokenizer share a vault with the validation rows."""
    if set(digests) - {spec.attachment}:
        raise RefusedError("A panel may not read the validation rows.")
