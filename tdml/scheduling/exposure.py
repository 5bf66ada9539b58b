"""What a validator or a standby will stand behind with its bond.

A client can hire seats of its own. Whatever the bond then pays them is the client's gain, so wages
far above the work are a risk to the validator and no gift.
"""

from msgspec.structs import replace

from tdml.core.units import Currency
from tdml.protocol.metadata import Price
from tdml.scheduling.asks import Asks, Position, default_price
from tdml.scheduling.floors import Floors

_SPARE_ROUNDS = 10
"""With every round twice, its bond may cover so many more: the retries and a rollback."""


def why_overexposed(asks: Asks, own: Price, currency: Currency, floors: Floors) -> str | None:
    """By its own price, or the default if that is higher. The client can write other listings."""
    terms, usual, money = asks.terms, default_price(currency), currency.format
    price = replace(
        own,
        per_petaflop=max(own.per_petaflop, usual.per_petaflop),
        per_ether=max(own.per_ether, usual.per_ether),
    )
    most = {position: asks.highest(price, position) for position in Position}
    wages = terms.pipelines * (most[Position.TRAINERS] + most[Position.SERVER])
    fees = most[Position.VALIDATOR] + (most[Position.STANDBY] if terms.standby else 0)
    needed = max(terms.bond, (2 * terms.rounds + _SPARE_ROUNDS) * terms.round_cost)
    for what, amount, limit in (
        ("a round's pay", terms.round_cost, wages + fees),
        ("a vote's fee", terms.panel_fee, max(most[Position.HEARING], floors.panel_fee)),
        ("the validator's bond", terms.validator_bond, needed),
    ):
        if amount > limit:
            return (
                f"{what} is {money(amount)}, and for this work it stands behind at most "
                f"{money(limit)} (--price and gas)"
            )
    return None
