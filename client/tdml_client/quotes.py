"""What a job would cost on a network, worked out as `submit` would, with nothing sent or paid."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tdml.chain.timing.pacing import block_time
from tdml.core import Bytes, Digest, JobError, JobWarning, warn
from tdml.core.blobs import DiscardedBlobs
from tdml.core.units import ETHER, Currency
from tdml.protocol.terms import MAX_WEI, Role
from tdml.scheduling.asks import Position
from tdml.scheduling.timing import LINK_BYTES_PER_SECOND
from tdml_client.deployments import Deployments
from tdml_client.job import Job, mode_name
from tdml_client.posting_records import Posting
from tdml_client.preparation import Prepared, prepare
from tdml_client.session import Session
from tdml_client.staffing import Staff
from tdml_client.submission import check_funds, checked_posting, choose_target
from tdml_client.terms import request_of
from tdml_client.torch_lock import TORCH_LOCK
from tdml_client.wages import BudgetError

_ROUND_CALLS, _HIRING_CALLS = 3, 7
_LEAST_CALL_SECONDS = 0.2
_NAMES = {Position.SERVER: "servers"}


@dataclass(frozen=True, kw_only=True)
class Quote:
    """Amounts are in wei, or in the smallest unit of the network's token."""

    cost: int
    """What the nodes would be paid, if no round is run twice. It leaves out the client's gas."""
    seconds: float
    """An estimate, from the start of the upload to the last round."""
    upload_bytes: int
    disk_bytes: int
    """What this machine needs: the encrypted upload, and then the model that comes back."""
    warnings: list[str]
    """Those that `submit` would give, and whatever would keep the job from starting."""
    round_timeout: int
    bond: int
    """What each seat would stand to lose."""
    costs: Mapping[str, int] = field(repr=False)
    """`cost`, by who is paid it."""
    currency: Currency = field(default=ETHER, repr=False)
    epsilon: float | None = None
    """The most that a private job would spend of each member's privacy, at `delta`."""
    delta: float | None = None


class _Measured(DiscardedBlobs):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[Digest, int] = {}

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        sizes = list[int]()

        def counted() -> Iterator[Bytes]:
            for piece in [pieces] if isinstance(pieces, Bytes) else pieces:
                sizes.append(memoryview(piece).nbytes)
                yield piece

        digest = super().put(counted())
        self.sizes[digest] = sum(sizes)
        return digest


def quote(deployments: Deployments, job: Job) -> Quote:
    blobs = _Measured()
    with TORCH_LOCK, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JobWarning)
        session = deployments.for_job(job, mode_name(job))
        staff, target = choose_target(session, job, mode_name(job))
        prepared = prepare(job, target, lambda _: blobs)
        posting = _priced(session, job, staff, prepared)
    said = (
        str(each.message).removesuffix(" Nothing was paid.")
        for each in caught
        if issubclass(each.category, JobWarning)
    )
    upload_bytes = sum(blobs.sizes[d] for each in prepared.blobs.values() for d in set(each))
    terms, times = posting.terms, posting.times
    blocks = 1 + session.watch.confirmations
    call = max(_LEAST_CALL_SECONDS, blocks * block_time(session.connection).seconds)
    start = upload_bytes / LINK_BYTES_PER_SECOND + _HIRING_CALLS * call + 2 * times.setup
    return Quote(
        cost=sum(posting.costs.values()),
        seconds=start + terms.rounds * (times.round + times.judging + _ROUND_CALLS * call),
        upload_bytes=upload_bytes,
        disk_bytes=upload_bytes + prepared.spec.state_bytes,
        warnings=list(dict.fromkeys(said)),
        round_timeout=terms.round_timeout,
        bond=terms.bond,
        costs={_NAMES.get(key, str(key)): cost for key, cost in posting.costs.items() if cost},
        currency=session.contracts.currency,
        epsilon=prepared.notice.epsilon,
        delta=prepared.notice.delta,
    )


def _priced(session: Session, job: Job, staff: Staff, prepared: Prepared) -> Posting:
    """A quote is how one finds the budget, so one that will not do is only a warning."""
    currency = session.contracts.currency
    unlimited = request_of(replace(job, budget=MAX_WEI), currency)
    try:
        request = request_of(job, currency)
    except JobError as error:
        if job.budget != Job.budget:  # the default is in ether, whatever the network pays in
            raise
        warn(str(error))
        request = unlimited
    try:
        posting = checked_posting(session, job, request, staff, prepared)
    except BudgetError as error:
        warn(str(error))
        posting = checked_posting(session, job, unlimited, staff, prepared)
    try:
        check_funds(session, request.budget if request is not unlimited else 0)
    except JobError as error:
        warn(str(error))
    for role in (Role.SERVER, Role.TRAINER):
        if not posting.takers[role]:
            warn(f"No {role} on the network can take the job, so its price is the default one.")
    return posting
