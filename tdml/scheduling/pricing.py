"""From wages and a few choices to a job's full terms."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from tdml.core import JobError
from tdml.core.units import ETHER, Currency
from tdml.core.versions import AuditName
from tdml.proof.schemes import scheme_named
from tdml.protocol.terms import BPS, DRAWN_PANEL, MAX_PANEL, MAX_TIMEOUT_SECONDS, MAX_WEI, Terms
from tdml.scheduling.floors import NO_FLOORS, Floors

VALIDATOR_BPS, STANDBY_BPS = 1_000, 200
"""Their parts of what a round costs, where a budget is divided."""
SERVER_BPS = 500
"""The server's part of its pipeline's wage, likewise."""
COMPUTING_SERVER_BPS = 2_000
"""The same in gradient mode, where it holds weights and runs the optimizer."""
APPEALS_BPS = 500
"""The part of a divided budget that is kept for panel fees."""
MAX_ATTEMPTS = 5
METERED_BPS = 9_000
"""The part of a replica's wage that is for the rows it answers. The rest is for standing by."""
_BOND_WAGES = 10
_LOWEST_PRICED_RATE = 0.01


@dataclass(frozen=True)
class Wages:
    """The most that a round pays, by `Position`. A hearing's is for one vote."""

    trainers: int = 0
    server: int = 0
    validator: int = 0
    standby: int = 0
    hearing: int = 0


def draft_terms(
    *,
    pipelines: int,
    round_timeout: int,
    hire_timeout: int,
    appeal_window: int,
    hearing_timeout: int = 0,
    judge_timeout: int = 0,
    floors: Floors = NO_FLOORS,
    **given: Any,
) -> Terms:
    """Terms with all their deadlines, and no money yet. `given` go in as they are."""
    round_timeout = max(round_timeout, floors.timeout)
    challenge_timeout = max(10, round_timeout, floors.answer_seconds)
    # At worst the validator waits for an upload, two openings and a challenge, and replays all.
    waits = max(60, (4 + pipelines) * round_timeout, 4 * challenge_timeout)
    judge_timeout = min(max(judge_timeout, waits), MAX_TIMEOUT_SECONDS)
    money = "bond validator_bond validator_fee pipeline_wage server_share_bps panel_fee appeal_bond"
    given |= dict.fromkeys(money.split(), 0)
    return Terms(
        **given,
        pipelines=pipelines,
        max_attempts=MAX_ATTEMPTS,
        hire_timeout=max(hire_timeout, floors.timeout, floors.hiring_seconds),
        round_timeout=round_timeout,
        judge_timeout=judge_timeout,
        challenge_timeout=challenge_timeout,
        appeal_window=max(appeal_window, floors.timeout, floors.answer_seconds),
        hearing_timeout=max(hearing_timeout, judge_timeout, floors.hearing_seconds),
    )


def default_bond(
    terms: Terms, audit: AuditName | None, audit_rate: float, contracts_version: int
) -> int:
    """A round's wage never outweighs the bond times the chance of being caught.

    It also pays for a rollback, and for the attempt that found the forgery.
    """
    chance = Fraction(str(audit_rate or _LOWEST_PRICED_RATE))
    undone = scheme_named(audit).rollback_rounds(audit_rate, terms.rounds)
    rollback = (undone + 1) * terms.round_cost if contracts_version > 1 else 0
    return math.ceil(terms.pipeline_wage / chance) + rollback


class Words(NamedTuple):
    """What the client's errors call things."""

    job: str = "job"
    round: str = "round"
    pipeline: str = "pipeline"
    for_a_smaller_bond: str = "Raise audit_rate, or give a smaller bond."


@dataclass(frozen=True, kw_only=True)
class Pricing:
    """Puts money in a draft."""

    words: ClassVar[Words] = Words()
    draft: Terms
    budget: int
    audit_rate: float
    bond: int | None
    audit: AuditName | None = None
    retries: int = 1
    """The rounds that the budget should be able to pay for again."""
    contracts_version: int = 1
    currency: Currency = ETHER
    floors: Floors = NO_FLOORS
    budget_has_unit: bool = False
    """Whether the client wrote one. An error says what a bare number means only if not."""

    def paying(self, wages: Wages) -> Terms:
        """With the least bond that its validator can have. The budget may be too small for it."""
        # One basis point more, since the server's share is rounded up to a whole one.
        wage = max(1, -(-(wages.trainers + wages.server) * BPS // (BPS - 1)))
        share_bps = -(-wages.server * BPS // wage)
        return self._terms(wage, share_bps, wages)

    def dividing(self) -> Terms:
        """The whole budget in fixed shares, for nodes that list no price."""
        draft, for_appeals = self.draft, self.budget * APPEALS_BPS // BPS
        round_cost = (self.budget - for_appeals) // (draft.rounds + self.retries)
        fee = round_cost * VALIDATOR_BPS // BPS
        standby_fee = round_cost * STANDBY_BPS // BPS if draft.standby else 0
        wage = (round_cost - fee - standby_fee) // draft.pipelines
        self.check_divisible(wage)
        panel_fee = min(wage, for_appeals // (2 * MAX_PANEL))
        share_bps = COMPUTING_SERVER_BPS if draft.servers_commit else SERVER_BPS
        return self._terms(wage, share_bps, Wages(0, 0, fee, standby_fee, panel_fee))

    def check_divisible(self, pipeline_wage: int) -> None:
        if pipeline_wage >= (BPS if self.currency is ETHER else 1):
            return
        ether = self.currency is ETHER
        unit = "wei" if ether else "the token's smallest unit"
        advice = "Write" if self.budget_has_unit else f"A bare number is {unit}: write"
        raise JobError(
            f"A budget of {self.currency.format(self.budget)} is too small to divide over "
            f"{self.draft.rounds} {self.words.round}s and "
            f"{self.draft.pipelines} {self.words.pipeline}s. "
            f'{advice}, say, budget="1 {self.currency.symbol}".'
        )

    def needed(self, terms: Terms, retries: int) -> int:
        """The budget for those terms. In version 1 it also pays the panel, for two hearings."""
        hearings = 2 * len(terms.panel) * terms.panel_fee * (self.contracts_version == 1)
        return (terms.rounds + retries) * terms.round_cost + (hearings if retries else 0)

    def with_room(self, terms: Terms, spare_stake: int) -> Terms:
        """A version 2 job spends no more than its validator's bond. Where the validator can spare
        it, that is raised to pay for every round twice, as the deepest rollback would."""
        if self.contracts_version == 1:
            return terms
        room = min(self._awardable(terms, terms.rounds), spare_stake, MAX_WEI)
        return replace(terms, validator_bond=max(terms.validator_bond, room))

    def _terms(self, pipeline_wage: int, server_share_bps: int, fees: Wages) -> Terms:
        draft = self.draft
        least = self.floors.panel_fee if draft.panel_pool else 0
        panel_fee = max(fees.hearing, least) if draft.has_panel else 0
        terms = replace(
            draft,
            pipeline_wage=pipeline_wage,
            server_share_bps=server_share_bps,
            validator_fee=fees.validator,
            standby_fee=fees.standby,
            panel_fee=panel_fee,
            appeal_bond=panel_fee * (DRAWN_PANEL if draft.panel_pool else len(draft.panel)),
        )
        bond = self._default_bond(terms) if self.bond is None else self.bond
        covered = terms.rounds * terms.validator_fee
        if self.contracts_version > 1:
            covered = self._awardable(terms, self._rollback_rounds)
        return replace(terms, bond=bond, validator_bond=max(bond, covered))

    def _default_bond(self, terms: Terms) -> int:
        return default_bond(terms, self.audit, self.audit_rate, self.contracts_version)

    def _awardable(self, terms: Terms, undone: int) -> int:
        """With the retries and one rollback. Beyond the budget, only a forger's bond pays."""
        wanted = terms.rounds + self.retries + undone + 1
        backed = max(self.budget, terms.min_budget) + (self._rollback_rounds + 1) * terms.round_cost
        return min(wanted * terms.round_cost, backed)

    @property
    def _rollback_rounds(self) -> int:
        return scheme_named(self.audit).rollback_rounds(self.audit_rate, self.draft.rounds)


class ServicePricing(Pricing):
    """No window is ever run again or undone."""

    words = Words("service", "window", "replica", "Give a smaller bond, or leave it out.")

    def with_room(self, terms: Terms, spare_stake: int) -> Terms:
        return terms

    def _default_bond(self, terms: Terms) -> int:
        """One wage makes lying a loss, as `Admission` says. A conviction also costs a window."""
        return _BOND_WAGES * terms.pipeline_wage + terms.round_cost

    @property
    def _rollback_rounds(self) -> int:
        return 0
