"""How jobs stand, read from the chain alone. It takes no key."""

from collections.abc import Iterable

from tdml.chain.connection import Connection
from tdml.chain.job_lookup import find_job
from tdml.chain.ledger import Ledger
from tdml.chain.upgrades import find_deployments, read_ledger
from tdml.core import TdmlError
from tdml.core.text import printable
from tdml.protocol.metadata import notice_of, service_of
from tdml.protocol.state import JobState, JobStatus
from tdml.wallet import Address, parse_address
from tdml_client.cli.progress import round_document, show_round
from tdml_client.cli.screen import Screen, count, money, short, table
from tdml_client.results import Round, describe_round


def read_jobs(rpc_url: str, contract: str) -> list[JobState]:
    ledgers = _read_ledgers(rpc_url, contract).values()
    return sorted((job for each in ledgers for job in each.jobs.values()), key=lambda job: job.id)


def read_job(rpc_url: str, contract: str, job_id: int) -> JobState:
    ledgers = _read_ledgers(rpc_url, contract)
    if not any(job_id in ledger.jobs for ledger in ledgers.values()):
        raise TdmlError(f"There is no job {job_id} on this network. `tdml status` lists them.")
    return find_job(job_id, ledgers, parse_address(contract))[1]


def _read_ledgers(rpc_url: str, contract: str) -> dict[Address, Ledger]:
    found = find_deployments(Connection(rpc_url), contract)
    return {contracts.address: read_ledger(contracts) for contracts in found}


def show_jobs(screen: Screen, jobs: Iterable[JobState]) -> None:
    rows, documents = table(">job", "name", "status", ">rounds", ">budget", "client"), []
    for job in jobs:
        progress = f"{job.rounds_done}/{job.terms.rounds}"
        name, budget = printable(_name(job)), money(job.budget, job.currency)
        rows.add_row(str(job.id), name, _standing(job), progress, budget, short(job.client))
        documents.append(_summary(job))
    screen.show(rows if documents else "This network has had no job yet.")
    screen.answer({"jobs": documents})


def show_job(screen: Screen, job: JobState) -> None:
    rounds: list[Round] = []
    for attempt in job.history:
        if attempt.outcome:
            before, late = rounds[-1] if rounds else None, job.late_work_of(attempt)
            rounds.append(describe_round(attempt, None, before, None, [(e, None) for e in late]))
    notes = [each.text for each in job.announcements] if job.running else [job.end_note]
    notes += [f"Dismissed {each.address}: {each.reason}" for each in job.dismissals]
    screen.say((f"Job {job.id}", "bold"), f"  {_name(job)}")
    settled = job.status is JobStatus.SETTLED
    slashed = ", ".join(f"{money(n, job.currency)} from {who}" for who, n in job.slashed.items())
    facts = {
        "status": _standing(job),
        **_progress(job),
        "arithmetic": _arithmetic(job),
        "quorum": _quorum(job),
        "privacy": _privacy(job),
        "budget": money(job.budget, job.currency),
        "cost": money(sum(job.payouts.values()), job.currency) if settled else "",
        "refund": money(job.refund, job.currency) if settled else "",
        "slashed": (slashed or "nothing") if settled else "",
        "validator": job.validator,
        "standby": job.standby,
        "panel": _panel(job),
        "convicted": ", ".join(sorted(job.convicted)),
        "model": job.model,
    }
    for label, fact in facts.items():
        if fact:
            screen.say((f"  {label:11}", "dim"), fact)
    for note in filter(None, notes):
        screen.say((f"  {note}", "yellow"))
    if rounds and not service_of(job):
        show_round(screen, rounds[-1])
    details = {
        "rounds": [round_document(each) for each in rounds],
        "notes": list(filter(None, notes)),
        "convicted": sorted(job.convicted),
        "payouts": {address: str(wei) for address, wei in job.payouts.items()},
        "compensation": {address: str(wei) for address, wei in job.compensation.items()},
        "slashed": {address: str(wei) for address, wei in job.slashed.items()},
        "refund": str(job.refund),
    }
    screen.answer(_summary(job) | details)


def _name(job: JobState) -> str:
    return notice.name if (notice := notice_of(job)) else ""


def _progress(job: JobState) -> dict[str, str]:
    terms, done = job.terms, job.rounds_done
    if service := service_of(job):
        serving = len(job.current.pipelines) if job.current else 0
        return {
            "windows": f"{done} of at most {terms.rounds}, each of {service.window_seconds} s",
            "replicas": f"{serving} of at most {terms.pipelines}" if job.running else "",
            "earned": "" if job.settled else money(sum(job.earned.values()), job.currency),
        }
    staffed = sum(pipeline.staffed for pipeline in job.pipelines)
    return {
        "rounds": f"{done} of {terms.rounds}",
        "pipelines": f"{staffed} of {terms.pipelines} staffed" if job.running else "",
    }


def _arithmetic(job: JobState) -> str | None:
    return (notice.arithmetic or "native") if (notice := notice_of(job)) else None


def _panel(job: JobState) -> str:
    if job.terms.panel_pool:
        return "drawn for each appeal"
    return f"named: {', '.join(job.terms.panel)}" if job.terms.panel else "none, so no appeals"


def _privacy(job: JobState) -> str:
    notice = notice_of(job)
    if notice is None or notice.epsilon is None:
        return ""
    return f"at most epsilon {notice.epsilon:g} for each member, at delta {notice.delta}"


def _quorum(job: JobState) -> str:
    if not job.terms.quorum:
        return ""
    due = (f"pipeline {each.pipelines[0].index} with round {each.round}" for each in job.open_late)
    now = f"; late now: {', '.join(due)}" * bool(job.open_late)
    times = count(len(job.late_history) + len(job.open_late), "time")
    return f"{job.terms.quorum} of {job.terms.pipelines}; a pipeline was late {times}{now}"


def _standing(job: JobState) -> str:
    if job.current and service_of(job):
        return f"serving ({job.stopping} after this window)" if job.stopping else "serving"
    if job.finishing:
        return f"waiting for late work ({job.stopping} after that)"
    if job.running and job.stopping:
        return f"{job.status} ({job.stopping} after this round)"
    return f"{job.status} ({job.end_reason})" if job.end_reason else job.status.value


def _summary(job: JobState) -> dict[str, object]:
    return {
        "job": job.id,
        "contracts_version": job.contracts_version,
        "name": _name(job),
        "service": service_of(job) is not None,
        "arithmetic": _arithmetic(job),
        "phase": job.status,
        "status": job.end_reason or "running",
        "stopping": job.stopping if job.running else None,
        "rounds_done": job.rounds_done,
        "rounds_total": job.terms.rounds,
        "client": job.client,
        "validator": job.validator,
        "digest": job.model,
        "budget": str(job.budget),
    }
