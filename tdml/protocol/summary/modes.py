"""Which mode a job has, and what that mode calls things. It needs no spec, and no PyTorch."""

from enum import StrEnum

from tdml.core import Record
from tdml.protocol.metadata import Notice, notice_of
from tdml.protocol.reasons import Reason, explain
from tdml.protocol.state import JobState


class JobMode(StrEnum):
    """What a job does."""

    LOCAL_STEPS = "local-steps"
    GRADIENT = "gradient"
    FEDERATED = "federated"
    MAP = "map"
    SERVICE = "service"
    UNKNOWN = "unknown"


class Words(Record, frozen=True, kw_only=True):
    """A mode's own words for what the contracts call rounds, pipelines, servers and so on."""

    round: str = "round"
    pipeline: str = "pipeline"
    server: str = "server"
    trainer: str = "trainer"
    update: str | None = "update"
    """What a seat commits to. A replica commits before its window, and so to no work."""
    working: str = "training"
    trains: bool = True
    """Whether its rounds change a model, and report a loss."""
    staged: bool = True
    """Whether a pipeline's trainers each run a stage, and not all the whole model."""


WORDS = {
    JobMode.LOCAL_STEPS: Words(),
    JobMode.GRADIENT: Words(
        pipeline="group", server="parameter server", update="work", staged=False
    ),
    JobMode.FEDERATED: Words(pipeline="member", trainer="member", staged=False),
    JobMode.MAP: Words(update="results", working="computing", trains=False),
    JobMode.SERVICE: Words(
        round="window", pipeline="replica", update=None, working="serving", trains=False
    ),
    JobMode.UNKNOWN: Words(update="work", working="working", trains=False, staged=False),
}

_NAMED = {
    "local-steps": JobMode.LOCAL_STEPS,
    "gradient": JobMode.GRADIENT,
    "federated": JobMode.FEDERATED,
    "predict": JobMode.MAP,
    "evaluate": JobMode.MAP,
    "serve": JobMode.SERVICE,
}
"""By the name that a spec and a notice give it."""

# By default every update is kept that is not measurably worse, and no k is at work.
_LEFT_OUT = {Reason.NOT_SELECTED: "sound, but left out of the aggregate"}
_REASONS = {
    JobMode.LOCAL_STEPS: _LEFT_OUT,
    JobMode.FEDERATED: _LEFT_OUT,
    JobMode.GRADIENT: {
        Reason.AGGREGATED: "its work is in the model",
        Reason.CLEARED: "suspected, cleared by replay, and in the model",
        Reason.NOT_SELECTED: "sound, but its work is not in the model",
        Reason.PIPELINE_SPOILT: "sound, but another seat spoilt the round or its group",
        Reason.NOT_DELIVERED: "committed, but did not hand in its work",
    },
    JobMode.MAP: {
        Reason.AGGREGATED: "its results were taken",
        Reason.CLEARED: "suspected, cleared by replay, and its results were taken",
        Reason.NOT_SELECTED: "sound, but its results were not needed",
        Reason.NON_FINITE: "sound, but the round must be run again",
        Reason.PIPELINE_SPOILT: "sound, but another seat spoilt the round",
        Reason.NOT_DELIVERED: "committed, but did not hand in its results",
    },
    JobMode.SERVICE: {
        Reason.PIPELINE_SPOILT: "sound, but another seat spoilt its replica",
        Reason.EQUIVOCATION: "signed two commitments for one window",
    },
}


def job_mode(job: JobState) -> JobMode:
    notice = notice_of(job)
    if notice is None or (notice.mode is not None and notice.mode not in _NAMED):
        return JobMode.UNKNOWN
    if notice.service:
        return JobMode.SERVICE
    if notice.dataset is not None:
        return JobMode.FEDERATED
    if job.terms.servers_commit:
        return JobMode.GRADIENT
    if notice.mode is None:
        return _training_or_map(job, notice)
    named = _NAMED[notice.mode]
    return named if named in (JobMode.LOCAL_STEPS, JobMode.MAP) else JobMode.UNKNOWN


def words_of(job: JobState) -> Words:
    return WORDS[job_mode(job)]


def why_unknown(job: JobState) -> str | None:
    """None if the job's mode is known."""
    if job_mode(job) is not JobMode.UNKNOWN:
        return None
    if (notice := notice_of(job)) is None:
        return (
            "The job's notice cannot be read, so its mode and settings are unknown. "
            "It is malformed, or a newer release of TDML wrote it."
        )
    if notice.mode is None:
        return (
            "The job's notice does not say whether it trains a model or maps rows, as none of "
            "execution version 1 does. Only a round that succeeds can show which."
        )
    if notice.mode in _NAMED:
        return f"The job's notice names the mode {notice.mode!r}, which its settings contradict."
    return f"The job's notice names a mode, {notice.mode!r}, that this release of TDML lacks."


def mode_title(job: JobState) -> str:
    """The mode with its kind, as in `asynchronous gradient mode`."""
    mode, notice = job_mode(job), notice_of(job)
    if notice is None or mode is JobMode.UNKNOWN:
        return "unknown mode"
    if mode is JobMode.FEDERATED:
        return "federated" + ", with differential privacy" * (notice.epsilon is not None)
    if mode is JobMode.GRADIENT:
        if (gradient := notice.gradient) is None:
            return "gradient mode"
        timing = "synchronous" if gradient.synchronous else "asynchronous"
        return f"{'coded' if gradient.coding else timing} gradient mode"
    name = {JobMode.LOCAL_STEPS: "local SGD", JobMode.SERVICE: "service"}.get(mode)
    name = name or "map job" + f" ({notice.mode})" * (notice.mode is not None)
    stages = notice.stages or max((len(each.trainers) for each in job.pipelines), default=1)
    return f"{name} in {stages} stages" if stages > 1 else name


def seat_label(job: JobState, pipeline: int, stage: int | None, trainers: int) -> str:
    """Such as `stage 1` or `member`. A server has no `stage`. `trainers` are its pipeline's."""
    words = WORDS[mode := job_mode(job)]
    if stage is None:
        return words.server
    if mode is JobMode.GRADIENT:
        return f"{words.trainer} {pipeline + job.terms.pipelines * stage}"  # its rank
    if trainers == 1:
        return words.trainer
    return f"{'stage' if words.staged else words.trainer} {stage}"


def reason_text(mode: JobMode, code: int) -> str:
    """What a verdict's reason means in that mode."""
    own = _REASONS.get(mode, {})
    return own[Reason(code)] if code in own else explain(code)


def _training_or_map(job: JobState, notice: Notice) -> JobMode:
    """A map job has no setting for combining updates, reports no loss, and keeps its model."""
    if (notice.aggregator, notice.outer_momentum, notice.replay) != ("top-k", 0, "exact"):
        return JobMode.LOCAL_STEPS
    for attempt in job.history:
        if (outcome := attempt.outcome) and (outcome.advanced or outcome.loss is not None):
            maps = outcome.loss is None and outcome.model == attempt.start_model
            return JobMode.MAP if maps else JobMode.LOCAL_STEPS
    return JobMode.UNKNOWN
