"""The calls that version 2 adds or changes."""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from eth_abi.abi import encode
from eth_utils.crypto import keccak
from msgspec.structs import replace

from tdml.chain.abi import NO_DIGEST, NOBODY
from tdml.chain.connection import ChainError, Connection, TransactionReceipt
from tdml.chain.refusals import ContractError
from tdml.chain.sender import InsufficientFundsError, Sender
from tdml.chain.token import Token
from tdml.chain.v1 import calls
from tdml.core import Digest
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.terms import BPS, MAX_PIPELINES, Role, Ruling, Terms, Verdict
from tdml.wallet import Address

_PAYING = threading.Lock()
"""An allowance is set and then used, and another payment must not come in between."""


class WindowClosing(NamedTuple):
    secret: bytes
    model: Digest
    report: Digest
    verdicts: Mapping[Address, Verdict]
    reasons: Mapping[Address, int]
    usage_bps: Mapping[Address, int]


class WindowOpening(NamedTuple):
    secret_hash: Digest
    commitments: Sequence[SignedCommitment]
    """Of every seat of the pipelines that are to take part."""
    staffings: int


class Contracts(calls.Contracts):
    version = 2

    def __init__(self, connection: Connection, address: Address, sender: Sender | None = None):
        super().__init__(connection, address, sender)
        token, previous, settings = map(self.read, ("token", "previous", "settings"))
        if token != NOBODY:
            self.token, self.currency = token, Token(connection, token).currency()
        self.previous = None if previous == NOBODY else previous
        self.min_timeout, self.panel_bond = settings["min_timeout"], settings["panel_bond"]

    # Nodes

    def register(self, role: Role, listing: bytes, stake: int = 0) -> TransactionReceipt:
        return self._pay(stake, "register", role, listing, self.address, stake)

    def stake(self, amount: int) -> TransactionReceipt:
        return self._pay(amount, "stake", amount)

    def revoke(self, validator: Address) -> TransactionReceipt:
        return self._send("revoke", validator)

    def volunteer(self, pools: Sequence[Digest]) -> TransactionReceipt:
        """Offer to sit on the panels that are drawn from these pools. It locks `panel_bond`."""
        return self._send("volunteer", pools)

    def leave_panels(self, node: Address | None = None) -> TransactionReceipt:
        """Take the sender off the list, or a node that is no longer admitted."""
        return self._send("leavePanels", node or self._sender().address)

    def holdings(self, address: Address) -> int:
        if self.token is None:
            return super().holdings(address)
        return Token(self.connection, self.token).balance(address)

    # A job's life

    def abandon(self, job: int, reason: str) -> TransactionReceipt:
        """If seats have committed to the open attempt, the job ends at its close."""
        return self._send("abandon", job, calls.clip(reason), False)

    def drop_job(self, job: int, reason: str) -> TransactionReceipt:
        """Abandon the job at once. The validator's bond pays the seats that have committed."""
        return self._send("abandon", job, calls.clip(reason), True)

    # The standby

    def query_validator(self, job: int) -> TransactionReceipt:
        return self._send("queryValidator", job)

    def answer_query(self, job: int) -> TransactionReceipt:
        return self._send("answerQuery", job)

    def take_over(self, job: int) -> TransactionReceipt:
        return self._send("takeOver", job)

    # Seats and rounds

    def apply(self, job: int, ask: int | None = None) -> TransactionReceipt:
        if ask is None:
            terms, node = self.read("terms", job), self.read("account", self._sender().address)
            ask = terms["pipeline_wage"] * terms["server_share_bps"] // BPS
            ask = ask if node["role"] is Role.SERVER else terms["pipeline_wage"] - ask
        return self._send("applyTo", job, ask)

    def resign(self, job: int) -> TransactionReceipt:
        """Leave a seat: at once, or at the close of the round that it is in."""
        return self._send("resign", job)

    def release_bond(self, job: int, seat: Address | None = None) -> TransactionReceipt:
        return self._send("releaseBond", job, seat or self._sender().address)

    def open_round(
        self, job: int, secret_hash: Digest, pipelines: Iterable[int], staffings: int | None = None
    ) -> TransactionReceipt:
        chosen = calls.bit_set(pipelines, MAX_PIPELINES)
        seen = self.read("summary", job)["staffings"] if staffings is None else staffings
        return self._send("openRound", job, secret_hash, chosen, seen)

    def extend_deadline(self, job: int) -> TransactionReceipt:
        return self._send("extendDeadline", job)

    # Services

    def turn_window(
        self, job: int, closing: WindowClosing | None, opening: WindowOpening | None
    ) -> TransactionReceipt:
        """Close a service's window and open the next, sealed, in one transaction: both or neither.

        So a replica that goes on is never without a window in which it can be convicted.
        """
        steps: dict[str, tuple[object, ...]] = {}
        if closing:
            said = calls.outcome(closing.secret, closing.model, closing.report, True, None)
            judged = calls.judgements(closing.verdicts, closing.reasons, closing.usage_bps)
            steps["closeRound"] = said, judged
        if opening:
            pipelines = (each.commitment.pipeline for each in opening.commitments)
            chosen = calls.bit_set(pipelines, MAX_PIPELINES)
            steps["openRound"] = opening.secret_hash, chosen, opening.staffings
            steps["commit"] = calls.commit_arguments(opening.commitments)
        function = self.deployment.artifacts.function
        data = [function(name).encode((job, *arguments)) for name, arguments in steps.items()]
        return self._send("multicall", data)

    # Late work

    def declare_quorum(self, job: int, latecomers: Mapping[int, Digest]) -> TransactionReceipt:
        """Seal the open attempt without these pipelines. Each has the hash of its own secret."""
        return self._send("declareQuorum", job, sorted(latecomers.items()))

    def seal_late(self, job: int, pipeline: int) -> TransactionReceipt:
        return self._send("sealLate", job, pipeline)

    def close_late(
        self,
        job: int,
        pipeline: int,
        secret: bytes,
        report: Digest,
        verdicts: Mapping[Address, Verdict],
        reasons: Mapping[Address, int] | None = None,
        *,
        usage_bps: Mapping[Address, int] | None = None,
    ) -> TransactionReceipt:
        """The attempt that went on without the pipeline must have closed."""
        judged = calls.judgements(verdicts, reasons, usage_bps)
        return self._send("closeLate", job, pipeline, secret, report, judged)

    def drop_late(self, job: int, pipeline: int) -> TransactionReceipt:
        """End late work that was not closed in time. The validator's bond pays its seats."""
        return self._send("dropLate", job, pipeline)

    # Appeals

    def appeal(
        self, job: int, round: int, attempt: int, subject: Address | None, evidence: bytes = b""
    ) -> TransactionReceipt:
        # A seat's comes from its stake.
        own = subject == self._sender().address
        bond = 0 if own else self.read("terms", job)["appeal_bond"]
        return self._pay(bond, "appeal", job, (round, attempt, subject or NOBODY), evidence)

    def demand_model(self, job: int, evidence: bytes = b"") -> TransactionReceipt:
        """Have a panel check that the validator hands over the model of a job that has ended."""
        return self.appeal(job, 0, 0, None, evidence)

    def vote(self, job: int, appeal: int, ruling: Ruling) -> TransactionReceipt:
        raise ChainError("These contracts take secret votes: `commit_vote`, then `reveal_vote`.")

    def commit_vote(self, job: int, appeal: int, ruling: Ruling, salt: bytes) -> TransactionReceipt:
        """`salt` is 32 secret bytes."""
        ballot = hash_ballot(self._sender().address, ruling, salt)
        return self._send("commitVote", job, appeal, ballot)

    def reveal_vote(self, job: int, appeal: int, ruling: Ruling, salt: bytes) -> TransactionReceipt:
        return self._send("revealVote", job, appeal, ruling, salt)

    def _post(self, terms: Terms, budget: int, notice: bytes) -> TransactionReceipt:
        standby, pool = terms.standby or NOBODY, terms.panel_pool or NO_DIGEST
        filled = replace(terms, standby=standby, panel_pool=pool)
        return self._pay(budget, "post", (filled, budget, terms.panel, terms.allow, notice))

    def _close(
        self, job: int, outcome: tuple[Any, ...], judged: list[tuple[Address, Verdict, int, int]]
    ) -> TransactionReceipt:
        return self._send("closeRound", job, outcome, judged)

    def _send(self, name: str, *arguments: object, value: int = 0) -> TransactionReceipt:
        try:
            return super()._send(name, *arguments, value=value)
        except ContractError as error:
            if self.token is None:
                raise
            message = re.sub(r"(\d+) wei", lambda n: self.currency.format(int(n[1])), str(error))
            raise ContractError(message, error.data, error.name, **error.details) from None

    def _pay(self, amount: int, name: str, *arguments: object) -> TransactionReceipt:
        if self.token is None:
            return self._send(name, *arguments, value=amount)
        sender, token = self._sender(), Token(self.connection, self.token)
        with _PAYING:
            if (held := token.balance(sender.address)) < amount:
                raise InsufficientFundsError(
                    f"{sender.address} holds {self.currency.format(held)}, and `{name}` takes "
                    f"{self.currency.format(amount)}. Fund the account."
                )
            token.allow(sender, self._target(self.deployment.artifacts.function(name)), amount)
            return self._send(name, *arguments)


def hash_ballot(member: Address, ruling: Ruling, salt: bytes) -> Digest:
    values = [member, list(Ruling).index(ruling), salt]
    return keccak(encode(["address", "uint8", "bytes32"], values)).hex()
