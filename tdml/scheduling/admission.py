"""Whether a node takes a job's terms. Anyone can write terms.

All of it follows from the chain, so a node, its hirer and the client reach the same reason. Each
reason is about "it", the node.
"""

import math
from collections.abc import Collection
from functools import cached_property
from statistics import median_high

from msgspec.structs import replace

from tdml.core import Digest
from tdml.core.units import format_bytes
from tdml.proof.schemes import scheme_named
from tdml.protocol.metadata import Listing, Notice, Price, listing_of, runs_portable
from tdml.protocol.state import JobState, NodeState
from tdml.protocol.terms import BPS, DRAWN_PANEL, LATE_SHARE_BPS, MAX_PANEL, Role, Terms
from tdml.scheduling import panels
from tdml.scheduling.asks import MAX_BOND_RATIO, Asks, Position, default_price
from tdml.scheduling.disk import why_disk_too_small
from tdml.scheduling.exposure import why_overexposed
from tdml.scheduling.floors import NO_FLOORS, Floors
from tdml.scheduling.privacy import why_privacy_refused
from tdml.scheduling.replayability import IMPOSSIBLE, why_not_replayable
from tdml.scheduling.timing import (
    CORE_GFLOPS,
    credible_gflops,
    deadline_for,
    judging_deadline,
    seconds_for,
)
from tdml.serving.windows import round_interval_for
from tdml.wallet import Address

DAY_SECONDS = 24 * 3600
MAX_WAIT_DAYS = 30
MAX_LOCKED_DAYS = 90
MIN_ANSWER_SECONDS = 10
"""With less time than this to answer or to appeal, a short delay would cost an honest bond."""
MOST_ATTEMPTS = 16
"""One in which nobody commits costs the validator gas, and earns it no fee."""
NOT_PORTABLE = "it has not passed the known-answer tests of portable arithmetic: its log says why"
_WAITS_IN_JUDGING = 4
"""Seats can make the validator wait for an upload, two openings and a challenge."""
_TIMEOUTS_FOR_REPLAYS = 4
"""A validator can extend the time for judging at least so far, to rebuild hidden states."""
_DRAINING_SECONDS = 120
"""For the batches and samples that are under way as a service's window closes."""
_FEE_HEADROOM = 4
_UNFIT_JUDGES_SHARE = 0.1
_LEAST_POOL_SHARE = 1 / 3


def why_too_risky(terms: Terms, contracts_version: int = 1) -> str | None:
    """Why every node stays out of a job, if it does."""
    waits = (
        *(terms.hire_timeout, terms.round_timeout, terms.judge_timeout),
        *(terms.challenge_timeout, terms.appeal_window, terms.hearing_timeout),
    )
    if max(waits) > MAX_WAIT_DAYS * DAY_SECONDS:
        return f"one of its deadlines is {max(waits):,} s, and the limit is {MAX_WAIT_DAYS} days"
    if terms.challenge_timeout < MIN_ANSWER_SECONDS:
        return f"it gives less than {MIN_ANSWER_SECONDS} s to answer a challenge"
    due = _WAITS_IN_JUDGING * max(terms.round_timeout, terms.challenge_timeout)
    if terms.judge_timeout < due:
        return f"it gives {terms.judge_timeout:,} s to judge, and seats can use up {due:,} s"
    if terms.max_attempts > MOST_ATTEMPTS:
        return f"it has {terms.max_attempts} attempts at a round, and the limit is {MOST_ATTEMPTS}"
    if terms.quorum and terms.late_share_bps < LATE_SHARE_BPS:
        offered, least = terms.late_share_bps / BPS, LATE_SHARE_BPS / BPS
        return f"it pays {offered:.1%} of a wage for late work, and the least is {least:.0%}"
    # Where a seat cannot resign, it is bound for all the rounds.
    rounds = terms.rounds - 1 if contracts_version == 1 else 0
    if (days := (sum(waits) + rounds * terms.round_timeout) // DAY_SECONDS) > MAX_LOCKED_DAYS:
        return f"it can lock a bond for {days:,} days, and the limit is {MAX_LOCKED_DAYS}"
    return None


def stake_for_seat(terms: Terms, contracts_version: int) -> int:
    """The free stake that a seat wants: what a hire locks, and enough to appeal a lost wage."""
    return terms.bond + 2 * terms.appeal_bond * (contracts_version > 1 and terms.has_panel)


def stake_for(role: Role, job: JobState) -> int:
    if role is Role.VALIDATOR:
        return job.terms.validator_bond
    return stake_for_seat(job.terms, job.contracts_version)


class Admission:
    """For one job, as the chain stands."""

    def __init__(
        self, job: JobState, notice: Notice, nodes: panels.Nodes, floors: Floors = NO_FLOORS
    ) -> None:
        self.job, self.notice, self.nodes, self.floors = job, notice, nodes, floors
        self.asks, self._scheme = Asks.of(job.terms, notice), scheme_named(notice.audit)

    def why_not(self, node: NodeState) -> str | None:
        if (listing := listing_of(node)) is None:
            return "its listing cannot be read"
        return (
            self.why_unfit(node, listing)
            or self.why_too_risky(node, listing.trusted_panel, listing.any_panel)
            or self._why_short_of_stake(node)
            or self.why_underpaid(node)
            or self.why_overexposed(node)
        )

    def position(self, node: NodeState) -> Position:
        if node.role is Role.VALIDATOR:
            stands_by = node.address == self.job.standby
            return Position.STANDBY if stands_by else Position.VALIDATOR
        return Position.SERVER if node.role is Role.SERVER else Position.TRAINERS

    def price(self, node: NodeState) -> Price:
        """A release that lists none takes any wage."""
        if (listing := listing_of(node)) and listing.price:
            return listing.price
        return replace(default_price(self.job.currency), any_budget=True)

    def ask(self, node: NodeState) -> int:
        """What it applies with. It asks all that is offered for work that is not stated."""
        offered = self.asks.offered(position := self.position(node))
        if self.notice.work is None:
            return offered
        return min(self.asks.ask(self.price(node), position), offered)

    def why_unfit(self, node: NodeState, listing: Listing) -> str | None:
        job, notice = self.job, self.notice
        if (version := notice.execution_version) not in listing.execution_versions:
            return f"it does not run execution version {version}, and needs an upgrade"
        if notice.service and not listing.serves:
            return "it takes no part in services"
        if reason := why_disk_too_small(node.role, listing, notice):
            return reason
        if node.role is Role.VALIDATOR:
            unable = self._why_cannot_compute(listing, seated=False)
            return unable or self._why_cannot_rebuild(listing)
        if node.address in job.barred or node.address == job.client:
            return "it is barred from the job"
        if not job.terms.allows(node.address):
            return "it is not on the job's allow list"
        if node.role is Role.TRAINER and notice.dataset not in (None, *listing.datasets):
            return f"it offers no dataset called {notice.dataset!r}"
        if node.role is Role.TRAINER and (reason := why_privacy_refused(listing, notice)):
            return reason
        if node.role is Role.SERVER and not notice.servers_compute(job.terms):
            return None
        if (offered := listing.hardware.memory_bytes) < notice.memory_bytes:
            has, needed = format_bytes(offered), format_bytes(notice.memory_bytes)
            return f"it offers {has} of memory, and a stage needs at least {needed}"
        return self._why_cannot_compute(listing, seated=True)

    def why_shut_out(self, role: Role) -> str | None:
        """Sentences on the nodes that are unfit only because their work could not be replayed."""
        reasons = {
            node.address: reason
            for node in self.nodes.values()
            if node.role is role and node.stake and (listing := listing_of(node))
            if (reason := self.why_unfit(node, listing)) and reason.startswith(IMPOSSIBLE)
        }
        if not reasons:
            return None
        address = max(reasons, key=lambda each: runs_portable(self.nodes[each]))
        return (
            f"Its validator cannot replay {len(reasons)} of the {role}s, such as {address}. "
            f"{reasons[address]}."
        )

    def why_too_risky(
        self, node: NodeState, trusted: Collection[Address], any_panel: bool
    ) -> str | None:
        terms = self.job.terms
        risk = why_too_risky(terms, self.job.contracts_version) or self._why_hurried(node)
        if risk := risk or self._why_cheating_pays() or self._why_unsound_service():
            return f"the job is too risky: {risk}"
        lenient = any_panel or self.job.contracts_version == 1
        if lenient and not trusted:
            return None
        if terms.panel_pool and (reason := self._why_odd_pool(node, trusted)):
            return reason
        members = [each.address for each in self.judges] if terms.panel_pool else terms.panel
        if trusted and not _has_majority(trusted, members):
            return "the job's panel has no majority from its --trusted-panel"
        if not (trusted or terms.panel_pool) and self._can_draw:
            chosen = "names its own panel" if terms.panel else "has no panel"
            return f"the job {chosen}, and it takes only one that is drawn or that it trusts"
        if not terms.has_panel:
            return None
        return self._why_appeals_fail or self._why_judges_too_small(node)

    def why_overexposed(self, node: NodeState) -> str | None:
        """On version 2, where a validator's bond stands behind all the wages."""
        price, job = self.price(node), self.job
        if node.role is not Role.VALIDATOR or job.contracts_version == 1 or price.any_budget:
            return None
        if self.notice.work is None:
            return None
        return why_overexposed(self.asks, price, job.currency, self.floors)

    def why_underpaid(self, node: NodeState) -> str | None:
        asks = self.asks
        position, price, money = self.position(node), self.price(node), self.job.currency.format
        round = "window" if self.notice.service else "round"
        # A standby may have to take the job over.
        for each in (position, Position.VALIDATOR) if position is Position.STANDBY else (position,):
            offered, least = asks.offered(each), asks.least(price, each)
            if offered >= least:
                continue
            if not (certain_bps := asks.unmetered_bps(each)):
                return "all of the job's wage is metered, so the validator could pay nothing"
            pay, due = (n * certain_bps // BPS // asks.sharers(each) for n in (offered, least))
            if pay < price.min_wage:
                lowest = money(price.min_wage)
                return f"the job pays {money(pay)} a {round}, below its --min-wage of {lowest}"
            if node.role is not Role.VALIDATOR and self.job.seat_stake > MAX_BOND_RATIO * pay:
                ratio = f"{MAX_BOND_RATIO:,} times"
                return f"the bond is over {ratio} the {round}'s wage of {money(pay)}"
            asked = f"it asks {money(due)} (--price and gas)"
            return f"the job pays {money(pay)} a {round}, and {asked}"
        return None

    @cached_property
    def judges(self) -> list[NodeState]:
        """Those that could sit on the job's panel."""
        job, terms = self.job, self.job.terms
        if terms.panel_pool is None:
            return [self.nodes[address] for address in terms.panel if address in self.nodes]
        parties = job.client, terms.validator, terms.standby
        return panels.volunteers(self.nodes, terms.panel_pool, parties)

    def judging_seconds(self, node: NodeState, margin: float = 1) -> int:
        """The least `judge_timeout` for a validator, were it so many times as slow."""
        gflops = credible_gflops(found.hardware) if (found := listing_of(node)) else CORE_GFLOPS
        terms = self.job.terms
        if service := self.notice.service:
            audits = deadline_for(seconds_for(self.asks.work.validator, gflops / margin))
            return 2 * service.window_seconds + _DRAINING_SECONDS + audits
        # Every pipeline may hide its state at once, and a conviction takes two replays more.
        rounds = self._scheme.rebuilt_rounds(self.notice.audit_rate, terms.rounds) + 2
        replays = terms.pipelines * math.ceil(rounds / _TIMEOUTS_FOR_REPLAYS)
        return judging_deadline(self.asks.work, replays, gflops / margin)

    def _why_short_of_stake(self, node: NodeState) -> str | None:
        job = self.job
        if node.free_stake >= (bond := stake_for(node.role, job)):
            return None
        free, due = map(job.currency.format, (node.free_stake, bond))
        return f"it has {free} of free stake, and the bond is {due}"

    def _why_hurried(self, node: NodeState) -> str | None:
        """Whether a deadline is so short that an honest node could lose its bond by it."""
        terms, floors = self.job.terms, self.floors
        for name in ("challenge_timeout", "round_timeout", *["appeal_window"] * terms.has_panel):
            if (given := getattr(terms, name)) < floors.response_seconds:
                return (
                    f"its {name} is {given:,} s, and with this chain's block time and "
                    f"confirmations an answer can take {floors.response_seconds:,} s"
                )
        if self.job.contracts_version == 1:
            return None
        needs = {"challenge_timeout": floors.answer_seconds}
        if terms.has_panel:
            needs["appeal_window"] = floors.answer_seconds
            needs["hearing_timeout"] = floors.hearing_seconds
        for name, due in needs.items():
            if (given := getattr(terms, name)) < due:
                return f"its {name} is {given:,} s, and a node that restarts needs {due:,} s"
        due = self.judging_seconds(node) if node.role is Role.VALIDATOR else 0
        if terms.judge_timeout < due:
            return f"it gives {terms.judge_timeout:,} s to judge, and its audits need {due:,} s"
        return None

    def _why_cheating_pays(self) -> str | None:
        """Honest nodes would lose their seats to cheats, and their time to rollbacks."""
        job, money = self.job, self.job.currency.format
        if not self._scheme.checkpoints and job.contracts_version == 1:
            return "it audits whole rounds, and version 1 of the contracts cannot roll one back"
        least = self._scheme.least_bond(job.terms.pipeline_wage, self.notice.audit_rate)
        if self.notice.service:
            # Each window has an audit, so a replica that makes up a share of its answers is
            # caught with at least that chance, and saves at most that share of its wage.
            least = job.terms.pipeline_wage
        if job.terms.bond < least:
            return (
                f"its bond is {money(job.terms.bond)}, and below {money(least)} a seat expects to "
                "gain by doing no work"
            )
        return None

    def _why_unsound_service(self) -> str | None:
        terms, service = self.job.terms, self.notice.service
        most = round_interval_for(service.window_seconds) if service else 0
        if terms.round_interval > most:
            return f"it keeps closes {terms.round_interval:,} s apart, and the limit is {most:,} s"
        if service is None:
            return None
        if self.job.contracts_version == 1:
            return "it is a service, and version 1 of the contracts cannot meter one"
        if terms.round_timeout < service.window_seconds:  # for which a seat's stake is paid
            return f"its round_timeout is shorter than its window of {service.window_seconds:,} s"
        if service.replicas > terms.pipelines:
            return f"it wants {service.replicas} replicas, and has room for {terms.pipelines}"
        return None

    def _why_cannot_rebuild(self, listing: Listing) -> str | None:
        """A round that was not drawn can be replayed later only with all its stages together."""
        needed, offered = self.asks.work.whole_memory_bytes, listing.hardware.memory_bytes
        if self._scheme.checkpoints or self.notice.stages == 1 or offered >= needed:
            return None
        return (
            f"auditing whole rounds takes {format_bytes(needed)} of memory for all the stages "
            f"together, and it offers {format_bytes(offered)}"
        )

    def _why_judges_too_small(self, node: NodeState) -> str | None:
        """A panel that cannot replay acquits a convict, and the validator pays for that."""
        own, notice = listing_of(node), self.notice
        if node.role is not Role.VALIDATOR or own is None or self.job.contracts_version == 1:
            return None
        # It convicts only for what it has replayed itself.
        stage_bytes = self.asks.work.whole_memory_bytes // (notice.stages or 1)
        needed = max(notice.memory_bytes, min(stage_bytes, own.hardware.memory_bytes))
        listings = [listing_of(each) for each in self.judges]
        small = sum(each is None or each.hardware.memory_bytes < needed for each in listings)
        drawn, size = self.job.terms.panel_pool, len(listings)
        if small <= (max(1, _UNFIT_JUDGES_SHARE * size) if drawn else max(0, size - 1) // 2):
            return None
        return (
            f"a replay needs {format_bytes(needed)} of memory, which {small} of the {size} "
            "validators that could hear an appeal lack"
        )

    def _why_cannot_compute(self, listing: Listing, *, seated: bool) -> str | None:
        """In the job's arithmetic, and with the bits that its validator gets."""
        if self.notice.portable:
            return None if listing.portable else NOT_PORTABLE
        judge = self.nodes.get(self.job.validator)
        if judge is None or (theirs := listing_of(judge)) is None:
            return None
        pool = self.job.terms.panel_pool
        return why_not_replayable(listing, theirs, self.notice, pool, seated=seated)

    def _pools_of(self, node: NodeState) -> tuple[Digest, ...]:
        version, portable = self.notice.execution_version, self.notice.portable
        return panels.pools_for_jobs(listing_of(node), version, portable=portable)

    def _why_odd_pool(self, node: NodeState, trusted: Collection[Address]) -> str | None:
        """A pool is only a name, so a few friends could volunteer for one of their own."""
        pool, judge = self.job.terms.panel_pool, self.nodes.get(self.job.terms.validator)
        if judge is None or pool not in self._pools_of(judge):
            return "the job's panel is drawn from a pool that is not its validator's"
        if len(self.judges) < DRAWN_PANEL:
            return f"the job's pool has only {len(self.judges)} volunteers for its panel"
        members = [each.address for each in self.judges]
        if pool in self._pools_of(node) or _has_majority(trusted, members):
            return None
        everyone = [each for each in panels.validators(self.nodes) if each.pools]
        if len(members) < _LEAST_POOL_SHARE * len(everyone):
            return (
                f"the job's panel is drawn from {len(members)} of {len(everyone)} volunteers, "
                "whose numeric profile is not its own"
            )
        return None

    @cached_property
    def _can_draw(self) -> bool:
        return panels.can_draw(self.nodes, portable=self.notice.portable)

    @cached_property
    def _why_appeals_fail(self) -> str | None:
        """A panel is no use if a majority would not be paid or would not finish."""
        terms, money = self.job.terms, self.job.currency.format
        able = [each.address for each in self.judges if runs_portable(each)]
        if self.notice.portable and terms.panel and not _has_majority(able, terms.panel):
            return "no majority of the job's panel runs portable arithmetic"
        prices = [self.price(each) for each in self.judges] or [default_price(self.job.currency)]
        ask = median_high(self.asks.ask(price, Position.HEARING) for price in prices)
        dearest_fee = max(terms.pipeline_wage, _FEE_HEADROOM * ask, self.floors.panel_fee)
        if terms.appeal_bond > MAX_PANEL * dearest_fee:
            return f"an appeal is too dear: its bond is {money(terms.appeal_bond)}"
        if terms.appeal_window < MIN_ANSWER_SECONDS:
            return f"the appeal window is too short: less than {MIN_ANSWER_SECONDS} s"
        if self.job.contracts_version == 1:
            return None
        least = median_high(self.asks.least(price, Position.HEARING) for price in prices)
        if terms.panel_fee < least:
            fee = money(terms.panel_fee)
            return f"the panel's fee is {fee}, and its members ask {money(least)}"
        seconds = max(terms.round_timeout, deadline_for(self.hearing_seconds))
        if terms.hearing_timeout < seconds:
            return f"a hearing has {terms.hearing_timeout:,} s, and needs {seconds:,} s"
        return None

    @cached_property
    def hearing_seconds(self) -> float:
        listings = filter(None, map(listing_of, self.judges))
        speeds = [credible_gflops(each.hardware) for each in listings] or [CORE_GFLOPS]
        return median_high(seconds_for(self.asks.work.hearing, gflops) for gflops in speeds)


def _has_majority(trusted: Collection[Address], panel: Collection[Address]) -> bool:
    return 2 * sum(member in trusted for member in panel) > len(panel)
