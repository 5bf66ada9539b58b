"""Who gets a seat. Applicants and hirers rank the nodes alike, from the chain alone.

So a node knows before it pays gas whether it would be hired, and servers never want the same
trainer. Nobody can tell from the chain that a node is down, so those next in line apply in turns.
"""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol

from tdml.core import FormatError, derive_seed
from tdml.graph.planning.plan import Machine
from tdml.modes import mode_of
from tdml.modes.placement import Lineup, Placement
from tdml.protocol.metadata import Notice, cuts_of, listing_of, notice_of
from tdml.protocol.state import JobState, NodeState, PipelineState, Stamp
from tdml.protocol.terms import MAX_PIPELINES, Role
from tdml.scheduling import timing
from tdml.scheduling.admission import Admission
from tdml.scheduling.asks import Asks, ranking_asks
from tdml.scheduling.floors import NO_FLOORS, Floors
from tdml.training.spec import JobSpec
from tdml.wallet import Address

TURNS = 4
"""After so many, a hirer waits for nobody."""
_TURN_GROWTH = 3
_MAX_SLOWNESS = 4
"""Each halving of a trainer's speed weighs as a quarter more on its price, up to so many."""
_NAMED_REASONS = 2


class Chain(Protocol):
    nodes: dict[Address, NodeState]
    jobs: dict[int, JobState]


class _Rank(NamedTuple):
    """The least is hired first."""

    needs_stages: bool
    weighted_price: int
    late: bool
    lot: int
    price: int


class Market:
    """One deployment's nodes and their record. `chain` gives the ledger as it stands."""

    def __init__(self, chain: Callable[[], Chain], floors: Floors = NO_FLOORS) -> None:
        self.chain, self.floors = chain, floors
        self._paces: dict[Stamp, dict[Address, int]] = {}

    def hiring(self, job: JobState) -> "Hiring | None":
        """None if the job's notice cannot be read."""
        return Hiring(job, notice, self) if (notice := notice_of(job)) else None

    def paces(self, job: JobState) -> Mapping[Address, int]:
        """As they were when the job was posted, so that they never change under it."""
        if (paces := self._paces.get(job.posted)) is None:
            earlier = (each for each in reversed(self.chain().jobs.values()) if each.id < job.id)
            recalled = list(islice(earlier, timing.RECALLED_JOBS))[::-1]
            latency = timing.latency_seconds(self.floors.timeout)
            paces = timing.measured_paces(recalled, job.posted.timestamp, latency)
            kept = self._paces if len(self._paces) < timing.RECALLED_JOBS else {}
            self._paces = kept | {job.posted: paces}
        return paces


def vacancies(job: JobState, role: Role) -> int:
    """A pipeline hires trainers once it has a server. With `stages="auto"`, it is the fewest."""
    if role is Role.SERVER:
        return sum(pipeline.server is None for pipeline in job.pipelines)
    notice = notice_of(job)
    due = Asks.of(job.terms, notice).stages if notice else 1
    hiring = (each for each in job.pipelines if each.server and not each.staffed)
    return sum(each.trainers.count(None) or due for each in hiring)


class Hiring:
    """For one job at one moment. `waited` is for how long the seats have been open."""

    def __init__(self, job: JobState, notice: Notice, market: Market) -> None:
        self.job, self._notice, self._market = job, notice, market
        self._nodes = market.chain().nodes
        self.admission = Admission(job, notice, self._nodes, market.floors)
        self._ranked: dict[Role, list[Address]] = {}
        self.turn_seconds = min(market.floors.turn_seconds, job.terms.hire_timeout / 10)

    def why_not(self, node: NodeState) -> str | None:
        listing = listing_of(node)
        most = listing.max_jobs if listing and node.address not in self.job.applicants else None
        if reason := self.admission.why_not(node):
            return reason
        if most is not None and self._seats_held[node.address] >= most:
            return f"it has its {most} job(s) already (--max-jobs)"
        return None

    def ranked(self, role: Role) -> list[Address]:
        """The nodes that could fill a vacancy, applied or not, the best first."""
        if role not in self._ranked:
            able = [node for node in self._unseated(role) if self.why_not(node) is None]
            ranks = self._ranks(able)
            able.sort(key=lambda node: ranks[node.address])
            self._ranked[role] = [node.address for node in able]
        return self._ranked[role]

    def why_behind(self, node: NodeState, rival: NodeState) -> str | None:
        """Why a hirer prefers `rival`, if it does. Either may have a seat already."""
        ranks, money = self._ranks([node, rival]), self.job.currency.format
        own, theirs = ranks[node.address], ranks[rival.address]
        if own <= theirs:
            return None
        if own.needs_stages != theirs.needs_stages:
            return f"{rival.address} has the memory for the whole model, and it has not (--memory)"
        if own.weighted_price == theirs.weighted_price:
            late = "it registered after the job was posted" if own.late != theirs.late else None
            return late or f"{rival.address} asks the same, and won the draw among equals"
        if own.price <= theirs.price:
            return f"{rival.address} was measured faster in recent jobs"
        asked, less = money(own.price), money(theirs.price)
        return f"it is outbid: it asks {asked} a round, and {rival.address} {less} (--price)"

    def applicants(self, role: Role) -> list[Address]:
        return [address for address in self.ranked(role) if address in self.job.applicants]

    def is_turn_of(self, node: NodeState, waited: float) -> bool:
        """Whether an application could win now. The node must be among `ranked`."""
        ranked, wanted = self.ranked(node.role), vacancies(self.job, node.role)
        ahead = ranked[: ranked.index(node.address)]
        sure = [a for a in ahead if a in self.job.applicants and self._fits_any_stage(a)]
        return len(sure) < wanted and len(ahead) < self._called(wanted, self._turn(waited))

    def awaited(self, role: Role, waited: float) -> list[Address]:
        """Those that would be hired, have not applied, and have not yet let their turn pass."""
        if (turn := self._turn(waited)) >= TURNS:
            return []
        wanted, applied = vacancies(self.job, role), self.job.applicants
        passed = self._called(wanted, turn - 1) if turn else 0
        hopeful = [
            a for place, a in enumerate(self.ranked(role)) if place >= passed or a in applied
        ]
        return [address for address in hopeful[:wanted] if address not in applied]

    def servers(
        self, pipelines: Container[int] = range(MAX_PIPELINES)
    ) -> list[tuple[int, Address]]:
        """The applicant for each of these pipelines that lacks a server."""
        vacant = [p.index for p in self.job.pipelines if p.server is None and p.index in pipelines]
        hired = self._by_registration(self.applicants(Role.SERVER)[: len(vacant)])
        return list(zip(vacant, hired, strict=False))

    def match(self, spec: JobSpec) -> dict[int, Lineup | str]:
        """A line-up for each pipeline that has a server and lacks trainers, or why it has none.

        Those that win are seated in order of registration, so that a job which hires the same
        nodes gives each the same place.
        """
        if not vacancies(self.job, Role.TRAINER):
            return {}
        placement, applicants = mode_of(spec).placement, self.applicants(Role.TRAINER)
        best = self._deal(placement, applicants)
        hired = {a for each in best.values() if isinstance(each, Lineup) for a in each.trainers}
        orderly = self._deal(placement, self._by_registration(list(hired & set(applicants))))
        staffed = [index for index, each in best.items() if isinstance(each, Lineup)]
        if all(isinstance(orderly[index], Lineup) for index in staffed):
            return best | {index: orderly[index] for index in staffed}
        return best

    def why_unfilled(self, role: Role) -> str:
        """Sentences on the nodes that came nearest to a seat, and did not get one."""
        job, reasons = self.job, dict[str, Address]()
        dismissed = job.barred.difference(job.resigned)  # the chain has the reason for those
        free = [n for n in self._unseated(role) if n.address not in dismissed and n.stake]
        allowed = [node for node in free if job.terms.allows(node.address)] or free
        for node in sorted(allowed, key=self._is_unfit):
            if node.address in job.resigned:
                reasons.setdefault("has resigned: its log has the reason", node.address)
            elif reason := self.why_not(node):
                reasons.setdefault(f"cannot be hired: {reason}", node.address)
            elif node.address not in job.applicants:
                silent = "has not applied: it is down, or its log has the reason"
                reasons.setdefault(silent, node.address)
        said = (f" {address} {reason}." for reason, address in reasons.items())
        return "".join(islice(said, _NAMED_REASONS))

    def _deal(self, placement: Placement, pool: list[Address]) -> dict[int, Lineup | str]:
        """Pipelines choose in order, and each takes the first of the pool that can run it."""
        matches = dict[int, Lineup | str]()
        for pipeline in self.job.pipelines:
            if pipeline.server and not pipeline.staffed:
                matches[pipeline.index] = lineup = self._line_up(placement, pipeline, pool)
                if isinstance(lineup, Lineup):
                    pool = [address for address in pool if address not in lineup.trainers]
        return matches

    def _line_up(
        self, placement: Placement, pipeline: PipelineState, pool: list[Address]
    ) -> Lineup | str:
        stages, seated = self._notice.stages, list(filter(None, pipeline.trainers))
        fewest = (placement.trainers_due(stages, pipeline.index) or 1) - len(seated)
        count = min(max(0, fewest), len(pool))
        while True:
            offered = {a: machine_of(self._nodes[a]) for a in (*seated, *pool[:count])}
            lineup = placement.line_up(pipeline, stages, offered)
            if isinstance(lineup, Lineup) or count == len(pool):
                return lineup
            count += 1

    def _ranks(self, nodes: list[NodeState]) -> dict[Address, _Rank]:
        paces = self._market.paces(self.job) if nodes and nodes[0].role is Role.TRAINER else {}
        # One that has not been measured counts as the fastest, or it never would be.
        best = min([0, *(paces.get(node.address, 0) for node in nodes)])
        return {n.address: self._rank(n, paces.get(n.address, best) - best) for n in nodes}

    def _rank(self, node: NodeState, slowness: int) -> _Rank:
        admission, job = self.admission, self.job
        price = self._ranking_asks.cost(admission.price(node), admission.position(node))
        if node.address in job.applicants and node.address in job.asks:
            price = max(0, price + job.asks[node.address] - admission.ask(node))
        needs_stages = self._notice.stages is None and not self._fits_any_stage(node.address)
        # The seed is the client's transaction. One that registered after it could choose its lot.
        # Time goes first, as a block that was read from a rollup's state is its parent chain's.
        since, posted = node.registered, job.posted
        late = (since.timestamp, since.block) >= (posted.timestamp, posted.block)
        lot = derive_seed("seat", job.posted.transaction, job.terms.spec, node.address)
        weighted_price = price * (_MAX_SLOWNESS + min(slowness, _MAX_SLOWNESS))
        return _Rank(needs_stages, weighted_price, late, lot, price)

    def _fits_any_stage(self, address: Address) -> bool:
        node, work = self._nodes[address], self._notice.work
        if node.role is Role.SERVER or self._notice.stages == 1:
            return True
        return work is not None and machine_of(node).memory_bytes >= work.whole_memory_bytes

    def _is_unfit(self, node: NodeState) -> bool:
        listing = listing_of(node)
        return listing is None or bool(self.admission.why_unfit(node, listing))

    def _turn(self, waited: float) -> int:
        return int(max(0.0, waited) / self.turn_seconds)

    def _called(self, wanted: int, turn: int) -> int:
        """How many may have applied by that turn."""
        return wanted * _TURN_GROWTH**turn if turn < TURNS - 1 else len(self._nodes)

    def _unseated(self, role: Role) -> list[NodeState]:
        seated = {seat.address for seat in self.job.seats}
        return [n for n in self._nodes.values() if n.role is role and n.address not in seated]

    def _by_registration(self, addresses: list[Address]) -> list[Address]:
        return [address for address in self._nodes if address in addresses]

    @cached_property
    def _ranking_asks(self) -> Asks:
        return ranking_asks(self.job.terms, self._notice)

    @cached_property
    def _seats_held(self) -> Counter[Address]:
        running = (job for job in self._market.chain().jobs.values() if job.running)
        return Counter(seat.address for job in running for seat in job.seats)


class VacancyClock:
    """For how long a job has had vacancies, as this node saw it. It starts again with each loss."""

    def __init__(self) -> None:
        self._since: tuple[int, float] | None = None

    def waited(self, job: JobState, role: Role, now: float) -> float:
        if not vacancies(job, role):
            self._since = None
            return 0.0
        if (since := self._since) is None or since[0] != len(job.barred):
            since = self._since = len(job.barred), now
        return now - since[1]


def why_unstaffed(job: JobState, nodes: dict[Address, NodeState]) -> str | None:
    """For a job that ended with empty seats, which nodes with other profiles could have filled."""
    if (notice := notice_of(job)) is None or "can hire it" in job.end_note:
        return None
    empty = (role for role in (Role.SERVER, Role.TRAINER) if vacancies(job, role))
    return next(filter(None, map(Admission(job, notice, nodes).why_shut_out, empty)), None)


def machine_of(node: NodeState) -> Machine:
    if listing := listing_of(node):
        return Machine(listing.hardware.memory_bytes, listing.hardware.gflops)
    return Machine(0, 1)


def lineup_flaw(pipeline: PipelineState, spec: JobSpec, notice: Notice) -> str | None:
    """What is wrong with the plan or the wages that a server posted, if anything is."""
    placement = mode_of(spec).placement
    try:
        placement.check_cuts(cuts := cuts_of(pipeline))
    except FormatError as error:
        return str(error)
    if not placement.accepts_count(len(cuts), notice.stages, pipeline.index):
        return "The stage plan has another number of stages than the job."
    for stage, share in enumerate(pipeline.shares_bps):
        if share < (due := placement.least_share_bps(cuts, stage)):
            return f"Stage {stage} is paid {share} basis points for {due} of the work."
    return None
