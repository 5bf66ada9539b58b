"""The settings in a job's notice, less those that mean nothing in its mode."""

from tdml.core.units import format_bytes
from tdml.protocol.metadata import Notice, notice_of
from tdml.protocol.state import JobState
from tdml.protocol.summary.modes import JobMode, job_mode, words_of

_Settings = dict[str, str | None]


def settings_of(job: JobState) -> dict[str, str]:
    """By label. Some of the text is the client's own."""
    if (notice := notice_of(job)) is None:
        return {}
    mode, found = job_mode(job), _Settings()
    if mode is JobMode.FEDERATED:
        found |= {"dataset": notice.dataset, "privacy": _privacy(notice)}
    if mode is JobMode.GRADIENT:
        found |= _gradient(job, notice)
    if mode in (JobMode.LOCAL_STEPS, JobMode.FEDERATED):
        found["aggregate"] = _aggregate(notice, job.terms.pipelines)
    if words_of(job).trains and notice.patience:
        found["patience"] = f"{notice.patience} (rounds without a lower loss)"
    if words_of(job).staged and notice.stages is None:
        found["stages"] = "the fewest that fit"
    found["audits"] = _audits(mode, notice)
    found["arithmetic"] = notice.arithmetic or "native"
    # A notice has 0 where it depends on how a server cuts the model.
    found["memory"] = f"{format_bytes(notice.memory_bytes)} or more" * bool(notice.memory_bytes)
    return {label: text for label, text in found.items() if text}


def _privacy(notice: Notice) -> str:
    if notice.epsilon is None:
        return "rows stay with their members; no differential privacy"
    return f"at most epsilon {notice.epsilon:g} for each member, at delta {notice.delta}"


def _gradient(job: JobState, notice: Notice) -> _Settings:
    if (gradient := notice.gradient) is None:
        return {}
    trainers, servers = gradient.trainers, job.terms.pipelines
    if not gradient.synchronous:
        bound = gradient.max_staleness
        steps = "no bound on staleness" if bound is None else f"staleness of at most {bound}"
        steps = f"asynchronous, with {steps}"
    elif gradient.backup_workers:
        steps = f"each waits for {trainers - gradient.backup_workers} of {trainers} trainers"
    else:
        steps = "each waits for every trainer"
    return {
        "trainers": f"{trainers}, each with the whole model",
        "steps": steps,
        "coding": gradient.coding,
        "parameters": f"each on {gradient.replicas} of the {servers} servers" * (servers > 1),
    }


def _aggregate(notice: Notice, pipelines: int) -> str | None:
    if pipelines == 1:
        return None
    if notice.aggregator not in ("top-k", "multi-krum"):
        return notice.aggregator
    if notice.top_k >= pipelines:
        return "mean of the updates that pass validation"
    ranking = "validation loss" if notice.aggregator == "top-k" else "multi-Krum"
    return f"mean of the top {notice.top_k} of {pipelines}, by {ranking}"


def _audits(mode: JobMode, notice: Notice) -> str:
    if mode is JobMode.FEDERATED:
        return "none, since nobody else has the rows"
    unit = "batches" if mode is JobMode.SERVICE else notice.audit or "segments"
    how = "replayed exactly" if notice.replay == "exact" else "screened to a tolerance"
    return f"{100 * notice.audit_rate:.4g}% of {unit}, {how}"
