"""What an operator decides about a node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tdml.core import TdmlError
from tdml.privacy.plan import MAX_EPSILON
from tdml.protocol.terms import Role
from tdml.wallet import Address
from tdml_node.privacy import DEFAULT_DELTA

ETHER = 10**18
DEV_STAKE = 100_000 * ETHER
DEV_PASSWORD = "local"
"""For keys that hold play money only."""


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    role: Role
    home: Path
    rpc_url: str = field(repr=False)
    """One, or several with commas or spaces between them."""
    contract: Address
    password: str = field(repr=False)
    memory_bytes: int
    """For each worker, above its idle size."""
    stake: int = 0
    """In wei. The node tops its stake up to this when it starts."""
    bind: str = "127.0.0.1:0"
    advertise: str | None = None
    """The host, or host and port, that others dial; by default the bound one."""
    device: str = "cpu"
    threads: int = 1
    gflops: float | None = None
    """The speed that it declares; by default a figure for its kind of device."""
    workers: int = 1
    """How many things a validator computes at once; with `executor`, on each node or card."""
    executor: str | None = None
    """The `ray://` address of a cluster on which a validator's workers run."""
    max_jobs: int = 1
    price: int | None = None
    """For a petaFLOP of work; by default a figure for the deployment's currency."""
    gas_rate: int | None = None
    """What an ether is worth in the token that the deployment pays in."""
    price_scale: float = 1.0
    """Multiplies all that it asks, for gas too."""
    any_budget: bool = False
    """Whether it comes down to what a job can pay, as a local network's nodes do."""
    min_wage: int = 0
    """In wei, for one round."""
    disk_bytes: int = 100 * 2**30
    store: str | None = None
    """Where blobs are kept: a folder or `s3://bucket/prefix`; by default under `home`."""
    presigned_urls: bool = True
    """Whether it follows them to a peer's bucket and, as a validator, gives them for its own."""
    trusted_buckets: frozenset[str] = frozenset()
    """The `host:port` of buckets that it may use although they are private, or lack TLS."""
    trusted_panel: frozenset[Address] = frozenset()
    """If any are given, a panel that a client names must have a majority of them."""
    any_panel: bool = False
    """Whether it takes a named panel or none where one could be drawn."""
    panels: bool = True
    """Whether a validator volunteers to be drawn for panels."""
    retention_seconds: float = 7 * 24 * 3600
    """How long a validator keeps a job after it is settled."""
    datasets: Mapping[str, Path] = field(default_factory=dict)
    """A trainer's own rows, by the names that federated jobs call them."""
    dataset_clients: frozenset[Address] = frozenset()
    """If any are given, only they may train on those rows."""
    max_epsilon: float | None = None
    """If given, what each dataset may spend over all jobs, none of which may lack privacy."""
    delta: float = DEFAULT_DELTA
    privacy_folder: Path | None = None
    """Where the spent budgets are kept; by default under `home`."""
    ranks: int = 1
    """The processes that torchrun started for this trainer."""
    parallelism: Literal["data", "tensor"] = "data"
    confirmations: int | None = None
    """Blocks to wait before acting on an event; by default the chain's safe number."""
    max_fee_wei: int | None = None
    """The ceiling on what a unit of gas may cost; by default the sender's."""
    metrics: str | None = None
    """The host and port for /metrics and /healthz, if they are wanted."""

    def __post_init__(self) -> None:
        check_privacy_limit(self.max_epsilon, self.delta, self.ranks)


def check_privacy_limit(max_epsilon: float | None, delta: float, ranks: int = 1) -> None:
    if not 0 < delta < 1:
        raise TdmlError(f"delta is {delta}, and must be between 0 and 1, such as 1e-5.")
    if max_epsilon is not None and not 0 < max_epsilon <= MAX_EPSILON:
        raise TdmlError(
            f"The limit on epsilon is {max_epsilon}, and must be above 0 and at most "
            f"{MAX_EPSILON:g}, such as 3."
        )
    if max_epsilon is not None and ranks > 1:
        raise TdmlError("Private training takes one process. Run --max-epsilon without torchrun.")
