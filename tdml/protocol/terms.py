"""A job's terms, the words that the contracts use, and the arithmetic of wages.

Amounts are in wei, or in a token's smallest unit, and timeouts in seconds. Each enum lists its
members in the contracts' order.
"""

from enum import StrEnum

from tdml.core import Digest, Record
from tdml.wallet import Address

BPS = 10_000
"""A whole, in basis points."""

LATE_SHARE_BPS = 5000
"""The part of its wage that a client offers for late work, and the least that a node takes."""

MAX_PIPELINES = 64
MAX_TRAINERS = 32
MAX_SEATS = 256
"""The most addresses that one job can ever seat, those that it later loses included."""
MAX_SEATS_SETTLED_AT_ONCE = 64
"""In version 2, a larger job waits for `settle` even if nothing in it can be appealed."""
MAX_ROUNDS = 2**24 - 1
MAX_WEI = 2**96 - 1
MAX_PANEL = 7
MAX_ALLOW = 256
DRAWN_PANEL = 3
MAX_DRAWS = 2
MAX_VOLUNTEERS = 128
MAX_POOLS = 8
MAX_TIMEOUT_SECONDS = 365 * 24 * 3600
MAX_DRAWN_TIMEOUT_SECONDS = 30 * 24 * 3600
"""For a hearing and a challenge, in a job with a drawn panel."""
MAX_PANEL_BOND_RATIO = 1000
"""A drawn panel's fee is at least the deployment's panel bond divided by this."""
MAX_HOLD_SECONDS = 60 * 24 * 3600
"""A seat that is leaving, and still awaits a close or an audit after so long, can wind up."""
MAX_EARLY_CLOSES = 4
"""So many can come in a row, sooner than `round_interval` apart."""
MAX_CHALLENGED_SEGMENTS = 32_768
"""A challenge can name segments below this number."""

MAX_LISTING_BYTES = 4096
MAX_NOTICE_BYTES = 2048
MAX_PLAN_BYTES = 1024
MAX_TEXT_BYTES = 512


class Role(StrEnum):
    TRAINER = "trainer"
    SERVER = "server"
    VALIDATOR = "validator"


class Verdict(StrEnum):
    ACCEPTED = "accepted"
    OUTRANKED = "outranked"
    UNVERIFIED = "unverified"
    ABSENT = "absent"
    FRAUD = "fraud"
    LATE = "late"
    """Sound, but after the quorum: left out, and paid `late_share_bps` of its wage."""

    @property
    def paid(self) -> bool:
        return self in (Verdict.ACCEPTED, Verdict.OUTRANKED, Verdict.LATE)


class Ruling(StrEnum):
    UPHELD = "upheld"
    """The validator was right."""
    RESTORED = "restored"
    """The validator did not meet its burden of proof."""
    OVERTURNED = "overturned"
    """The validator was shown to be wrong."""
    DISMISSED = "dismissed"
    """The panel cannot tell, or has no majority. Version 1 takes no such vote."""


class Terms(Record, frozen=True, kw_only=True):
    validator: Address
    panel: tuple[Address, ...] = ()
    allow: tuple[Address, ...] = ()
    """Who may be hired. Empty means anyone."""
    spec: Digest
    model: Digest
    """The first round's starting model."""
    rounds: int
    pipelines: int
    max_trainers: int
    """In one pipeline."""
    servers_commit: bool = False
    """Whether each server signs a commitment of its own."""
    bond: int
    validator_bond: int
    validator_fee: int
    """For each attempt that has work to judge or, in version 1, that advances the model."""
    pipeline_wage: int
    """For one pipeline in one round."""
    server_share_bps: int
    panel_fee: int
    """For each vote."""
    appeal_bond: int
    max_attempts: int
    """At one round."""
    hire_timeout: int
    """To accept the job, and then to open each round."""
    round_timeout: int
    judge_timeout: int
    challenge_timeout: int
    appeal_window: int
    hearing_timeout: int

    # The rest need version 2 of the contracts.
    panel_pool: Digest | None = None
    """Each appeal's panel is drawn from the volunteers of this pool. `panel` is then empty."""
    standby: Address | None = None
    standby_fee: int = 0
    quorum: int = 0
    """The pipelines with which an attempt can go on without the others, or 0 if it never does."""
    late_share_bps: int = 0
    metered_bps: int = 0
    """The part of a wage that depends on the usage that the validator reports."""
    round_interval: int = 0
    """In a metered job, the least mean time between closes."""

    @property
    def has_panel(self) -> bool:
        return bool(self.panel or self.panel_pool)

    @property
    def round_cost(self) -> int:
        """The most that one round can cost."""
        return self.validator_fee + self.standby_fee + self.pipelines * self.pipeline_wage

    @property
    def min_budget(self) -> int:
        """Whatever a budget holds above this is the reserve."""
        return self.rounds * self.round_cost

    @property
    def server_wage(self) -> int:
        """Like `trainer_wage`, the most that a node can ask. Version 1 always pays it."""
        return self.pipeline_wage * self.server_share_bps // BPS

    def trainer_wage(self, share_bps: int) -> int:
        """Rounded down; the dust returns to the client."""
        return (self.pipeline_wage - self.server_wage) * share_bps // BPS

    def allows(self, address: Address) -> bool:
        return not self.allow or address in self.allow
