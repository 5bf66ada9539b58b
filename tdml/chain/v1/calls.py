"""One typed method for each call to the contracts. Each sends, waits and returns the receipt.

A refused call raises `ContractError`, a `RevertError` whose `name` is the contract's own.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from tdml.chain.abi import NOBODY, Function
from tdml.chain.connection import (
    ChainError,
    Connection,
    RevertError,
    RpcRefusedError,
    TransactionReceipt,
)
from tdml.chain.deployment import Deployment, deployment_at
from tdml.chain.dev import has_play_money
from tdml.chain.reading.block_search import creation_block
from tdml.chain.sender import Sender
from tdml.chain.timing.pacing import transaction_seconds
from tdml.chain.v1.events import JobPosted
from tdml.core import Digest
from tdml.core.units import ETHER
from tdml.protocol.commitment import Domain, SignedCommitment
from tdml.protocol.terms import (
    BPS,
    MAX_CHALLENGED_SEGMENTS,
    MAX_PIPELINES,
    MAX_TEXT_BYTES,
    Role,
    Ruling,
    Terms,
    Verdict,
)
from tdml.wallet import Address, parse_address

_LATER_TERMS = (
    *("panel_pool", "standby", "standby_fee"),
    *("quorum", "late_share_bps", "metered_bps", "round_interval"),
)


class Funds(NamedTuple):
    stake: int
    locked: int
    balance: int


def _later(name: str) -> Callable[..., TransactionReceipt]:
    def refuse(*_: object, **__: object) -> TransactionReceipt:
        raise ChainError(f"`{name}` needs version 2 of the contracts, and these are version 1.")

    return refuse


class Contracts:
    """The deployment whose jobs contract is at `address`. Without a sender it can only read.

    A later version's calls are a subclass, which is chosen here as `Path` chooses `PosixPath`.
    """

    deployment: Deployment
    version = 1
    token: Address | None = None
    """The ERC-20 token that the deployment pays in, or None for ether."""
    currency = ETHER
    previous: Address | None = None
    """The jobs contract that this one follows."""
    min_timeout = 1
    """The floor of every deadline, in seconds."""
    panel_bond = 0
    """What a validator locks in order to be drawn for panels."""
    first_block_hash: str | None = None
    """Once `cache.first_block_hash` has asked for it."""

    def __new__(cls, connection: Connection, address: Address, sender: object = None) -> Self:
        deployment = deployment_at(connection, parse_address(address))
        contracts = super().__new__(cls if issubclass(cls, deployment.calls) else deployment.calls)
        contracts.deployment = deployment
        return contracts

    def __init__(self, connection: Connection, address: Address, sender: Sender | None = None):
        self.connection = connection
        self.sender = sender
        self.address = parse_address(address)
        self.registry: Address = self.read("registry")
        self.addresses = (self.address, self.registry)
        """Every address that emits events."""
        self.domain = Domain(connection.chain_id, self.address)

    @cached_property
    def first_block(self) -> int:
        """No event of the deployment is older."""
        recorded: int = self.read("firstBlock")
        if self.version > 1:  # It was told, where version 1 took the EVM's `block.number`.
            return recorded
        return creation_block(self.connection, self.address, recorded)

    @property
    def has_play_money(self) -> bool:
        return has_play_money(self.connection)

    def transaction_seconds(self, confirmations: int | None = None) -> float:
        """Until a call is acted on, both by the chain's default confirmations and by these."""
        return max(transaction_seconds(self.connection, each) for each in (None, confirmations))

    @property
    def safe_timeout(self) -> int:
        """`min_timeout`, unless the chain needs more: time to notice, to be outbid and to land."""
        return max(self.min_timeout, math.ceil(3 * self.transaction_seconds()))

    @property
    def call_scope(self) -> str:
        """What calls between nodes name this deployment by. Version 1's nodes name none."""
        return self.address if self.previous else ""

    def __getnewargs__(self) -> tuple[Connection, Address]:
        return self.connection, self.address  # For `copy.copy`, which calls `__new__`.

    # Nodes

    def register(self, role: Role, listing: bytes, stake: int = 0) -> TransactionReceipt:
        """Join, or replace the listing. `stake` is added to any that is there."""
        return self._send("register", role, listing, value=stake)

    def stake(self, amount: int) -> TransactionReceipt:
        return self._send("stake", value=amount)

    def unstake(self, amount: int) -> TransactionReceipt:
        """Move free stake to the balance, from where `withdraw` takes it."""
        return self._send("unstake", amount)

    def withdraw(self, to: Address | None = None) -> TransactionReceipt:
        """Send the whole balance to `to`, by default the sender."""
        return self._send("withdraw", to or self._sender().address)

    def admit(self, validator: Address) -> TransactionReceipt:
        return self._send("admit", validator)

    def funds(self, address: Address) -> Funds:
        """Read from the chain's head. Clients have a balance too: their refunds."""
        account = self.read("account", address)
        return Funds(account["stake"], account["locked"], account["balance"])

    def holdings(self, address: Address) -> int:
        """What an account has in its wallet, in the currency that the deployment pays in."""
        return self.connection.balance(address)

    # A job's life

    def post(
        self, terms: Terms, budget: int, notice: bytes = b""
    ) -> tuple[int, TransactionReceipt]:
        """Returns the job's id as well."""
        receipt = self._post(terms, budget, notice)
        return self.job_posted_in(receipt), receipt

    def job_posted_in(self, receipt: TransactionReceipt) -> int:
        events = map(self.deployment.decode_event, receipt.logs)
        return next(event.job for event in events if isinstance(event, JobPosted))

    def accept(self, job: int) -> TransactionReceipt:
        return self._send("accept", job)

    def decline(self, job: int, reason: str) -> TransactionReceipt:
        return self._send("decline", job, clip(reason))

    def abandon(self, job: int, reason: str) -> TransactionReceipt:
        return self._send("abandon", job, clip(reason))

    def cancel(self, job: int) -> TransactionReceipt:
        return self._send("cancel", job)

    def wind_up(self, job: int) -> TransactionReceipt:
        return self._send("windUp", job)

    def settle(self, job: int) -> TransactionReceipt:
        return self._send("settle", job)

    # Hiring

    def apply(self, job: int, ask: int | None = None) -> TransactionReceipt:
        """`ask` is the wage for a whole share: by default, and in version 1, the most."""
        return self._send("applyTo", job)

    def withdraw_application(self, job: int) -> TransactionReceipt:
        return self._send("withdrawApplication", job)

    def hire_servers(self, job: int, hires: Iterable[tuple[int, Address]]) -> TransactionReceipt:
        """Each hire is a pipeline and its server."""
        return self._send("hireServers", job, list(hires))

    def request_trainers(self, job: int, pipeline: int) -> TransactionReceipt:
        return self._send("requestTrainers", job, pipeline)

    def staff(
        self,
        job: int,
        pipeline: int,
        trainers: Sequence[Address],
        shares_bps: Sequence[int],
        plan: bytes = b"",
    ) -> TransactionReceipt:
        """Set the pipeline's whole line-up, in stage order."""
        return self._send("staff", job, (pipeline, trainers, shares_bps, plan))

    def dismiss(self, job: int, addresses: Sequence[Address], reason: str) -> TransactionReceipt:
        return self._send("dismiss", job, addresses, clip(reason))

    def announce(self, job: int, text: str) -> TransactionReceipt:
        return self._send("announce", job, clip(text))

    # Rounds

    def open_round(
        self, job: int, secret_hash: Digest, pipelines: Iterable[int], staffings: int | None = None
    ) -> TransactionReceipt:
        """From version 2 on, it is refused unless `staffings` is still the job's."""
        return self._send("openRound", job, secret_hash, bit_set(pipelines, MAX_PIPELINES))

    def commit(self, job: int, commitments: Sequence[SignedCommitment]) -> TransactionReceipt:
        """Post commitments to one attempt. Posting one again is harmless."""
        return self._send("commit", job, *commit_arguments(commitments))

    def seal_round(self, job: int) -> TransactionReceipt:
        return self._send("sealRound", job)

    def challenge(self, job: int, seat: Address, segments: Iterable[int]) -> TransactionReceipt:
        bits = bit_set(segments, MAX_CHALLENGED_SEGMENTS)
        bitmap = bits.to_bytes((bits.bit_length() + 7) // 8, "little")
        return self._send("challenge", job, seat, bitmap)

    def answer(self, job: int, digest: Digest) -> TransactionReceipt:
        return self._send("answer", job, digest)

    def close_round(
        self,
        job: int,
        secret: bytes,
        model: Digest,
        report: Digest,
        advance: bool,
        loss: float | None,
        verdicts: Mapping[Address, Verdict],
        reasons: Mapping[Address, int] | None = None,
        *,
        rollback: tuple[int, Address] | None = None,
        audited: bool = True,
        usage_bps: Mapping[Address, int] | None = None,
    ) -> TransactionReceipt:
        """Give each seat of the round a verdict. `model` is ignored unless `advance`.

        `rollback` is the first round to undo, and the convict that forged it. Without `audited`
        the wages count only once a later close says that all audits have finished.
        """
        said = outcome(secret, model, report, advance, loss, rollback=rollback, audited=audited)
        return self._close(job, said, judgements(verdicts, reasons, usage_bps))

    # Appeals

    def appeal(
        self, job: int, round: int, attempt: int, subject: Address | None, evidence: bytes = b""
    ) -> TransactionReceipt:
        """Dispute the verdict on `subject`, or with None the aggregate. Pays the appeal bond.

        `evidence` is for the panel. Version 1 has no room for it.
        """
        bond = self.read("terms", job)["appeal_bond"]
        return self._send("appeal", job, round, attempt, subject or NOBODY, value=bond)

    def vote(self, job: int, appeal: int, ruling: Ruling) -> TransactionReceipt:
        return self._send("vote", job, appeal, ruling)

    def resolve(self, job: int, appeal: int) -> TransactionReceipt:
        """Close an appeal whose hearing has run out, or draw a panel that is due."""
        return self._send("resolve", job, appeal)

    # Version 2 adds these

    revoke = _later("revoke")
    volunteer = _later("volunteer")
    leave_panels = _later("leave_panels")
    drop_job = _later("drop_job")
    query_validator = _later("query_validator")
    answer_query = _later("answer_query")
    take_over = _later("take_over")
    resign = _later("resign")
    release_bond = _later("release_bond")
    extend_deadline = _later("extend_deadline")
    turn_window = _later("turn_window")
    declare_quorum = _later("declare_quorum")
    seal_late = _later("seal_late")
    close_late = _later("close_late")
    drop_late = _later("drop_late")
    demand_model = _later("demand_model")
    commit_vote = _later("commit_vote")
    reveal_vote = _later("reveal_vote")

    def read(self, getter: str, *arguments: object, block: int | None = None) -> Any:
        """Call a getter by its Solidity name, now or after `block`. A struct comes as a dict."""
        function = self.deployment.artifacts.function(getter)
        try:
            data = self.connection.call(self._target(function), function.encode(arguments), block)
        except RevertError as error:
            raise self.deployment.explain(getter, error) from None
        if not data:
            reason = f"no contract at {self._target(function)} in block {block or 'latest'}"
            raise RpcRefusedError(f"The chain has {reason}.", reason)
        return function.decode(data)

    def _post(self, terms: Terms, budget: int, notice: bytes) -> TransactionReceipt:
        if later := [name for name in _LATER_TERMS if getattr(terms, name)]:
            raise ChainError(f"{later[0]} needs version 2 of the contracts, and these are 1.")
        return self._send("post", terms, terms.panel, terms.allow, notice, value=budget)

    def _close(
        self, job: int, outcome: tuple[Any, ...], judged: list[tuple[Address, Verdict, int, int]]
    ) -> TransactionReceipt:
        if outcome[5:] != (True, 0, NOBODY):
            raise ChainError("Rollbacks and pending audits need version 2 of the contracts.")
        return self._send("closeRound", job, outcome[:5], [each[:3] for each in judged])

    def _send(self, name: str, *arguments: object, value: int = 0) -> TransactionReceipt:
        function = self.deployment.artifacts.function(name)
        try:
            return self._sender().send(self._target(function), function.encode(arguments), value)
        except RevertError as error:
            raise self.deployment.explain(name, error) from None

    def _target(self, function: Function) -> Address:
        return self.registry if function.contract == "Registry" else self.address

    def _sender(self) -> Sender:
        if self.sender is None:
            raise ChainError("This call sends a transaction, which needs an account.")
        return self.sender


def commit_arguments(commitments: Sequence[SignedCommitment]) -> tuple[object, ...]:
    attempts = {(each.commitment.round, each.commitment.attempt) for each in commitments}
    if len(attempts) != 1:
        raise ChainError(f"Give commitments to exactly one attempt, not {sorted(attempts)}.")
    return *attempts.pop(), [_signed(each) for each in commitments]


def outcome(
    secret: bytes,
    model: Digest,
    report: Digest,
    advance: bool,
    loss: float | None,
    *,
    rollback: tuple[int, Address] | None = None,
    audited: bool = True,
) -> tuple[Any, ...]:
    (loss_bits,) = struct.unpack(">Q", struct.pack(">d", math.nan if loss is None else loss))
    return secret, model, report, advance, loss_bits, audited, *(rollback or (0, NOBODY))


def judgements(
    verdicts: Mapping[Address, Verdict],
    reasons: Mapping[Address, int] | None,
    usage_bps: Mapping[Address, int] | None,
) -> list[tuple[Address, Verdict, int, int]]:
    return [
        (seat, verdicts[seat], (reasons or {}).get(seat, 0), (usage_bps or {}).get(seat, BPS))
        for seat in sorted(verdicts, key=str.lower)
    ]


def clip(text: str) -> str:
    """A long explanation must never be the reason that a call fails."""
    return text.encode(errors="replace")[:MAX_TEXT_BYTES].decode(errors="ignore")


def bit_set(numbers: Iterable[int], limit: int) -> int:
    chosen = set(numbers)
    if outside := sorted(number for number in chosen if not 0 <= number < limit):
        raise ChainError(f"{outside[0]} is out of range: the contracts take 0 to {limit - 1}.")
    return sum(1 << number for number in chosen)


def _signed(signed: SignedCommitment) -> tuple[object, ...]:
    said, signature = signed.commitment, signed.signature
    if len(signature) != 65:
        raise ChainError(f"A signature has 65 bytes, and this one has {len(signature)}.")
    r, s, v = signature[:32], signature[32:64], signature[64]
    return (said.pipeline, said.stage, said.update, said.trace, r, s, v)
