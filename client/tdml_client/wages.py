"""The wages that a job offers: enough for the nodes that it needs, and within its budget."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import median_high

from tdml.core import JobError
from tdml.core.units import ETHER
from tdml.protocol.metadata import Notice, Price
from tdml.protocol.terms import MAX_WEI, Terms
from tdml.scheduling.asks import MAX_BOND_RATIO, Asks, Position
from tdml.scheduling.pricing import Pricing, Wages

_HEADROOM = 2
"""A seat is paid its ask, so room for dearer nodes costs nothing unless they are needed."""
_DEAREST_SPARE = 10
"""One dear listing must not raise everybody's bond."""
_MAX_PASSES, _OVERSHOOT = 100, 10**6
_STEPS = 2**62

Ask = Callable[[Asks, Price, Position], int]


class BudgetError(JobError):
    """The budget is less than the nodes ask."""


def rounded_up(budget: int) -> int:
    """To three digits, and with a margin: a larger budget raises bonds, and so asks, a little."""
    budget += budget // 500
    unit: int = 10 ** max(0, len(str(budget)) - 3)
    return -(-budget // unit) * unit


@dataclass(frozen=True)
class WageSetting:
    pricing: Pricing
    notice: Notice
    prices: Mapping[Position, Sequence[Price]]
    """Of the nodes that could take each position. None is empty."""
    seats: Mapping[Position, int]
    spare_stake: int
    """The validator's."""

    def terms(self, affordable: Callable[[Terms], bool]) -> Terms:
        """The most generous that the budget pays for, and whose bonds the nodes can afford."""
        pricing, words = self.pricing, self.pricing.words
        tight, stable = self._settle(1, spares=False)
        levels = [(_HEADROOM, True), (_HEADROOM, False)] if pricing.contracts_version > 1 else []
        for headroom, spares in levels if stable else ():
            wages, holds = self._settle(headroom, spares=spares)
            terms = self._paying(wages)
            if holds and self._fits(terms, pricing.retries) and affordable(terms):
                return terms
        floor = self._wages(self._paying(tight), Asks.least, 1, spares=False)
        for retries in (pricing.retries, 0):
            if self._fits(self._paying(floor), retries) and (stable or floor != tight):
                return self._come_down(floor, tight, retries)
        if not stable:
            raise JobError(
                f"No node would take the {words.job}: its bond would be over {MAX_BOND_RATIO:,} "
                f"times a seat's wage for a {words.round}, or locked for too long. "
                f"{words.for_a_smaller_bond} Nothing was paid."
            )
        money, least = pricing.currency.format, self._paying(floor)
        tiny = pricing.currency is ETHER and pricing.budget < 10**9 < least.min_budget
        bare = " A bare number is wei." if tiny and not pricing.budget_has_unit else ""
        asked, safe = (rounded_up(pricing.needed(least, n)) for n in (0, pricing.retries))
        retry = f", or {money(safe)} to leave room for a retry" * bool(pricing.retries)
        raise BudgetError(
            f"The budget is {money(pricing.budget)}, and the nodes ask {money(asked)} for the "
            f"{words.job}.{bare} Give at least that{retry}. What is not spent is refunded. "
            "Nothing was paid."
        )

    def _settle(self, headroom: int, *, spares: bool) -> tuple[Wages, bool]:
        """Bonds follow from wages, and asks count bonds. Also whether the two came to rest."""
        wages = Wages()
        for _ in range(_MAX_PASSES):
            asked = astuple(self._wages(self._paying(wages), Asks.ask, headroom, spares=spares))
            if all(ask <= wage for ask, wage in zip(asked, astuple(wages), strict=True)):
                return wages, True
            wages = Wages(*(min(ask + ask // _OVERSHOOT, MAX_WEI) for ask in asked))
        return wages, False

    def _wages(self, terms: Terms, ask: Ask, headroom: int, *, spares: bool) -> Wages:
        asks = Asks.of(terms, self.notice)

        def of(position: Position, payer: Position | None = None) -> list[int]:
            return sorted(ask(asks, price, position) for price in self.prices[payer or position])

        def for_seats(position: Position) -> int:
            found, wanted = of(position), self.seats[position]
            last = found[:wanted][-1]
            spare = min(found[: 2 * wanted + 2][-1], _DEAREST_SPARE * last)
            return headroom * (spare if spares else last)

        # A standby that takes over is paid the validator's fee.
        taking_over = of(Position.VALIDATOR, Position.STANDBY) if terms.standby else []
        return Wages(
            trainers=for_seats(Position.TRAINERS),
            server=for_seats(Position.SERVER),
            validator=max(of(Position.VALIDATOR) + taking_over),
            standby=max(of(Position.STANDBY)) if terms.standby else 0,
            hearing=_HEADROOM * median_high(of(Position.HEARING)) if terms.has_panel else 0,
        )

    def _come_down(self, floor: Wages, asked: Wages, retries: int) -> Terms:
        """As near to what is asked as the budget allows."""

        def at(step: int) -> Terms:
            pairs = zip(astuple(floor), astuple(asked), strict=True)
            return self._paying(Wages(*(a + max(0, b - a) * step // _STEPS for a, b in pairs)))

        if self._fits(at(_STEPS), retries):
            return at(_STEPS)
        over = bisect_right(range(_STEPS), False, key=lambda n: not self._fits(at(n), retries))
        self.pricing.check_divisible((terms := at(over - 1)).pipeline_wage)
        return terms

    def _paying(self, wages: Wages) -> Terms:
        return self.pricing.with_room(self.pricing.paying(wages), self.spare_stake)

    def _fits(self, terms: Terms, retries: int) -> bool:
        return self.pricing.needed(terms, retries) <= self.pricing.budget
