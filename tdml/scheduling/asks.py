"""What a node asks for a job: its price for the work, its gas, and the use of its stake.

An ask follows from the node's listing and the posted job alone. The client, the hirer and the
other applicants can therefore all work it out.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from tdml.core.units import ETHER, Currency
from tdml.protocol.metadata import Notice, Price, ServiceNotice, Workload, Workloads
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
REPAYING_WINDOWS = 60
"""An owner can end a service at any time, so what is spent once is spread over only so many."""
_STANDING_FLOPS = 2_500_000_000
"""What a second of standing by costs as much as: a tenth of what one core gets done."""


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


def gas_by_position(pipelines: int, stages: int) -> dict[Position, tuple[int, int]]:
    """Once, and in each round."""
    seats = pipelines * (1 + stages)
    hiring = 220_000 * pipelines + 50_000 * seats
    return {
        Position.TRAINERS: (160_000 * stages, 0),
        Position.SERVER: (280_000 + 200_000 * stages, 70_000 + 45_000 * stages),
        Position.VALIDATOR: (400_000 + hiring, 200_000 + 30_000 * seats),
        Position.STANDBY: (250_000, 0),
        Position.HEARING: (0, 450_000),
    }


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
        given = terms, stages, notice.work or NO_WORK, notice.gas_price or 0
        return _ServiceAsks(*given, notice.service) if notice.service else cls(*given)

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
        flops = _as_flops(getattr(self.work, position)) + self._fixed_flops(position)
        return self._priced(price, flops, self._gas(position))

    def sharers(self, position: Position) -> int:
        """How many seats divide that pay among them."""
        return self.stages if position is Position.TRAINERS else 1

    @property
    def _repaying_rounds(self) -> int:
        """What is spent once in a job is spread over so many."""
        return self.terms.rounds

    def _fixed_flops(self, position: Position) -> int:
        trains = position is Position.TRAINERS
        return trains * _as_flops(self.work.setup) // self._repaying_rounds

    def _priced(self, price: Price, flops: int, gas: int) -> int:
        for_gas = gas * self.gas_price * price.per_ether
        total = flops * price.per_petaflop * (WEI_PER_ETHER // PETA) + for_gas
        return min(-(-total // WEI_PER_ETHER), MAX_WEI + 1)

    def _with_metered(self, amount: int, position: Position) -> int:
        """The pay whose unmetered part is that amount."""
        if not (certain_bps := self.unmetered_bps(position)):
            return MAX_WEI + 1
        return min(-(-amount * BPS // certain_bps), MAX_WEI + 1)

    def _minimum(self, price: Price, position: Position) -> int:
        return 0 if position is Position.HEARING else price.min_wage * self.sharers(position)

    def _gas(self, position: Position) -> int:
        once, each_round = self._gas_by_position()[position]
        return each_round + once // self._repaying_rounds

    def _gas_by_position(self) -> dict[Position, tuple[int, int]]:
        return gas_by_position(self.terms.pipelines, self.stages)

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


@dataclass(frozen=True)
class _ServiceAsks(Asks):
    """A seat's workload is that of a full window. The part of its wage that is certain covers
    standing by, and the whole wage covers those rows too, so every load between is covered."""

    service: ServiceNotice

    def ask(self, price: Price, position: Position) -> int:
        if position not in _SEATED:
            return super().ask(price, position)
        for_stake = self._for_stake(position)
        idle = self._priced(price, self._fixed_flops(position), self._gas(position)) + for_stake
        certain = self._with_metered(max(idle, self._minimum(price, position)), position)
        return min(max(certain, self.cost(price, position) + for_stake), MAX_WEI + 1)

    def highest(self, price: Price, position: Position) -> int:
        return self._with_metered(super().highest(price, position), position)

    @property
    def _repaying_rounds(self) -> int:
        return min(self.terms.rounds, REPAYING_WINDOWS)

    def _fixed_flops(self, position: Position) -> int:
        seconds = (position is Position.TRAINERS) * self.stages * self.service.window_seconds
        return super()._fixed_flops(position) + seconds * _STANDING_FLOPS

    def _gas_by_position(self) -> dict[Position, tuple[int, int]]:
        """The validator posts every seat's commitment, in the transaction that turns a window."""
        usual = super()._gas_by_position()
        (once, each_window), (staffing, _) = usual[Position.VALIDATOR], usual[Position.SERVER]
        commitments = 45_000 * self.terms.pipelines * (1 + self.stages)
        return usual | {
            Position.SERVER: (staffing, 0),
            Position.VALIDATOR: (once, each_window + commitments),
        }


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
