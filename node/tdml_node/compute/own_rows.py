"""A member's own rows in one job. Work gets them only from here, so its limits are held here."""

import contextlib
import threading
from dataclasses import replace
from pathlib import Path

from tdml.core import AbandonedError, StorageError, TdmlError
from tdml.core.streams import PIECE_BYTES
from tdml.privacy.accounting import ROW_COUNT
from tdml.protocol.metadata import notice_of
from tdml.protocol.state import AttemptState, JobState
from tdml.storage.vault import Vault
from tdml.training.data import Shard
from tdml.training.spec import JobSpec, Task
from tdml_node.compute.datasets import count_rows, load_dataset
from tdml_node.privacy.accounts import PrivacyLimitError
from tdml_node.privacy.budget import PrivateSeat
from tdml_node.runtime.node import Node

_RUNS_PER_ATTEMPT = 2
"""Each is charged, so a fault that comes back at once must not spend the whole job."""
_PADDING_ROWS = int(6 * ROW_COUNT.noise_multiplier)


class OwnRows:
    """In a job that names no dataset, all of this does nothing."""

    def __init__(self, node: Node, job: int) -> None:
        self._node, self._job, self._budget = node, job, node.host.privacy
        # The key is this node's own, apart from all that it can upload.
        self._vault = Vault(node.store.under(f"jobs/{job}/own"), node.identity.storage_key("rows"))
        self._shard: Shard | None = None
        self._seat: PrivateSeat | None = None
        self._runs: list[object] = []
        self._loading = threading.Lock()

    def load(self, spec: JobSpec) -> None:
        """Copy the rows from their file, unless the copy is whole. `spec` must be valid."""
        job = self._node.job(self._job)
        if not ((notice := notice_of(job)) and notice.dataset):
            return
        if self._node.settings.max_epsilon is not None and spec.recipe.privacy is None:
            raise PrivacyLimitError("The job has no epsilon, and this node has --max-epsilon.")
        with self._loading:
            if not (self._shard and all(each in self._vault for each in self._shard.digests)):
                path, self._shard = self._node.settings.datasets[notice.dataset], None
                if spec.recipe.privacy:
                    self._shard = self._load_privately(job, spec, path)
                else:
                    self._shard = load_dataset(path, spec.program.columns, self._vault)

    def for_run(self, task: Task, attempt: AttemptState) -> Task:
        """The task with the rows. In a job with privacy, this pays for one run of it."""
        with self._loading:
            if self._shard:
                task = replace(task, own_rows=self._shard, data=self._vault)
            if self._seat is None:
                return task
            if self._runs.count(attempt.opened) >= _RUNS_PER_ATTEMPT:
                raise AbandonedError(f"It has paid for {_RUNS_PER_ATTEMPT} runs of this attempt.")
            plan = self._budget.charge(self._seat, attempt.round, attempt.attempt)
            self._runs = [*self._runs[-_RUNS_PER_ATTEMPT:], attempt.opened]
            return replace(task, privacy=plan)

    def check_next(self, attempt: AttemptState) -> None:
        """Raise `PrivacyLimitError` if the round after this one is beyond a limit."""
        if self._seat and attempt.round < self._seat.recipe.rounds:
            self._budget.check(self._seat, attempt.round + 1)

    def note_signing(self, attempt: AttemptState) -> None:
        if self._seat:
            self._budget.note_signing(self._seat, attempt.round, attempt.attempt)

    def close(self) -> None:
        if self._seat:
            with contextlib.suppress(PrivacyLimitError, StorageError):  # it then runs out
                self._budget.release(self._seat)

    def _load_privately(self, job: JobState, spec: JobSpec, path: Path) -> Shard:
        node, budget, terms = self._node, self._budget, job.terms
        file, rows = budget.files.identify(path), count_rows(path)
        if budget.files.identify(path) != file:
            raise TdmlError(f"The dataset {path} changed as it was read.")
        name = f"{node.deployment}/{job.id}/{terms.spec}/{node.address}"
        patience = terms.hire_timeout + terms.round_timeout + terms.judge_timeout
        self._seat = seat = budget.seat(name, file, rows, spec.recipe, patience)
        budget.reserve(seat, job.rounds_done + 1)
        with node.host.disk_lock:
            self._vault.store.delete_prefix()
            shard = load_dataset(path, spec.program.columns, self._vault)
            self._pad(spec, seat.plan.rows)
        if budget.files.identify(path) != file:
            raise TdmlError(f"The dataset {path} changed as it was read.")
        return shard

    def _pad(self, spec: JobSpec, noised_rows: int) -> None:
        """Which other jobs the node has room for would otherwise give the row count away."""
        row_bytes = sum(column.spec.size_bytes for column in spec.program.columns)
        due_bytes = (noised_rows + _PADDING_ROWS) * row_bytes * 101 // 100 + 2**16
        lacking = due_bytes - self._vault.store.used_bytes()
        sizes = (min(PIECE_BYTES, lacking - done) for done in range(0, lacking, PIECE_BYTES))
        self._vault.store.unsynced().write("padding", map(bytes, sizes))
