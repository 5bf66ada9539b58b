"""A job's terms under one choice of judges, by the rules that the nodes will apply to it."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property

from msgspec.structs import replace

from tdml.core import JobError
from tdml.modes import mode_of
from tdml.protocol.metadata import Workloads, listing_of
from tdml.protocol.state import JobState, JobStatus, NodeState, Stamp
from tdml.protocol.terms import LATE_SHARE_BPS, MAX_TRAINERS, MAX_WEI, Role, Terms
from tdml.scheduling import timing
from tdml.scheduling.admission import Admission, stake_for_seat, why_too_risky
from tdml.scheduling.asks import Position, default_price
from tdml.scheduling.disk import why_disk_too_small
from tdml.scheduling.pricing import METERED_BPS, Pricing, ServicePricing, draft_terms
from tdml.serving.windows import round_interval_for
from tdml_client import deadlines
from tdml_client.advice import advice_for
from tdml_client.judges import Judges
from tdml_client.posting_records import Conditions, Posting, Request
from tdml_client.preparation import Prepared
from tdml_client.wages import WageSetting

_SEATS = {Position.SERVER: Role.SERVER, Position.TRAINERS: Role.TRAINER}
_LEAST_SERVICE_TIMEOUT = 60


class Draft:
    _pricing = Pricing

    def __init__(
        self,
        request: Request,
        prepared: Prepared,
        work: Workloads,
        judges: Judges,
        conditions: Conditions,
    ) -> None:
        self._request, self._prepared, self._judges = request, prepared, judges
        self._conditions, self._work = conditions, work
        self._notice = replace(prepared.notice, work=work, gas_price=conditions.gas_price)
        self._mode = mode = mode_of(prepared.spec)
        self._word, self._advice = self._pricing.words.job, advice_for(prepared)
        pipelines = service.replicas if (service := prepared.notice.service) else prepared.pipelines
        trainers = mode.placement.replicas(pipelines) * (prepared.notice.stages or 1)
        self._seats = {Position.SERVER: pipelines, Position.TRAINERS: trainers}
        # Nodes that run only version 1 list no price, and would not read a notice with work.
        self._priced = prepared.spec.execution_version > 1
        named = map(conditions.nodes.get, filter(None, (judges.validator, judges.standby)))
        self._holders = [node for node in named if node]

    def posting(self) -> Posting:
        fit = {position: self._fit(role) for position, role in _SEATS.items()}
        terms = self._terms(fit)
        admission = self._admission(terms)
        willing = {position: self._willing(admission, nodes) for position, nodes in fit.items()}
        if willing != fit:
            admission = self._admission(terms := self._terms(willing))
        self._check_holders(admission)
        takers = {position: self._paid(admission, nodes) for position, nodes in willing.items()}
        hired = {position: nodes[: self._seats[position]] for position, nodes in takers.items()}
        staffed = all(len(hired[position]) == seats for position, seats in self._seats.items())
        return Posting(
            terms=terms,
            notice=self._notice if self._priced else self._prepared.notice,
            budget=self._request.budget,
            work=self._work,
            costs=self._costs(admission, hired),
            times=self._times(hired[Position.TRAINERS], measured=True),
            takers={_SEATS[position]: len(nodes) for position, nodes in takers.items()},
            computing=[*self._holders, *takers[Position.TRAINERS]],
            staffed=staffed,
            backed=all(n.free_stake >= terms.validator_bond for n in self._holders),
            shut_out=self._shut_out(admission, hired),
        )

    def _shut_out(
        self, admission: Admission, hired: Mapping[Position, list[NodeState]]
    ) -> str | None:
        for position, role in _SEATS.items():
            found, due = len(hired[position]), self._seats[position]
            if found < due and (cause := admission.why_shut_out(role)):
                return f"The job needs {due} {role}(s), and can hire {found}. {cause}"
        return None

    def _terms(self, sellers: Mapping[Position, list[NodeState]]) -> Terms:
        request, conditions = self._request, self._conditions
        draft = self._with_deadlines(sellers[Position.TRAINERS])
        if risk := why_too_risky(draft, conditions.contracts_version):
            raise JobError(f"No node would take the {self._word}: {risk}. {self._advice.timeouts}")
        pricing = self._pricing(
            draft=draft,
            budget=request.budget,
            audit=self._notice.audit,
            audit_rate=request.audit_rate,
            bond=request.bond,
            retries=self._mode.retries,
            contracts_version=conditions.contracts_version,
            currency=conditions.currency,
            floors=conditions.floors,
            budget_has_unit=request.budget_has_unit,
        )
        free_stake = min((node.free_stake for node in self._holders), default=MAX_WEI)
        if not self._priced:
            return self._divided(pricing, free_stake // 2)
        admission = self._admission(draft)
        everyone = {**sellers, Position.HEARING: admission.judges}
        everyone |= {Position.VALIDATOR: self._holders[:1], Position.STANDBY: self._holders[1:]}
        usual = [default_price(conditions.currency)]
        prices = {
            key: list(map(admission.price, nodes)) or usual for key, nodes in everyone.items()
        }

        def affordable(terms: Terms) -> bool:
            stake = stake_for_seat(terms, conditions.contracts_version)
            backed = terms.validator_bond <= free_stake and not self._overexposes(terms)
            return backed and all(
                sum(node.free_stake >= stake for node in nodes) >= min(self._seats[key], len(nodes))
                for key, nodes in sellers.items()
            )

        setting = WageSetting(pricing, self._notice, prices, self._seats, free_stake // 2)
        return setting.terms(affordable)

    def _divided(self, pricing: Pricing, spare_stake: int) -> Terms:
        """The whole budget or, if the validator would not stand behind so much, a part of it."""
        part, budget = pricing, pricing.budget
        while budget and self._overexposes(dataclasses.replace(part, budget=budget).dividing()):
            budget //= 2
        if budget < pricing.budget:  # with room for the price of gas to fall
            part = dataclasses.replace(pricing, budget=budget // 2)
        return pricing.with_room(part.dividing(), spare_stake)

    def _overexposes(self, terms: Terms) -> bool:
        return any(map(self._admission(terms).why_overexposed, self._holders))

    def _with_deadlines(self, trainers: list[NodeState]) -> Terms:
        request, spec, bare = self._request, self._prepared.spec, self._bare_terms
        times = self._times(trainers, measured=False)
        seconds = request.round_timeout or deadlines.default_round_timeout(times, bare.pipelines)
        window = deadlines.default_appeal_window(
            times, bare.rounds, bare.pipelines, dev=self._conditions.dev
        )
        admission = self._admission(bare)
        audits = [admission.judging_seconds(each, deadlines.MARGIN) for each in self._holders]
        return self._draft(
            seconds,
            self._hire_timeout(deadlines.default_hire_timeout(seconds, spec.probe_rounds)),
            request.appeal_window or window,
            deadlines.hearing_timeout(max(times.hearing, admission.hearing_seconds)),
            max(audits, default=0) if self._conditions.contracts_version > 1 else 0,
        )

    def _hire_timeout(self, probing_seconds: int) -> float:
        on_chain = self._conditions.floors.hiring_seconds
        return self._request.hire_timeout or probing_seconds + on_chain

    @cached_property
    def _bare_terms(self) -> Terms:
        return self._draft(1, 1, 1, 1, 1)

    def _draft(self, round: float, hire: float, appeal: float, hearing: int, judge: int) -> Terms:
        prepared, judges, placement = self._prepared, self._judges, self._mode.placement
        return draft_terms(
            validator=judges.validator,
            standby=judges.standby,
            panel=judges.panel,
            panel_pool=judges.pool,
            allow=self._request.allow,
            spec=prepared.spec_digest,
            model=prepared.model_digest,
            rounds=prepared.spec.recipe.rounds,
            pipelines=prepared.pipelines,
            quorum=self._request.quorum,
            late_share_bps=LATE_SHARE_BPS if self._request.quorum else 0,
            max_trainers=placement.trainers_due(prepared.notice.stages, 0) or MAX_TRAINERS,
            servers_commit=placement.servers_compute,
            round_timeout=math.ceil(round),
            hire_timeout=math.ceil(hire),
            appeal_window=math.ceil(appeal),
            hearing_timeout=hearing,
            judge_timeout=judge,
            floors=self._conditions.floors,
        )

    def _admission(self, terms: Terms) -> Admission:
        conditions = self._conditions
        job = JobState(
            *(0, conditions.client, terms, b"", self._request.budget, 0, JobStatus.POSTED, 0),
            *(terms.model, Stamp(0, 0, ""), ()),
            contracts_version=conditions.contracts_version,
            currency=conditions.currency,
        )
        return Admission(job, self._notice, conditions.nodes, conditions.floors)

    def _fit(self, role: Role) -> list[NodeState]:
        """Raises if their disks alone keep the nodes from filling even one pipeline."""
        admission = self._admission(self._bare_terms)
        reasons = [
            (node, why_disk_too_small(role, listing, self._notice))
            for node in self._conditions.nodes.values()
            if node.role is role and node.stake and (listing := listing_of(node))
            if admission.why_unfit(node, replace(listing, disk_bytes=None)) is None
        ]
        fit = [node for node, reason in reasons if not reason]
        if not self._suffice(role, fit) and self._suffice(role, [node for node, _ in reasons]):
            node, reason = next(each for each in reasons if each[1])
            raise JobError(
                f"Too few {role}s have the disk for the {self._word}: {len(fit)} of "
                f"{len(reasons)}. As for {node.address}, {reason}. "
                f"{self._advice.less_disk(role)} Nothing was paid."
            )
        return fit

    def _suffice(self, role: Role, nodes: list[NodeState]) -> bool:
        """For one pipeline."""
        if role is Role.SERVER:
            return bool(nodes)
        if self._notice.stages:
            return len(nodes) >= self._notice.stages
        offered = sum(each.hardware.memory_bytes for each in map(listing_of, nodes) if each)
        return bool(nodes) and offered >= self._work.whole_memory_bytes

    def _unless_all_refuse(
        self, nodes: list[NodeState], reasons: list[str | None]
    ) -> list[NodeState]:
        if nodes and (reason := reasons[0]) and all(reasons):
            raise JobError(
                f"No {nodes[0].role} would take the {self._word}. As for {nodes[0].address}, "
                f"{reason}.{self._advice.way_out(reason)} Nothing was paid."
            )
        return [node for node, reason in zip(nodes, reasons, strict=True) if not reason]

    def _willing(self, admission: Admission, nodes: list[NodeState]) -> list[NodeState]:
        return self._unless_all_refuse(nodes, [_why_distrusted(admission, each) for each in nodes])

    def _paid(self, admission: Admission, nodes: list[NodeState]) -> list[NodeState]:
        paid = self._unless_all_refuse(nodes, list(map(admission.why_underpaid, nodes)))
        return sorted(paid, key=admission.ask)

    def _check_holders(self, admission: Admission) -> None:
        for node in self._holders:
            unfit = admission.why_unfit(node, listing) if (listing := listing_of(node)) else None
            pay = admission.why_underpaid(node) or admission.why_overexposed(node)
            if reason := unfit or _why_distrusted(admission, node) or pay:
                raise JobError(
                    f"The {admission.position(node)} {node.address} would not take the "
                    f"{self._word}: {reason}.{self._advice.way_out(reason)} Nothing was paid."
                )

    def _costs(
        self, admission: Admission, hired: Mapping[Position, list[NodeState]]
    ) -> dict[Position, int]:
        asks, terms = admission.asks, admission.job.terms
        costs = {each: asks.offered(each) for each in (Position.VALIDATOR, Position.STANDBY)}
        paid_its_ask = self._priced and self._conditions.contracts_version > 1
        for position, seats in self._seats.items():
            offered = asks.offered(position)
            usual = min(offered, asks.ask(default_price(self._conditions.currency), position))
            found = [*map(admission.ask, hired[position]), *[usual] * seats][:seats]
            costs[position] = (sum(found) if paid_its_ask else offered * seats) // asks.sharers(
                position
            )
        return {position: terms.rounds * cost for position, cost in costs.items()}

    def _times(self, trainers: list[NodeState], *, measured: bool) -> deadlines.Times:
        """A round waits for its slowest trainer. A deadline believes no record of high speed."""

        def gflops(node: NodeState) -> float:
            listing, pace = listing_of(node), self._conditions.paces.get(node.address)
            declared = timing.credible_gflops(listing.hardware) if listing else timing.CORE_GFLOPS
            if listing and self._notice.portable:  # which one rank runs alone
                declared /= listing.ranks
            if pace is None:
                return declared
            shown = timing.CORE_GFLOPS / 2 ** min(pace, 3)
            return shown if measured else min(shown, declared)

        slowest = (
            min(map(gflops, nodes), default=timing.CORE_GFLOPS)
            for nodes in (trainers, self._holders)
        )
        return deadlines.Times.of(self._work, self._bare_terms, *slowest)


class ServiceDraft(Draft):
    _pricing = ServicePricing

    def _with_deadlines(self, trainers: list[NodeState]) -> Terms:
        """A window is sealed as it opens, so it runs within the time for judging."""
        request, times = self._request, self._times(trainers, measured=False)
        admission, service = self._admission(self._bare_terms), self._notice.service
        hearing = max(times.hearing, admission.hearing_seconds)
        judging = (admission.judging_seconds(each, deadlines.MARGIN) for each in self._holders)
        return self._draft(
            max(_LEAST_SERVICE_TIMEOUT, service.window_seconds if service else 0),
            self._hire_timeout(deadlines.service_hire_timeout(times)),
            request.appeal_window or deadlines.appeal_window_for(hearing, dev=self._conditions.dev),
            deadlines.hearing_timeout(hearing),
            max(judging, default=0),
        )

    def _draft(self, round: float, hire: float, appeal: float, hearing: int, judge: int) -> Terms:
        usual = super()._draft(round, hire, appeal, hearing, judge)
        service = self._notice.service
        interval = round_interval_for(service.window_seconds) if service else 0
        return replace(usual, servers_commit=True, metered_bps=METERED_BPS, round_interval=interval)


def _why_distrusted(admission: Admission, node: NodeState) -> str | None:
    if (listing := listing_of(node)) is None:
        return None
    return admission.why_too_risky(node, listing.trusted_panel, listing.any_panel)
