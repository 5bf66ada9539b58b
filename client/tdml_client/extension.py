"""A job that goes on from where another ended: its model, its optimizer state and its batches.

With `epochs`, one pipeline, a constant rate, no sparse updates and the same batches in each epoch,
the model equals that of one unbroken job, to the bit.
"""

import contextlib
import secrets
from collections.abc import Mapping
from numbers import Integral

import msgspec
from msgspec import structs
from torch import Tensor

from tdml.core import Digest, FormatError, JobError, MissingBlobError, decode, warn
from tdml.core.tensors import unpack
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.proof.trace import Delivery
from tdml.protocol.continuity import USABLE
from tdml.protocol.metadata import Notice, notice_of, versions_of
from tdml.protocol.settlement import good_attempts
from tdml.protocol.state import AttemptState, JobState, NodeState
from tdml.protocol.terms import MAX_ROUNDS
from tdml.rpc.errors import RefusedError
from tdml.scheduling.pricing import default_bond
from tdml.services.job_vaults import MODELS, work_name
from tdml.services.remote_job import RemoteJob
from tdml.training.parts import write_optimizer_state
from tdml.training.recipe import Recipe
from tdml.training.spec import MAX_SPEC_BYTES
from tdml.training.state_codec import StateCodec
from tdml.wallet import Address
from tdml_client.judges import Named
from tdml_client.posting_records import Request
from tdml_client.preparation import Prepared, Vaults, write_spec
from tdml_client.settings import check_number

_SPENT_RATE = 0.02
"""A rate below this share of a schedule's highest has as good as run out."""


def check_extension(old: JobState, caller: Address, rounds: int) -> None:
    """All that the chain alone can tell."""
    check_number("rounds", rounds, Integral, 1, MAX_ROUNDS)
    if old.client != caller:
        raise JobError(f"Job {old.id} belongs to {old.client}, and this account is {caller}.")
    if old.running:
        raise JobError(f"Job {old.id} is still running. Wait for it or cancel it, then extend it.")


def check_holder(old: JobState, node: NodeState | None, holder: Address) -> None:
    if node is None or not node.admitted or EXECUTION_VERSIONS[-1] not in versions_of(node):
        raise JobError(
            f"The validator {holder} holds job {old.id}, and has left or needs a newer "
            "TDML. Load the job's result into your model, and submit a new job."
        )


def prepare_extension(old: JobState, remote: RemoteJob, rounds: int, vault: Vaults) -> Prepared:
    """Only the spec and the optimizer states are written. The validator has the other blobs."""
    done = [each for each in good_attempts(old) if each.outcome and each.outcome.advanced]
    if not done or not (outcome := done[-1].outcome) or not (notice := notice_of(old)):
        raise JobError(
            f"Job {old.id} completed no round, so it cannot be extended. Submit it again."
        )
    if remote.spec.program.train is None:
        raise JobError(f"Job {old.id} is a map job, and only training can be extended.")
    version = EXECUTION_VERSIONS[-1]
    config, recipe = remote.mode.extended(_continued(remote.spec.recipe, done[-1].round, rounds))
    listed = next((shard.batches for shard in remote.spec.shards), None)
    if listed and listed.cut_short and recipe.first_step + recipe.total_steps > len(listed.steps):
        warn(
            f"Job {old.id} stored only the {len(listed.steps):,} steps that it was to take, which "
            "end within an epoch. The extension will take those again, and not the rest of that "
            "epoch. To train on the rest, submit a new job."
        )
    if recipe.privacy:
        warn(
            f"The extension spends epsilon {recipe.privacy.epsilon:g} of each member's rows, on "
            f"top of job {old.id}'s. Its result and its receipt count only its own."
        )
    spec = structs.replace(
        remote.spec,
        recipe=recipe,
        salt=secrets.token_hex(16),
        execution_version=version,
        config=msgspec.to_builtins(config),
    )
    states = {}
    for pipeline in range(old.terms.pipelines) if spec.recipe.carry_state else ():
        if (state := _ending_state(remote, done[-1], pipeline)) is not None:
            states[pipeline] = write_optimizer_state(spec.parts, state, vault(MODELS))
    if spec.recipe.carry_state and (fresh := sorted(set(range(old.terms.pipelines)) - set(states))):
        warn(
            f"Job {old.id} ended without the optimizer state of pipeline(s) "
            f"{', '.join(map(str, fresh))}, as a job does that is cancelled, is federated or loses "
            "a trainer. They will start with a fresh optimizer."
        )
    snapshot = structs.replace(
        remote.fetch_model(outcome.model, lambda _: []), pipeline_states=states
    )
    notice = structs.replace(
        notice, execution_version=version, work=None, gas_price=None, extends=old.id
    )
    return write_spec(spec, notice, snapshot, old.terms.pipelines, vault)


def budget_for(old: JobState, rounds: int, retries: int) -> int:
    """The old one, in proportion to the rounds."""
    return old.budget * (rounds + retries) // (old.terms.rounds + retries)


def request_for(old: JobState, prepared: Prepared, budget: int) -> Request:
    """The old job's deadlines, and its bond if that was chosen."""
    terms, audit_rate = old.terms, prepared.notice.audit_rate
    return Request(
        budget=budget,
        bond=None if _has_default_bond(old, prepared.notice) else terms.bond,
        audit_rate=audit_rate,
        allow=terms.allow,
        quorum=terms.quorum,
        round_timeout=terms.round_timeout,
        hire_timeout=terms.hire_timeout,
        appeal_window=terms.appeal_window,
    )


def named_for(old: JobState, holder: Address, *, same_deployment: bool) -> list[Named]:
    """The old job's panel and, should the nodes no longer take that, the default one."""
    terms = old.terms
    standby = (old.standby if holder == terms.validator else None) or False
    panels = [terms.panel] if same_deployment and terms.panel_pool is None else []
    return [Named(holder, standby, panel) for panel in (*panels, None)]


def _has_default_bond(old: JobState, notice: Notice) -> bool:
    due = default_bond(old.terms, notice.audit, notice.audit_rate, old.contracts_version)
    return old.terms.bond == due


def _continued(recipe: Recipe, last_round: int, rounds: int) -> Recipe:
    """Rounds of the same length, at the rate of the last step taken."""
    steps = recipe.steps_in(last_round).stop
    groups = [
        structs.replace(g, lr=recipe.learning_rate(g, steps - 1), rates=()) for g in recipe.groups
    ]
    highest = max(max(group.rates or [group.lr]) for group in recipe.groups)
    if (held := max(group.lr for group in groups)) < _SPENT_RATE * highest:
        warn(
            f"The job's schedule ended at a learning rate of {held:.3g}, from {highest:.3g} at its "
            "highest, and the extension holds that rate, so it will change little. For a new "
            "schedule, load the result into the model and submit a new job."
        )
    return structs.replace(
        recipe,
        groups=tuple(groups),
        rounds=rounds,
        steps=None,
        first_step=recipe.first_step + steps,
        lr_schedule="constant",
        warmup_steps=0,
    )


def _ending_state(
    remote: RemoteJob, attempt: AttemptState, pipeline: int
) -> Mapping[str, Tensor] | None:
    """That of all its stages as stored, or None if any is lacking: they go on together or not."""

    def read(digest: Digest, limit_bytes: int = 0) -> bytearray:
        remote.fetch(name := work_name(attempt), [digest], limit_bytes)
        return remote.vaults[name].get(digest)

    spec, context = remote.spec, remote.context(attempt)
    if attempt.outcome is None or not (seats := context.group(pipeline)):
        return None
    report, state = remote.report(attempt.outcome.report), dict[str, Tensor]()
    states = StateCodec(spec)
    with contextlib.suppress(FormatError, MissingBlobError, RefusedError):
        for seat in seats:
            finding = report.finding(seat.address)
            if not finding or finding.reason not in USABLE or not finding.delivery:
                return None
            update = decode(read(finding.delivery, MAX_SPEC_BYTES), Delivery).update
            if update.carried is None:
                return None
            own, parts = (
                unpack(read(update.carried)),
                spec.held_parts(context.cuts(pipeline), seat.stage),
            )
            held = {each.name: each.spec.shape for n in parts for each in spec.parts[n].tensors}
            if not all(_fits(v, held.get(key.partition("/")[2])) for key, v in states.decode(own)):
                return None
            state |= own
        return state
    return None


def _fits(state: Tensor, parameter: tuple[int, ...] | None) -> bool:
    """No later round has vouched for this state. Adafactor's has ones for some of the sizes."""
    if parameter is None or state.ndim not in (0, len(parameter)):
        return False
    sizes = zip(state.shape, parameter, strict=False)
    return all(size in (1, due) for size, due in sizes) and bool(state.isfinite().all())
