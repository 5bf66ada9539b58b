"""A client's standing connections: to the chain, and to the validators that it deals with."""

import copy
import os
import re
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.dev import dev_wallet, refuse_dev_key
from tdml.chain.discovery import default_contract
from tdml.chain.disk.cache import user_cache
from tdml.chain.reading.client_watch import ClientWatch
from tdml.chain.sender import Sender
from tdml.chain.watch import Watch
from tdml.core import TdmlError
from tdml.core.units import parse_max_fee
from tdml.crypto.keys import Identity, load_keystore
from tdml.protocol.state import JobState
from tdml.rpc.bucket_http import BucketPolicy
from tdml.scheduling.timing import RECALLED_JOBS
from tdml.services.directory import Directory
from tdml.wallet import Wallet

if TYPE_CHECKING:
    from tdml_client.following.trained_model import TrainedModel

Account = Any
"""A private key as hex or bytes, an `eth_account` account, or the path of a keystore."""


class Session:
    """With the one deployment at `contract`."""

    def __init__(
        self,
        rpc_url: str | Sequence[str],
        contract: str | None,
        account: Account,
        password: str | None,
        *,
        max_fee: int | str | None = None,
        confirmations: int | None = None,
    ) -> None:
        self._buckets, self._confirmations = BucketPolicy.from_environment(), confirmations
        max_fee_wei = None if max_fee is None else parse_max_fee(max_fee)
        self.connection = Connection(rpc_url, max_fee_wei=max_fee_wei)
        self.wallet = _wallet(account, password, self.connection)
        refuse_dev_key(self.wallet, self.connection)
        self.address, self.identity = self.wallet.address, Identity(self.wallet)
        contract = contract or default_contract(self.connection)
        self._open(Contracts(self.connection, contract, Sender(self.connection, self.wallet)))

    def on(self, contracts: Contracts) -> "Session":
        """The same account's session with another deployment on this chain."""
        other = copy.copy(self)
        other._open(contracts)
        return other

    def job(self, number: int) -> JobState | None:
        """From now on the ledger has it. None if there is none, or it is not confirmed yet."""
        if isinstance(self.watch, ClientWatch):
            self.watch.include(number)
        return self.watch.ledger.jobs.get(number)

    def recent_jobs(self) -> list[JobState]:
        """Those of the latest that show how fast trainers are, as far as their logs can be had."""
        if isinstance(self.watch, ClientWatch):
            self.watch.include_recent()
        ledger = self.watch.ledger
        jobs, latest = ledger.jobs, ledger.latest_numbers(RECALLED_JOBS)
        return [jobs[number] for number in latest if number in jobs]

    def _open(self, contracts: Contracts) -> None:
        self.contracts = contracts
        source = self.connection, contracts, self._confirmations
        # Version 1 keeps its nodes in its logs alone, so those are all read, and cached.
        old = contracts.version == 1
        self.watch = Watch(*source, user_cache(self.connection)) if old else ClientWatch(*source)
        try:
            self.watch.start()
        except BaseException:
            self.watch.stop()
            raise
        self.directory = Directory(
            self.wallet, lambda: self.watch.ledger.nodes, contracts.call_scope, self._buckets
        )
        self.deferred: weakref.WeakSet[TrainedModel] = weakref.WeakSet()
        """The models of results whose frozen weights may yet be wanted."""

    def close(self) -> None:
        try:
            while self.deferred:
                self.deferred.pop().complete_unless_saved()
        finally:
            self.watch.stop()
            self.directory.close()


def _wallet(account: Account, password: str | None, connection: Connection) -> Wallet:
    if account is None:
        if connection.is_dev_chain:
            return dev_wallet(1)
        raise TdmlError("Give an account. Only the dev chain has one by default.")
    key = getattr(account, "key", account)
    if isinstance(key, str) and re.fullmatch(r"(0x)?[0-9a-fA-F]{64}", key.strip()):
        key = bytes.fromhex(key.strip()[-64:])
    if isinstance(key, Wallet):
        return key
    if isinstance(key, bytes) and len(key) == 32:
        return Wallet(bytes(key))
    if isinstance(key, str | os.PathLike) and Path(key).is_file():
        return load_keystore(Path(key), password or "")
    # The value is not repeated: it may be a key with one digit missing.
    raise TdmlError(
        "The account is neither a private key of 32 bytes nor an existing keystore file."
    )
