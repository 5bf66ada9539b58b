"""What a node asks for a job: its price for the work, its gas, and the use of its stake.

An ask follows from the node's listing and the posted job alone. The client, the hirer and the
other applicants can therefore all work it out.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from tdml.core.units import ETHER, Currency
from tdml.protocol.metadata import Notice, Price, Workload, Workloads
from tdml.protocol.terms import BPS, MAX_WEI, Terms

PETA, WEI_PER_ETHER = 10**15, 10**18
FLOPS_PER_BYTE, FLOPS_PER_CALL = 10_000, 250_000
"""What a byte that is moved, and a call of an operator, cost as much as."""
TOKENS_PER_ETHER = 1000
"""For the default price in a token, and for gas where the money is play money."""
INTEREST_PERCENT = 10
"""A year, on locked stake."""
MAX_BOND_RATIO = 10_000
"""No node locks more than so many times what it earns in a round."""
MAX_MARKUP, _STAKE_MARKUP = 100, 4
"""A validator stands behind no more than so many times the asks for work, and for stake."""
_YEAR_SECONDS = 365 * 24 * 3600
USUAL_GAS_PRICE, _USUAL_GAS = 10**9, 500_000


class Position(StrEnum):
    """What a node is paid for. Each names its field of `Workloads`."""

    TRAINERS = "trainers"
    SERVER = "server"
    VALIDATOR = "validator"
    STANDBY = "standby"
    HEARING = "hearing"


_SEATED = (Position.TRAINERS, Position.SERVER)


def _everywhere(work: Workload) -> Workloads:
    fields: dict[str, Any] = dict.fromkeys(("setup", *map(str, Position)), work)
    return Workloads(**fields, whole_memory_bytes=0)


NO_WORK, _USUAL_WORK = _everywhere(Workload()), _everywhere(Workload(flops=10**12))


def default_price(currency: Currency) -> Price:
    """A thousandth of an ether for a petaFLOP, or one whole token."""
    per_ether = WEI_PER_ETHER if currency is ETHER else TOKENS_PER_ETHER * 10**currency.decimals
    return Price(per_ether // TOKENS_PER_ETHER, per_ether)


@dataclass(frozen=True)
class Asks:
    """For one job. Each is for a round, or for one vote, and a trainer's is for a whole share."""

    terms: Terms
    stages: int
    work: Workloads
    gas_price: int

    @classmethod
    def of(cls, terms: Terms, notice: Notice) -> "Asks":
        """What a notice leaves out counts as nothing."""
        stages = terms.max_trainers if notice.servers_compute(terms) else notice.stages or 1
        return cls(terms, stages, notice.work or NO_WORK, notice.gas_price or 0)

    def ask(self, price: Price, position: Position) -> int:
        amount = self.cost(price, position) + self._for_stake(position)
        return self._with_metered(max(amount, self._minimum(price, position)), position)

    def least(self, price: Price, position: Position) -> int:
        """What the node comes down to."""
        if price.any_budget:
            return self._with_metered(self._minimum(price, position), position)
        return self.ask(price, position)

    def highest(self, price: Price, position: Position) -> int:
        """The most that is in proportion to the work and the bond."""
        for_work = max(self.cost(price, position), self._minimum(price, position))
        return MAX_MARKUP * for_work + _STAKE_MARKUP * self._for_stake(position)

    def unmetered_bps(self, position: Position) -> int:
        """The part of the pay that is certain. The validator can report any usage."""
        return BPS - self.terms.metered_bps * (position in _SEATED)

    def offered(self, position: Position) -> int:
        terms = self.terms
        return {
            Position.TRAINERS: terms.pipeline_wage - terms.server_wage,
            Position.SERVER: terms.server_wage,
            Position.VALIDATOR: terms.validator_fee,
            Position.STANDBY: terms.standby_fee,
            Position.HEARING: terms.panel_fee,
        }[position]

    def cost(self, price: Price, position: Position) -> int:
        """The part of an ask in which nodes differ: work and gas."""
        flops = _as_flops(getattr(self.work, position))
        if position is Position.TRAINERS:
            flops += _as_flops(self.work.setup) // self.terms.rounds
        gas_wei = self._gas(position) * self.gas_price
        total = flops * price.per_petaflop * (WEI_PER_ETHER // PETA) + gas_wei * price.per_ether
        return min(-(-total // WEI_PER_ETHER), MAX_WEI + 1)

    def sharers(self, position: Position) -> int:
        """How many seats divide that pay among them."""
        return self.stages if position is Position.TRAINERS else 1

    def _with_metered(self, amount: int, position: Position) -> int:
        """The pay whose unmetered part is that amount."""
        if not (certain_bps := self.unmetered_bps(position)):
            return MAX_WEI + 1
        return min(-(-amount * BPS // certain_bps), MAX_WEI + 1)

    def _minimum(self, price: Price, position: Position) -> int:
        return 0 if position is Position.HEARING else price.min_wage * self.sharers(position)

    def _gas(self, position: Position) -> int:
        """What is spent once in a job is spread over its rounds."""
        stages, pipelines = self.stages, self.terms.pipelines
        seats = pipelines * (1 + stages)
        hiring = 220_000 * pipelines + 50_000 * seats
        once, each_round = {
            Position.TRAINERS: (160_000 * stages, 0),
            Position.SERVER: (280_000 + 200_000 * stages, 70_000 + 45_000 * stages),
            Position.VALIDATOR: (400_000 + hiring, 200_000 + 30_000 * seats),
            Position.STANDBY: (250_000, 0),
            Position.HEARING: (0, 450_000),
        }[position]
        return each_round + once // self.terms.rounds

    def _for_stake(self, position: Position) -> int:
        terms = self.terms
        if position is Position.HEARING:
            return 0
        seated = position in _SEATED
        stake = terms.bond + terms.appeal_bond if seated else terms.validator_bond
        seconds = terms.round_timeout + terms.has_panel * terms.appeal_window // terms.rounds
        interest = stake * seconds * INTEREST_PERCENT // (100 * _YEAR_SECONDS)
        # A validator's bond stands for all the rounds, and a seat's can be lost in any one.
        at_risk = stake if seated else stake // terms.rounds
        return (interest + at_risk // MAX_BOND_RATIO + 1) * self.sharers(position)


def usual_ask(price: Price) -> int:
    """For comparing validators before a job is known."""
    work = _as_flops(_USUAL_WORK.validator) * price.per_petaflop // PETA
    return max(
        work + _USUAL_GAS * USUAL_GAS_PRICE * price.per_ether // WEI_PER_ETHER, price.min_wage
    )


def ranking_asks(terms: Terms, notice: Notice) -> Asks:
    """Prices must be comparable for a job that states no work too: as if for a usual one."""
    asks = Asks.of(terms, notice)
    return asks if notice.work else replace(asks, work=_USUAL_WORK, gas_price=USUAL_GAS_PRICE)


def _as_flops(work: Workload) -> int:
    return work.flops + work.bytes * FLOPS_PER_BYTE + work.calls * FLOPS_PER_CALL
