"""From a budget and a few choices to a job's full terms."""

import math
from fractions import Fraction
from typing import Any

from tdml.core import JobError
from tdml.core.units import format_wei
from tdml.protocol.terms import BPS, DRAWN_PANEL, MAX_PANEL, MAX_TIMEOUT_SECONDS, Terms
from tdml.wallet import Address

VALIDATOR_BPS = 1_000
"""The validator's part of what a round costs."""
SERVER_BPS = 500
"""The server's part of its pipeline's wage."""
COMPUTING_SERVER_BPS = 2_000
"""The same in gradient mode, where it holds weights and runs the optimizer."""
APPEALS_BPS = 500
"""The part of the budget that is kept for panel fees."""
STANDBY_BPS = 200
"""The standby's part of what a round costs."""
MAX_ATTEMPTS = 5
ROLLBACK_ROUNDS = 2
"""The default bond pays for undoing so many rounds, and for the attempt that found the forgery."""
_LOWEST_PRICED_RATE = 0.01


def build_terms(
    budget: int,
    *,
    rounds: int,
    pipelines: int,
    audit_rate: float,
    bond: int | None,
    round_timeout: int,
    retries: int = 1,
    panel: tuple[Address, ...] = (),
    servers_commit: bool = False,
    contracts_version: int = 1,
    min_timeout: int = 1,
    **given: Any,
) -> Terms:
    """The cost of `retries` whole rounds is kept in reserve. `given` go in as they are."""
    for_appeals = budget * APPEALS_BPS // BPS
    round_cost = (budget - for_appeals) // (rounds + retries)
    fee = round_cost * VALIDATOR_BPS // BPS
    standby_fee = round_cost * STANDBY_BPS // BPS if given.get("standby") else 0
    wage = (round_cost - fee - standby_fee) // pipelines
    if wage < BPS:
        raise JobError(
            f"A budget of {format_wei(budget)} is too small to divide over {rounds} rounds and "
            f'{pipelines} pipelines. A bare number is wei: write, say, budget="1 ether".'
        )
    if bond is None:
        # So that a round's wage never outweighs the bond times the chance of being caught.
        bond = math.ceil(wage / Fraction(str(audit_rate or _LOWEST_PRICED_RATE)))
        bond += (ROLLBACK_ROUNDS + 1) * round_cost * (contracts_version > 1)
    awardable = budget + (ROLLBACK_ROUNDS + 1) * round_cost
    round_timeout = max(round_timeout, min_timeout)
    for name in ("hire_timeout", "appeal_window"):
        given[name] = max(given[name], min_timeout)
    panel_fee = min(wage, for_appeals // (2 * MAX_PANEL))
    # At worst the validator waits for an upload, two openings and a challenge, and replays all.
    judge_timeout = min(max(60, (4 + pipelines) * round_timeout), MAX_TIMEOUT_SECONDS)
    return Terms(
        **given,
        panel=panel,
        rounds=rounds,
        pipelines=pipelines,
        servers_commit=servers_commit,
        bond=bond,
        validator_bond=max(bond, awardable if contracts_version > 1 else rounds * fee),
        standby_fee=standby_fee,
        validator_fee=fee,
        pipeline_wage=wage,
        server_share_bps=COMPUTING_SERVER_BPS if servers_commit else SERVER_BPS,
        panel_fee=panel_fee,
        appeal_bond=panel_fee * (DRAWN_PANEL if given.get("panel_pool") else max(1, len(panel))),
        max_attempts=MAX_ATTEMPTS,
        round_timeout=round_timeout,
        judge_timeout=judge_timeout,
        challenge_timeout=max(10, round_timeout),
        hearing_timeout=judge_timeout,
    )
