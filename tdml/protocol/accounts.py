"""The money of a job on version 2 of the contracts, worked out again from its verdicts and rulings.

It takes no amount from the chain but the terms and the asks, so it can be held against what the
contracts paid. The names follow those in the Solidity source.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tdml.core import Record
from tdml.protocol.state import AppealState, AttemptState, EndReason, JobState, Outcome, Rollback
from tdml.protocol.terms import DRAWN_PANEL, Ruling, Verdict
from tdml.wallet import Address

_AGAINST = (Ruling.RESTORED, Ruling.OVERTURNED)


class Accounts(Record, frozen=True):
    payouts: dict[Address, int]
    """From the budget."""
    compensation: dict[Address, int]
    """From bonds."""
    slashed: dict[Address, int]
    refund: int


def author_of(job: JobState, attempt: AttemptState) -> Address:
    """The validator that answers for an attempt."""
    return job.terms.standby if attempt.by_standby and job.terms.standby else job.terms.validator


def recompute_accounts(job: JobState) -> Accounts:
    """For a job that is settled."""
    books = _Books(job)
    steps: list[tuple[int, Callable[[], None]]] = [(job.ended_event, books.end)]
    steps += [(each.over_event, partial(books.finish, each)) for each in job.past_work]
    steps += [(each.resolved_event, partial(books.rule, each)) for each in job.appeals]
    for _, step in sorted(steps, key=lambda each: each[0]):
        step()
    return books.settle()


@dataclass
class _Party:
    bond: int
    earned: int = 0
    damages: int = 0
    """What its bond pays in the client's stead."""
    accused: bool = False
    convicted: bool = False
    defaulted: bool = False

    @property
    def guilty(self) -> bool:
        return self.accused or self.convicted or self.defaulted


class _Books:
    def __init__(self, job: JobState) -> None:
        self._job, self._terms = job, job.terms
        self._validators = [each for each in (job.terms.validator, job.terms.standby) if each]
        self._parties = defaultdict[Address, _Party](lambda: _Party(job.terms.bond))
        for address in self._validators:
            self._parties[address] = _Party(job.terms.validator_bond * (address in job.bonded))
        self._compensation, self._slashed = Counter[Address](), Counter[Address]()
        self._awarded = self._withheld = self._credit = 0
        self._running = True
        self._bills_before: dict[tuple[int, int], int] = {}
        self._spent_before: dict[int, int] = {}
        """By round, before the attempt with which it last advanced."""
        self._audited_bill: int | None = None
        """None unless audits are pending."""
        self._liable: tuple[Address, int] | None = None
        """The validator whose bond pays all beyond a limit, and that limit."""

    def finish(self, attempt: AttemptState) -> None:
        for address in attempt.equivocated:
            self._parties[address].defaulted = True
        if attempt.outcome and attempt.late:
            self._judge(attempt, attempt.outcome)
        elif attempt.outcome:
            self._close(attempt, attempt.outcome)
        else:
            self._drop(attempt)

    def end(self) -> None:
        job, self._running = self._job, False
        if job.end_reason is EndReason.EXPIRED:
            for address in filter(None, (job.validator, job.terms.standby)):
                self._parties[address].earned = 0
        if self._audited_bill is not None:
            self._parties[job.validator].earned = 0
            self._limit_bill(job.validator, self._audited_bill)

    def rule(self, appeal: AppealState) -> None:
        attempt = self._job.attempt(appeal.round, appeal.attempt, appeal.subject)
        if appeal.appellant == self._job.client:
            loser = self._rule_for_client(appeal, attempt) if appeal.won else None
        else:
            loser = self._rule_for_seat(appeal, attempt) if appeal.won and attempt else None
        earners, fee = self._earners(appeal), self._terms.panel_fee
        if loser and earners:
            spare = self._spare_bond(loser)
            if loser in self._validators:
                promised = self._awarded + self._terms.pipeline_wage * self._late_during(appeal)
                party, ahead = self._parties[loser], self._terms.round_cost * self._running
                spare = min(spare, max(0, party.bond + party.earned - promised - ahead))
            fee = min(fee, spare // len(earners))
            self._seize(loser, fee * len(earners))
        self._compensation.update(dict.fromkeys(earners, fee))

    def settle(self) -> Accounts:
        parties = {address: self._parties[address] for address in self._job.settlement_order}
        owed = {a: 0 if p.accused or p.defaulted else p.earned for a, p in parties.items()}
        total, covered, lost = sum(owed.values()), 0, Counter[Address]()
        for address, party in parties.items():
            lost[address] = min(party.damages, party.bond, total - covered)
            covered += lost[address]
        if self._liable:
            address, limit = self._liable
            more = min(max(0, total - covered - limit), parties[address].bond - lost[address])
            lost[address], covered = lost[address] + more, covered + more
        guilty = {address: party.bond for address, party in parties.items() if party.guilty}
        self._slashed.update(dict(lost) | guilty)
        refund, payouts = self._job.budget - (total - covered), Counter[Address]()
        for address, amount in owed.items():
            from_bonds = covered * amount // total if amount else 0
            covered, total = covered - from_bonds, total - amount
            payouts[address] = amount - from_bonds
            self._compensation[address] += from_bonds
        slashed = {a: amount for a, amount in self._slashed.items() if amount or a in guilty}
        return Accounts(dict(+payouts), dict(+self._compensation), slashed, refund)

    @property
    def _spent(self) -> int:
        return self._awarded - self._credit

    def _close(self, attempt: AttemptState, outcome: Outcome) -> None:
        terms, author = self._terms, author_of(self._job, attempt)
        bill = max(0, self._spent - self._withheld)
        self._bills_before[attempt.round, attempt.attempt] = bill
        if outcome.advanced:
            self._spent_before[attempt.round] = self._spent
        if outcome.audited or self._audited_bill is None:
            self._audited_bill = None if outcome.audited else bill
        self._judge(attempt, outcome)
        if outcome.advanced or attempt.commitments or attempt.delivered:
            fees = {author: terms.validator_fee}
            if terms.standby and not attempt.by_standby:
                fees[terms.standby] = terms.standby_fee
            for address, fee in fees.items():
                self._parties[address].earned += fee
                self._awarded += fee
        if outcome.rollback:
            self._roll_back(outcome.rollback, author)

    def _judge(self, attempt: AttemptState, outcome: Outcome) -> None:
        for address, verdict in outcome.verdicts.items():
            party, challenge = self._parties[address], attempt.challenges.get(address)
            party.defaulted |= challenge is not None and challenge.answer is None
            if not party.defaulted:
                wage, paid = self._wage(attempt, address)
                party.earned += paid
                party.accused |= verdict is Verdict.FRAUD
                self._awarded += wage if self._terms.has_panel else paid
                self._withheld += (wage - paid) * self._terms.has_panel

    def _roll_back(self, rollback: Rollback, author: Address) -> None:
        wasted = max(0, self._spent - self._spent_before[rollback.round])
        backers = rollback.seat, author, self._terms.validator
        credit = min(wasted, *map(self._spare_bond, backers))
        self._parties[rollback.seat].damages += credit
        self._credit += credit

    def _drop(self, attempt: AttemptState) -> None:
        job, author, at = self._job, author_of(self._job, attempt), attempt.dropped
        for address, challenge in attempt.challenges.items():
            if at and challenge.answer is None and challenge.deadline < at.timestamp:
                self._parties[address].defaulted = True
        order = [seat.address for seat in attempt.seats] if attempt.late else job.settlement_order
        for address in filter(attempt.seat, order):
            wage, _ = self._wage(attempt, address)
            if not self._parties[address].guilty and wage <= self._spare_bond(author):
                self._seize(author, wage)
                self._compensation[address] += wage

    def _rule_for_client(self, appeal: AppealState, attempt: AttemptState | None) -> Address:
        """Returns the loser."""
        if attempt and appeal.subject and appeal.ruling is Ruling.OVERTURNED:
            party = self._parties[appeal.subject]
            party.earned -= self._wage(attempt, appeal.subject)[1]
            party.convicted = True
            return appeal.subject
        author = author_of(self._job, attempt) if attempt else self._job.validator
        self._parties[author].defaulted = True
        self._limit_bill(author, self._bills_before.get((appeal.round, appeal.attempt), 0))
        if attempt is None and self._terms.standby:
            self._parties[self._terms.standby].earned = 0
        return author

    def _rule_for_seat(self, appeal: AppealState, attempt: AttemptState) -> Address:
        """Returns the loser."""
        party, author = self._parties[appeal.appellant], author_of(self._job, attempt)
        wage, paid = self._wage(attempt, appeal.appellant)
        party.earned += wage - paid
        self._parties[author].damages += wage - paid
        if attempt.outcome and attempt.outcome.verdicts[appeal.appellant] is Verdict.FRAUD:
            self._parties[author].defaulted |= appeal.ruling is not Ruling.DISMISSED
            party.accused = False
            if not party.guilty:
                self._parties[author].damages += party.damages
                party.damages = 0
        return author

    def _late_during(self, appeal: AppealState) -> int:
        """The pipelines that were late as it was ruled on."""
        ruled = appeal.resolved_event
        return sum(each.late_event < ruled < each.over_event for each in self._job.late_history)

    def _earners(self, appeal: AppealState) -> list[Address]:
        """Those on the side that won, or all who voted if none did."""
        side = _AGAINST if appeal.ruling in _AGAINST else (appeal.ruling,)
        winners = [member for member, vote in appeal.votes.items() if vote in side]
        size = DRAWN_PANEL if self._terms.panel_pool else len(appeal.panel)
        return winners if 2 * len(winners) > size else list(appeal.votes)

    def _wage(self, attempt: AttemptState, address: Address) -> tuple[int, int]:
        """What a seat's work was worth, and the part of that which its verdict pays."""
        seat = attempt.seat(address)
        wage = self._job.wage(attempt, seat) if seat and attempt.has_committed(address) else 0
        verdict = attempt.outcome.verdicts[address] if attempt.outcome else Verdict.ABSENT
        return wage, wage * verdict.paid

    def _spare_bond(self, address: Address) -> int:
        party = self._parties[address]
        return max(0, party.bond - (self._credit if address in self._validators else party.damages))

    def _seize(self, address: Address, amount: int) -> None:
        self._parties[address].bond -= amount
        self._slashed[address] += amount

    def _limit_bill(self, validator: Address, limit: int) -> None:
        if self._liable is None or limit < self._liable[1]:
            self._liable = validator, limit
