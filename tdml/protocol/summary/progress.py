"""Where a job stands, in words that are true of its mode."""

from tdml.protocol.early_stopping import out_of_patience
from tdml.protocol.state import EndReason, JobState, JobStatus
from tdml.protocol.summary.modes import JobMode, job_mode, words_of

_ENDINGS = {
    EndReason.DECLINED: "The validator declined the job.",
    EndReason.ABANDONED: "The validator gave the job up.",
    EndReason.CANCELLED: "The client cancelled the job.",
    EndReason.EXPIRED: "A deadline passed before the validator moved the job on.",
    EndReason.OUT_OF_ATTEMPTS: "One {round} failed as often as the terms allow.",
    EndReason.OUT_OF_RESERVE: "What was left of the budget could not pay for the job to go on.",
    EndReason.OVERTURNED: "A panel ruled against the validator, which ended the job.",
}


def state_label(job: JobState) -> str:
    """A word or a few. The contracts' own status says `hiring` between any two rounds."""
    words = words_of(job)
    if _is_closed_service(job):
        return "closed"
    if job.end_reason:
        return job.end_reason.replace("-", " ")
    if job.status is JobStatus.POSTED:
        return "waiting for the validator"
    if job.finishing:
        return "waiting for late work"
    if job.current:
        judged = job.status is JobStatus.JUDGING and job_mode(job) is not JobMode.SERVICE
        return "judging" if judged else words.working
    if is_hiring(job):
        return "hiring"
    return f"between {words.round}s" if job.history else "starting"


def is_hiring(job: JobState) -> bool:
    """A service leaves empty the places of replicas that its owner does not want now."""
    if not job.running or job.stopping or job.status is JobStatus.POSTED:
        return False
    staffed = [each.staffed for each in job.pipelines]
    return not (any(staffed) if job_mode(job) is JobMode.SERVICE else all(staffed))


def state_note(job: JobState) -> str | None:
    """Why the job ended short of its last round, or is about to."""
    round = words_of(job).round
    if job.running:
        if job.stopping is None:
            return None
        when = "its late work is over" if job.finishing else f"this {round} is closed"
        return f"The job will end as {job.stopping.replace('-', ' ')} once {when}."
    if job.end_reason is EndReason.COMPLETED:
        early = job.rounds_done < job.terms.rounds and out_of_patience(job)
        return "The job stopped early, since its loss no longer fell." if early else None
    if _is_closed_service(job):
        return "The owner closed the service."
    return _ENDINGS[job.end_reason].format(round=round) if job.end_reason else None


def _is_closed_service(job: JobState) -> bool:
    """Cancelling is the ordinary way to end a service."""
    return job.end_reason is EndReason.CANCELLED and job_mode(job) is JobMode.SERVICE
