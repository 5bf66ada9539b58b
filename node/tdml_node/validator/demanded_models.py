"""The models that this node has fetched as a panel member, and keeps for their clients."""

import re

from tdml.protocol.settlement import demand_of
from tdml.protocol.state import JobState
from tdml.services import messages
from tdml.services.job_vaults import JobVaults
from tdml.storage.records import read_record, write_record
from tdml.storage.store import Store
from tdml.storage.vault import Vault
from tdml.wallet import Address
from tdml_node.runtime.node import Node

_SCOPE = re.compile(r"([0-9]{1,10})/(spec|models|folds|reports|work/[0-9]{1,10}-[0-9]{1,3})")


class DemandedModels:
    """`keys` and `readable` give None for a call that is not about one of them."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def store(self, job: int) -> Store:
        return self._node.store.under(f"demands/{job}")

    def keep(self, job: JobState, vaults: JobVaults) -> None:
        """`vaults` must lie in `store`."""
        sealed = vaults.encrypt(self._node.identity.sealing_key, job.terms.spec)
        write_record(self.store(job.id), "keys", messages.EncryptedKeys(sealed))

    def keys(self, caller: Address, request: messages.KeyRequest) -> messages.EncryptedKeys | None:
        if (vaults := self._vaults(caller, request.job)) is None:
            return None
        spec = self._node.job(request.job).terms.spec
        return messages.EncryptedKeys(vaults.encrypt(request.recipient, spec))

    def readable(self, caller: Address, scope: str) -> Vault | None:
        parsed = _SCOPE.fullmatch(scope)
        vaults = self._vaults(caller, int(parsed[1])) if parsed else None
        return vaults[parsed[2]] if parsed and vaults else None

    def _vaults(self, caller: Address, number: int) -> JobVaults | None:
        node = self._node
        job = node.watch.ledger.jobs.get(number)
        if job is None or caller != job.client or not heard_demand(job, node.address):
            return None
        if (kept := read_record(self.store(number), "keys", messages.EncryptedKeys)) is None:
            return None
        store = self.store(number)
        return JobVaults.decrypt(store, kept.encrypted_keys, job.terms.spec, node.identity)


def heard_demand(job: JobState, member: Address) -> bool:
    return (demand := demand_of(job)) is not None and member in demand.panel
