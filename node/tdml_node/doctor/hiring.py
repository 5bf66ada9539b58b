"""Why a node is not being hired. Every reason is the daemon's own, or the hirer's."""

from functools import cache, cached_property
from itertools import islice
from typing import Any, NamedTuple

from msgspec import structs

from tdml.chain.contracts import Contracts
from tdml.chain.sending.fees import ceiling_of
from tdml.core import encode
from tdml.protocol.metadata import Listing, Notice, listing_of, notice_of
from tdml.protocol.state import EndReason, JobState, JobStatus, NodeState, Stamp
from tdml.protocol.terms import Role
from tdml.scheduling.admission import Admission
from tdml.scheduling.asks import usual_ask
from tdml.scheduling.floors import Floors
from tdml.scheduling.hiring import Hiring, Market, vacancies
from tdml_node.doctor.report import Report, Status
from tdml_node.doctor.subject import NOBODY, Subject
from tdml_node.runtime import applications, disk
from tdml_node.runtime.folder import NodeFolder, deployment_name
from tdml_node.runtime.node_terms import UNREADABLE, NodeTerms
from tdml_node.validator.job_store import prefix_of

_WAYS_OUT = {
    "allow list": "Only the job's client can add it.",
    "free stake": "Add stake with `tdml-node account stake`.",
    "of memory": "Raise --memory, if the machine has it.",
    "--memory": "Raise --memory, if the machine has it.",
    "upgrade": "Upgrade TDML.",
    "replay is impossible": "Use the PyTorch build and kind of device that its validator has.",
    "known-answer": "See the self-test of portable arithmetic.",
    "--min-wage": "Lower --min-wage.",
    "--price": "Lower --price.",
    "--max-jobs": "Raise --max-jobs, if the machine can take more.",
    "--max-fee": "Raise --max-fee, or wait for gas to fall.",
    "--disk": "Raise --disk.",
    "its disk has": "Free some space.",
    "--dataset-clients": "Add the client to --dataset-clients, if you trust it with the rows.",
    "no dataset": "Offer one under that name with --dataset.",
    "epsilon": "The job must ask for less privacy, or --max-epsilon allow more.",
    "differential privacy": "Install tdml[privacy], and run it without torchrun.",
    "too risky": "Only the job's client can change that. It protects the node's bond.",
    "panel": "Only the job's client can change that, unless you widen --trusted-panel.",
    "nothing usable": "Its log has the cause of each round that it missed.",
}


class _Verdict(NamedTuple):
    text: str
    is_refusal: bool = False


def check_standing(report: Report, subject: Subject) -> None:
    role, state = subject.settings.role, subject.states[-1]
    jobs = [job for ledger in subject.ledgers.values() for job in ledger.jobs.values()]
    address, start = subject.address or NOBODY, f"Start it with `tdml-node {role}`."
    bound = [j.id for j in jobs if j.running and (j.seat(address) or address in j.bonded)]
    if subject.running:
        report.ok("hiring.running", "Its daemon is running.")
    elif bound:
        text = f"No daemon runs in its folder, and it has a bond in the running job {bound[0]}."
        report.fail("hiring.running", text, start)
    else:
        report.warn("hiring.running", "No daemon runs in its folder, so it takes no job.", start)
    if state is None:
        return report.warn(
            "hiring.registered",
            f"It is not registered in {subject.contracts.address}. Jobs are judged below as if "
            "it had started with these options.",
            f"{start} It registers and stakes by itself.",
        )
    if state.role is not role:
        text = f"It is registered as a {state.role}, and is checked as a {role}."
        return report.fail("hiring.registered", text, f"Run `tdml-node doctor {state.role}`.")
    if listing_of(state) is None:
        return report.fail("hiring.registered", "Its listing cannot be read.", "Restart it.")
    report.ok("hiring.registered", f"It is registered as a {role}.")
    if role is Role.VALIDATOR and state.admitted:
        report.ok("hiring.admitted", "The network's owner has admitted it.")
    elif role is Role.VALIDATOR:
        revoked = address in subject.ledgers[subject.contracts].revoked
        report.fail(
            "hiring.admitted",
            f"{'Its admission was revoked' if revoked else 'It is not admitted'}, so no job can "
            "name it.",
            f"Ask the network's owner to run `tdml-node account admit {address}`.",
        )
    return None


def check_listing(report: Report, subject: Subject, given: set[str]) -> None:
    """Jobs go by the listing, which changes only when the daemon starts."""
    if (listed := subject.listed) is None:
        return
    old, new = _by_option(listed), _by_option(subject.offer)
    stale = [name for name in old if name in given and old[name] != new[name]]
    changes = [f"--{name.removesuffix('_bytes').replace('_', '-')}" for name in stale]
    profiles = subject.offer.profiles if old["device"] == new["device"] else ()
    if profiles and not subject.settings.executor and listed.profiles != profiles:
        changes.append("its PyTorch build or its machine")
    if listed.execution_versions != subject.offer.execution_versions:
        changes.append("its release of TDML")
    if changes:
        text = f"Its listing, by which jobs are judged, is out of date in: {', '.join(changes)}."
        report.warn("hiring.listing", text, "Start the daemon again with these options.")


def check_jobs(report: Report, subject: Subject, recent: int) -> None:
    """Every job that is open to its role, and so many `recent` others."""
    role, open_jobs = subject.settings.role, 0
    for contracts, ledger in subject.ledgers.items():
        state = ledger.nodes.get(subject.address or NOBODY)
        if (state and state.role is not role) or not (state or contracts is subject.contracts):
            continue
        prospects, own = _Prospects(subject, contracts), report
        if len(subject.ledgers) > 1:
            own = report.about(f"{report.subject}, contracts version {contracts.version}")
        if unread := sorted(ledger.unsettled - ledger.jobs.keys()):
            own.warn(
                "hiring.jobs",
                f"The RPC node has pruned the logs of the unsettled jobs "
                f"{', '.join(map(str, unread))}, so it can take no part in them.",
                f"Delete {NodeFolder(subject.settings.home).chain}, and start once with an RPC "
                "node that has all logs.",
            )
        jobs = sorted(ledger.jobs.values(), key=lambda job: -job.id)
        seeking = {job.id: job for job in jobs if prospects.is_open(job)}
        others = islice((job for job in jobs if job.id not in seeking), recent)
        open_jobs += len(seeking)
        for job in (*seeking.values(), *others):
            with own.checking("hiring.job", Status.WARNING):
                _tell(own, job, prospects.verdict(job), is_open=job.id in seeking)
    if not open_jobs:
        report.note("hiring.jobs", f"No job is looking for a {role} now.")


def _tell(report: Report, job: JobState, verdict: _Verdict, *, is_open: bool) -> None:
    label = "open" if is_open else "running" if job.running else "ended"
    text = f"Job {job.id} ({label}): {verdict.text.removesuffix('.')}."
    if not verdict.is_refusal:
        return report.add("hiring.job", Status.NOTE, text, job=job.id)
    ways = (way for words, way in _WAYS_OUT.items() if words in verdict.text)
    way_out = next(ways, "Nothing to do for this job. The daemon's log may say more.")
    status = Status.WARNING if is_open else Status.NOTE
    return report.add("hiring.job", status, text, way_out, job.id)


def _by_option(listing: Listing) -> dict[str, Any]:
    hardware, price = listing.hardware, listing.price
    return {
        "device": hardware.device,
        "memory": hardware.memory_bytes,
        "threads": hardware.threads,
        "gflops": hardware.gflops,
        "price": price and price.per_petaflop,
        "gas_rate": price and price.per_ether,
        "min_wage": price and price.min_wage,
        "max_jobs": listing.max_jobs,
        "disk_bytes": listing.disk_bytes,
        "datasets": listing.datasets,
        "trusted_panel": listing.trusted_panel,
        "any_panel": listing.any_panel,
    }


class _Prospects:
    """On one deployment, by the node's listing and stake as they are now."""

    def __init__(self, subject: Subject, contracts: Contracts) -> None:
        self._subject, self._role = subject, subject.settings.role
        self._settings, self._contracts = subject.settings, contracts
        ledger, self._address = subject.ledgers[contracts], subject.address or NOBODY
        self._registered = self._address in ledger.nodes
        self._own = ledger.nodes.get(self._address) or NodeState(
            *(self._address, self._role, encode(subject.offer), Stamp(0, 0, "")),
            stake=subject.settings.stake,
            admitted=True,
        )
        self.jobs, self.nodes = ledger.jobs, ledger.nodes | {self._address: self._own}
        self._market = Market(lambda: self, Floors.of(contracts, self._settings.confirmations))
        listing = listing_of(self._own) or subject.offer
        self._terms = NodeTerms(
            *(self._address, self._settings, self.nodes, self._market.floors),
            cache(contracts.connection.gas_price),
            lambda: listing.privacy,  # working it out anew would write to the accounts
            self._why_no_room,
            ceiling_of(contracts.connection),
        )

    def is_open(self, job: JobState) -> bool:
        if self._role is Role.VALIDATOR:
            named = self._address in (job.validator, job.standby)
            return named and job.status is JobStatus.POSTED and self._address not in job.bonded
        unseated = job.seat(self._address) is None
        return unseated and applications.is_open(job, self._role, self._subject.now)

    def verdict(self, job: JobState) -> _Verdict:
        if self._role is Role.VALIDATOR:
            return self._as_validator(job)
        if had := self._part_in(job):
            return had
        if (hiring := self._market.hiring(job)) is None:
            return _Verdict(UNREADABLE, is_refusal=True)
        return self._for_vacancy(hiring) if self.is_open(job) else self._without_vacancy(hiring)

    def _part_in(self, job: JobState) -> _Verdict | None:
        address = self._address
        if reason := applications.why_dismissed(job, address):
            return _Verdict(f"it was dismissed: {reason}", is_refusal=True)
        if address in job.convicted:
            return _Verdict("it was convicted, and is barred from the job", is_refusal=True)
        if address in job.resigned:
            return _Verdict("it resigned, and its log has the reason", is_refusal=True)
        if job.seat(address) or address in job.earned:
            return _Verdict("it has a seat" if job.running else "it had a seat")
        return None

    def _for_vacancy(self, hiring: Hiring) -> _Verdict:
        job, own = hiring.job, self._own
        reason = applications.why_not_apply(hiring, own, self._settings, self._seats_held)
        applied = self._address in job.applicants
        if reason := reason or (None if applied else self._terms.why_refuse(job)):
            return _Verdict(reason, is_refusal=True)
        ranked, seats = hiring.ranked(self._role), vacancies(job, self._role)
        if (place := ranked.index(self._address)) >= seats:
            why = hiring.why_behind(own, self.nodes[ranked[seats - 1]])
            turn = "Its turn comes only if those ahead of it do not apply"
            return _Verdict(f"it is number {place + 1} for {seats} seat(s): {why}. {turn}", True)
        if applied:
            return _Verdict("it has applied, and is next to be hired")
        return _Verdict(f"it would be hired, and {self._why_absent()}")

    def _without_vacancy(self, hiring: Hiring) -> _Verdict:
        job, own = hiring.job, self._own
        seats = (*job.seats, *(seat for attempt in job.attempts[:1] for seat in attempt.seats))
        hired = [self.nodes[seat.address] for seat in seats if seat.role is self._role]
        if not hired and not applications.is_invited(job, self._role):
            ended = f"it ended ({job.end_reason}) before it looked for a {self._role}"
            return _Verdict(f"it is not looking for a {self._role} yet" if job.running else ended)
        if reason := applications.why_unwanted(job, self._settings) or self._terms.why_refuse(job):
            return _Verdict(reason, is_refusal=True)
        began = job.attempts[0].opened if job.attempts else job.ended
        if not self._registered or (began and own.registered.block > began.block):
            return _Verdict("it was not registered while the job was hiring")
        reasons = [hiring.why_behind(own, rival) for rival in hired]
        if reasons and all(reasons):
            return _Verdict(f"others were hired: {reasons[-1]}", is_refusal=True)
        if self._seats_held_at(job.posted) >= self._settings.max_jobs:
            full = f"it had its {self._settings.max_jobs} job(s) when this came (--max-jobs)"
            return _Verdict(full, is_refusal=True)
        return _Verdict(
            "it would get a seat as it is now, so it was down or late then, or had other options"
        )

    def _as_validator(self, job: JobState) -> _Verdict:
        if self._address not in (job.terms.validator, job.terms.standby):
            return self._not_named(job)
        if job.end_reason is EndReason.DECLINED:
            return _Verdict(f"it was named, and the job was declined: {job.end_note}", True)
        if self.is_open(job):
            if reason := self._terms.why_refuse(job):
                return _Verdict(reason, is_refusal=True)
            return _Verdict(f"it is named and would take the terms, and {self._why_absent()}")
        if not (job.accepted or self._address in job.bonded):
            return _Verdict("it was named, and did not answer in time", is_refusal=True)
        return _Verdict("it holds the job" if job.running else "it held the job")

    def _not_named(self, job: JobState) -> _Verdict:
        """A client names the validator that asks least, of those that can take its job."""
        own, named = self._own, self.nodes.get(job.terms.validator)
        text, notice, listing = (
            f"its client named {job.terms.validator}",
            notice_of(job),
            listing_of(own),
        )
        if not (notice and listing and named):
            return _Verdict(text)
        as_own = structs.replace(job, terms=structs.replace(job.terms, validator=self._address))
        admission = Admission(as_own, notice, self.nodes, self._market.floors)
        if reason := admission.why_unfit(own, listing):
            return _Verdict(f"{text}. As for this node, {reason}", is_refusal=True)
        asked, less = (usual_ask(admission.price(each)) for each in (own, named))
        if asked > less:
            amounts = f"{job.currency.format(less)}, and it {job.currency.format(asked)}"
            return _Verdict(f"{text}, which asks for a usual round {amounts} (--price)", True)
        return _Verdict(f"{text}, which asks no less. Among equals, the least used is chosen")

    def _why_absent(self) -> str:
        return "has yet to answer" if self._subject.running else "its daemon is not running"

    @cached_property
    def _seats_held(self) -> int:
        return sum(job.running and bool(job.seat(self._address)) for _, job in self._all_jobs)

    def _seats_held_at(self, at: Stamp) -> int:
        return sum(
            job.posted.block <= at.block and (job.ended is None or job.ended.block > at.block)
            for _, job in self._all_jobs
            if job.seat(self._address) or self._address in job.earned
        )

    @cached_property
    def _all_jobs(self) -> list[tuple[Contracts, JobState]]:
        ledgers = self._subject.ledgers.items()
        return [(contracts, job) for contracts, ledger in ledgers for job in ledger.jobs.values()]

    @cached_property
    def _left_bytes(self) -> int:
        return self._settings.disk_bytes - self._subject.store.used_bytes()

    def _why_no_room(self, job: JobState, notice: Notice) -> str | None:
        reserved = sum(
            self._still_needed(contracts, other, theirs)
            for contracts, other in self._all_jobs
            if other is not job and other.running and disk.has_part(self._address, other)
            if (theirs := notice_of(other))
        )
        needed = self._still_needed(self._contracts, job, notice)
        return disk.why_full(self._subject.store, self._left_bytes, needed, reserved)

    def _still_needed(self, contracts: Contracts, job: JobState, notice: Notice) -> int:
        store = self._subject.store
        prefix = prefix_of(job) if self._role is Role.VALIDATOR else f"jobs/{job.id}"
        stored_bytes = store.under(deployment_name(contracts)).under(prefix).used_bytes()
        return disk.still_needed(self._settings, store, notice, stored_bytes)
