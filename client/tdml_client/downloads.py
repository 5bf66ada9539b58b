"""What a client fetches from its job's validator."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from tdml.digests import Digest
from tdml.errors import AbandonedError, TdmlError
from tdml.files import write_atomically
from tdml.protocol.report import Report
from tdml.protocol.state import JobState
from tdml.tensors import pack
from tdml.training.parts import read_parts
from tdml.wire.job_vaults import MODELS
from tdml.wire.patience import persist_for
from tdml.wire.remote_job import RemoteJob
from tdml.wire.stores import FolderStore
from tdml_client.session import Session

T = TypeVar("T")

_PATIENCE_SECONDS = 60


class Downloads:
    def __init__(self, session: Session, job: JobState) -> None:
        folder = Path(tempfile.mkdtemp(prefix="tdml-download-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        store = FolderStore(folder, synced=False)
        self._remote = RemoteJob(
            job, session.contracts.domain, session.identity, session.directory, store
        )
        self._job = job.id

    def report_if_at_hand(self, digest: Digest) -> Report | None:
        """Progress does not wait for a validator that is down: the chain has the verdicts."""
        try:
            return self._remote.report(digest)
        except TdmlError:
            return None

    def state_dict(self, model: Digest) -> dict[str, Tensor]:
        remote = self._remote
        snapshot = self._patiently(lambda: remote.fetch_model(model))
        tensors = read_parts(remote.spec.parts, snapshot, remote.vaults[MODELS])
        return {
            key: tensors[each.name] for each in remote.spec.program.tensors for key in each.keys
        }

    def write(self, job: JobState, folder: Path, *, evidence: bool) -> None:
        write_atomically(folder / "model.safetensors", pack(self.state_dict(job.model)), mode=0o644)

    def _patiently(self, fetch: Callable[[], T]) -> T:
        try:
            return persist_for(fetch, _PATIENCE_SECONDS)
        except AbandonedError as error:
            raise TdmlError(
                f"The validator that holds job {self._job} cannot be reached. "
                f"Run `tdml fetch {self._job}` when it is back. {error}"
            ) from None
