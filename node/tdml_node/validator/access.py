"""Who may have which of a job's keys, and read which of its blobs."""

import re
from collections.abc import Sequence
from contextlib import suppress

from tdml.chain.watch import Watch
from tdml.core import Digest, MissingBlobError
from tdml.protocol.metadata import computes, cuts_of
from tdml.protocol.state import JobState, Seat
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import FOLDS, MODELS, SPEC, WORK, shard_name, state_name
from tdml.services.remote_job import holders_of
from tdml.storage.vault import Vault
from tdml.training.parts import Snapshot
from tdml.training.updates import carried_by
from tdml.wallet import Address
from tdml_node.runtime.access import by_latest_block
from tdml_node.validator.increments import ModelIncrements
from tdml_node.validator.job_store import JobStore
from tdml_node.validator.panel_access import check_panel_read, panel_keys, sits_on_panel

_NUMBER = "0|[1-9][0-9]{0,9}"
"""With no leading zeros, since an upload is staged apart for each spelling of its scope."""
_SCOPE = re.compile(
    rf"(?:(?P<spec>[0-9a-f]{{64}})|(?P<job>{_NUMBER}))/"
    rf"(?P<vault>spec|models|folds|reports|shard-[0-9]{{1,2}}|work/state-(?P<state>{_NUMBER})"
    rf"|work/(?P<round>{_NUMBER})-(?P<attempt>{_NUMBER}))"
)


class AccessPolicy:
    """Each method raises `RefusedError` for a caller that has no right."""

    def __init__(
        self, validator: Address, watch: Watch, job_store: JobStore, increments: ModelIncrements
    ) -> None:
        self._validator, self._watch, self._job_store = validator, watch, job_store
        self._increments = increments

    def readable(self, caller: Address, scope: str, digests: Sequence[Digest]) -> Vault:
        parsed = parse_scope(scope)

        def check() -> Vault:
            job, name = self.job(int(parsed["job"] or 0)), parsed["vault"]
            if name.partition("/")[0] not in self.keys_due(job, caller):
                raise RefusedError(f"{caller} may not read the {name} of job {job.id}.")
            held, seat = self._job_store.job(job), job.seat(caller)
            if name == FOLDS and sits_on_panel(job, caller):
                check_panel_read(held.spec, digests)
            if parsed["state"]:
                self._check_own_state(job, caller, int(parsed["state"]), digests)
            if seat and parsed["round"]:
                numbers = int(parsed["round"]), int(parsed["attempt"])
                if not self._increments.readable_updates(job, seat, *numbers).issuperset(digests):
                    raise RefusedError(
                        "Of what other seats handed in, a seat may read only the increments of its "
                        "own stage."
                    )
            if seat and name == MODELS:
                self._check_own_stage(job, seat, digests)
            return held.vaults[name]

        return by_latest_block(self._watch, check)

    def _check_own_stage(self, job: JobState, seat: Seat, digests: Sequence[Digest]) -> None:
        held, cuts = self._job_store.job(job), cuts_of(job.pipelines[seat.pipeline])
        for model in self._increments.readable_models(job, seat):
            snapshot = Snapshot.read(model, held.vaults[MODELS])
            allowed = held.mode.placement.readable_model(seat, cuts, snapshot)
            if held.mode.shares_updates:  # the outer step needs its velocities
                own = held.spec.held_parts(cuts, seat.stage)
                allowed += snapshot.digests_of(own, snapshot.optimizer_state)
            if {model, *allowed}.issuperset(digests):
                return
        raise RefusedError("A trainer may read only its own stage of the current model.")

    def _check_own_state(
        self, job: JobState, caller: Address, round: int, digests: Sequence[Digest]
    ) -> None:
        attempt = job.attempt_of(caller)
        update = attempt and attempt.round == round + 1 and attempt.previous_updates.get(caller)
        if not update:
            raise RefusedError(f"{caller} does not go on from a state of round {round}.")
        allowed = {update}
        with suppress(MissingBlobError):  # the caller asks for the update first
            allowed.add(carried_by(update, self._job_store.job(job).vaults[state_name(round)]))
        if not allowed.issuperset(digests):
            raise RefusedError("A trainer may read only the state that it starts from.")

    def keys_due(self, job: JobState, caller: Address) -> list[str]:
        if caller == job.client or caller in holders_of(job):
            return self._job_store.job(job).vaults.names
        if sits_on_panel(job, caller):
            return panel_keys(job, caller, self._job_store.job(job).spec)
        self.require_acting(job)
        if not job.running or (seat := job.seat(caller)) is None:
            raise RefusedError(f"{caller} is not hired for job {job.id}.")
        if not (held := self._job_store.job(job)).is_enrolled(job, seat):
            return [SPEC]
        cuts = cuts_of(job.pipelines[seat.pipeline])
        present = job.current.pipelines if job.current else ()
        shards = held.mode.placement.readable_shards(seat, cuts, present)
        return [SPEC, MODELS, WORK, *map(shard_name, shards)]

    def job(self, number: int) -> JobState:
        """One that this node holds, as its validator or as its standby."""
        job = self._watch.ledger.jobs.get(number)
        if job is None or self._validator not in holders_of(job):
            raise RefusedError(f"This node is not the validator of job {number}.")
        return job

    def require_acting(self, job: JobState) -> None:
        """Seats deal with the node that runs the job now, and with no other."""
        if job.validator != self._validator:
            raise RefusedError(f"The validator of job {job.id} is {job.validator}.")

    def computing_seat(self, number: int, caller: Address) -> tuple[JobState, Seat]:
        self.require_acting(job := self.job(number))
        if not job.running or not (seat := job.seat(caller)) or not computes(job, seat):
            raise RefusedError(f"{caller} is not hired to compute for job {job.id}.")
        return job, seat


def parse_scope(scope: str) -> re.Match[str]:
    if (parsed := _SCOPE.fullmatch(scope)) is None:
        raise RefusedError("That scope names no vault.")
    return parsed
