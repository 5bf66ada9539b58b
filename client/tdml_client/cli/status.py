"""How jobs stand, read from the chain alone. It takes no key."""

import contextlib
from collections.abc import Iterable, Sequence

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.disk.cache import user_cache
from tdml.chain.disk.known_deployments import known_deployments, read_ledgers, recall_deployments
from tdml.chain.errors import MissingLogsError
from tdml.chain.follower import BATCH_BLOCKS
from tdml.chain.job_lookup import client_of, find_job
from tdml.chain.reading import job_logs
from tdml.chain.upgrades import find_deployments
from tdml.core import TdmlError
from tdml.core.text import printable
from tdml.protocol.appeal_text import describe_appeal
from tdml.protocol.metadata import notice_of, service_of
from tdml.protocol.state import JobState
from tdml.protocol.summary.costs import cost_of, rollbacks_of
from tdml.protocol.summary.modes import job_mode, mode_title, why_unknown, words_of
from tdml.protocol.summary.penalties import Penalty, penalties_of, penalty_title, ruling_text
from tdml.protocol.summary.progress import state_label, state_note
from tdml.protocol.summary.settings import settings_of
from tdml.wallet import Address, parse_address
from tdml_client.cli.progress import round_document, show_round
from tdml_client.cli.screen import Screen, count, money, short, table
from tdml_client.results import Round, describe_round


def read_jobs(rpc_url: str, contract: str, confirmations: int | None = None) -> list[JobState]:
    try:
        ledgers = read_ledgers(Connection(rpc_url), contract, confirmations=confirmations).values()
    except MissingLogsError as error:
        raise MissingLogsError(f"{error} `tdml status JOB` needs only that job's logs.") from None
    return sorted((job for each in ledgers for job in each.jobs.values()), key=lambda job: job.id)


def read_job(
    rpc_url: str, contract: str, job_id: int, confirmations: int | None = None
) -> JobState:
    """It reads the logs of that job alone."""
    holders = _possible_holders(Connection(rpc_url), address := parse_address(contract), job_id)
    contracts = find_job(job_id, holders, address)
    if (job := job_logs.read_job(contracts, job_id, confirmations)) is None:
        raise TdmlError(
            f"Job {job_id} is not confirmed yet. Ask again soon, or give --confirmations 0."
        )
    return job


def _possible_holders(connection: Connection, address: Address, job_id: int) -> Sequence[Contracts]:
    """Only a scan finds version 1's successor. No long one is made only for a warning."""
    known = recall_deployments(connection, address, folder := user_cache(connection))
    if known and known[-1].version > 1:
        return known
    given = known[0] if known else Contracts(connection, address)
    if given.version > 1:
        return known_deployments(connection, address, folder)
    if client_of(given, job_id):
        if connection.head().number - given.first_block < BATCH_BLOCKS:
            with contextlib.suppress(MissingLogsError):
                return find_deployments(connection, given.address)
        return [given]
    return find_deployments(connection, given.address)


def show_jobs(screen: Screen, jobs: Iterable[JobState]) -> None:
    rows, documents = table(">job", "name", "mode", "status", ">done", ">budget", "client"), []
    for job in jobs:
        progress = str(job.rounds_done) + f"/{job.terms.rounds}" * (service_of(job) is None)
        named, budget = (printable(_name(job)), mode_title(job)), money(job.budget, job.currency)
        rows.add_row(str(job.id), *named, _standing(job), progress, budget, short(job.client))
        documents.append(_summary(job))
    screen.show(rows if documents else "This network has had no job yet.")
    screen.answer({"jobs": documents})


def show_job(screen: Screen, job: JobState) -> None:
    rounds, penalties = _closed_rounds(job), penalties_of(job)
    notes = [each.text for each in job.announcements] if job.running else [job.end_note]
    notes += [f"Dismissed {each.address}: {each.reason}" for each in job.dismissals]
    screen.say((f"Job {job.id}", "bold"), f"  {_name(job)}")
    for penalty in penalties:
        _show_penalty(screen, job, penalty)
    for label, fact in _facts(job).items():
        if fact:
            screen.say((f"  {label:10} ", "dim"), fact)
    for line in filter(None, (why_unknown(job), state_note(job), *_history(job))):
        screen.say(f"  {line}")
    for note in filter(None, notes):
        screen.say((f"  {note}", "yellow"))
    if rounds and not service_of(job):
        show_round(screen, rounds[-1], job)
    details = {
        "rounds": [round_document(each) for each in rounds],
        "notes": list(filter(None, notes)),
        "settings": settings_of(job),
        "convicted": sorted(job.convicted),
        "penalties": [_penalty_document(each) for each in penalties],
        "cost": str(cost_of(job)),
        "payouts": {address: str(wei) for address, wei in job.payouts.items()},
        "compensation": {address: str(wei) for address, wei in job.compensation.items()},
        "slashed": {address: str(wei) for address, wei in job.slashed.items()},
        "refund": str(job.refund),
    }
    screen.answer(_summary(job) | details)


def _closed_rounds(job: JobState) -> list[Round]:
    rounds: list[Round] = []
    for attempt in job.history:
        if attempt.outcome:
            before, late = rounds[-1] if rounds else None, job.late_work_of(attempt)
            late_work = [(each, None) for each in late]
            rounds.append(describe_round(attempt, None, before, None, late_work, job_mode(job)))
    return rounds


def _facts(job: JobState) -> dict[str, str | None]:
    notice, cost = notice_of(job), money(cost_of(job), job.currency)
    slashed = ", ".join(f"{money(n, job.currency)} from {who}" for who, n in job.slashed.items())
    return {
        "mode": mode_title(job),
        "status": _standing(job),
        **_progress(job),
        "extends": f"job {notice.extends}" if notice and notice.extends else "",
        **settings_of(job),
        "quorum": _quorum(job),
        "budget": money(job.budget, job.currency),
        "cost": cost if job.settled else cost + (" so far" if job.running else ", unsettled"),
        "refund": money(job.refund, job.currency) if job.settled else "",
        "slashed": (slashed or "nothing") if job.settled else "",
        "validator": job.validator + " (the standby, which took over)" * bool(job.taken_over),
        "standby": job.standby,
        "panel": _panel(job),
        "model": job.model,
    }


def _show_penalty(screen: Screen, job: JobState, penalty: Penalty) -> None:
    title, style = penalty_title(job, penalty).capitalize(), "bold" + " red" * penalty.stands
    amount = f", {money(penalty.amount, job.currency)}" * penalty.stands
    screen.say((f"  {title}: {penalty.role} {penalty.address}{amount}", style))
    place, ruling = f"{words_of(job).round} {penalty.round}", ruling_text(job, penalty)
    if penalty.stands:
        screen.say(f"    {f'In {place}' if penalty.round else 'Cause'}: {penalty.cause}. {ruling}")
    else:
        screen.say(f"    {ruling} The verdict was given in {place}.")
    deciding = penalty.appeal and penalty.appeal.resolved
    screen.say((f"    Transaction {(deciding or penalty.at).transaction}", "dim"))


def _penalty_document(penalty: Penalty) -> dict[str, object]:
    plain = "address", "role", "kind", "standing", "stands", "cause", "round", "attempt"
    document = {name: getattr(penalty, name) for name in plain}
    return document | {"amount": str(penalty.amount), "transaction": penalty.at.transaction}


def _history(job: JobState) -> list[str]:
    lines = [describe_appeal(job, appeal) for appeal in job.appeals]
    for each in rollbacks_of(job):
        first, last = each.first_round, each.last_round
        undone = f"round {first}" if first == last else f"rounds {first} to {last}"
        credit = money(each.credit, job.currency)
        lines.append(f"A rollback undid {undone}. The bond of {each.payer} pays {credit} of that.")
    return lines


def _name(job: JobState) -> str:
    return notice.name if (notice := notice_of(job)) else ""


def _progress(job: JobState) -> dict[str, str]:
    terms, done = job.terms, job.rounds_done
    if service := service_of(job):
        serving = len(job.current.pipelines) if job.current else 0
        return {
            "windows": f"{done} of at most {terms.rounds}, each of {service.window_seconds} s",
            "replicas": f"{serving} of at most {terms.pipelines}" if job.running else "",
        }
    staffed = f"{sum(pipeline.staffed for pipeline in job.pipelines)} of {terms.pipelines} staffed"
    return {
        "rounds": f"{done} of {terms.rounds}",
        f"{words_of(job).pipeline}s": staffed if job.running else "",
    }


def _panel(job: JobState) -> str:
    if job.terms.panel_pool:
        return "drawn for each appeal"
    return f"named: {', '.join(job.terms.panel)}" if job.terms.panel else "none, so no appeals"


def _quorum(job: JobState) -> str:
    if not job.terms.quorum:
        return ""
    noun = words_of(job).pipeline
    due = (f"{noun} {each.pipelines[0].index} with round {each.round}" for each in job.open_late)
    now = f"; late now: {', '.join(due)}" * bool(job.open_late)
    times = count(len(job.late_history) + len(job.open_late), "time")
    return f"{job.terms.quorum} of {job.terms.pipelines}; a {noun} was late {times}{now}"


def _standing(job: JobState) -> str:
    if not job.running:
        return f"{job.status} ({state_label(job)})"
    if not job.stopping:
        return state_label(job)
    after = "that" if job.finishing else f"this {words_of(job).round}"
    return f"{state_label(job)} ({job.stopping} after {after})"


def _summary(job: JobState) -> dict[str, object]:
    return {
        "job": job.id,
        "contracts_version": job.contracts_version,
        "name": _name(job),
        "mode": job_mode(job),
        "service": service_of(job) is not None,
        "arithmetic": settings_of(job).get("arithmetic"),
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
