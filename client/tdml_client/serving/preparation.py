"""Turning a model into a service's spec and notice, for as long as its budget lasts."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from statistics import median_high

from msgspec.structs import replace

from tdml.core import JobError, JobWarning, warn
from tdml.core.units import format_bytes
from tdml.graph.export.sample import Sample
from tdml.modes.base import Layout
from tdml.protocol.metadata import ServiceNotice, listing_of
from tdml.protocol.terms import MAX_ROUNDS, MAX_TRAINERS, Role
from tdml.scheduling.timing import CORE_GFLOPS, credible_gflops
from tdml.scheduling.workload import rows_per_second
from tdml.services.job_vaults import MODELS
from tdml.serving.limits import MAX_BATCH_BYTES, batch_bytes
from tdml.serving.signature import ServiceConfig
from tdml.serving.windows import windows_for
from tdml.training.parts import Snapshot
from tdml.training.recipe import Recipe
from tdml_client.job import portable_name
from tdml_client.portability import check_portability
from tdml_client.posting_records import Posting
from tdml_client.preflight import runner_of
from tdml_client.preparation import Prepared, Target, Vaults, write_job, write_spec
from tdml_client.probe_rows import with_fillers
from tdml_client.serving.served_model import ServedModel
from tdml_client.serving.settings import ServiceSettings
from tdml_client.staffing import Staff
from tdml_client.wages import BudgetError

MODE = "serve"
_DURATIONS = tuple(60 * minutes for minutes in (1440, 720, 360, 180, 60, 30, 10))
"""A service that names none gets the first that it can afford."""


@dataclasses.dataclass(frozen=True)
class PreparedService:
    prepared: Prepared
    service: ServiceNotice
    seconds: float
    staffable: int
    """Of the replicas wanted, how many the registered nodes can staff."""


def prepare_service(
    model: ServedModel,
    settings: ServiceSettings,
    staff: Staff,
    vault: Vaults,
    posting_of: Callable[[Prepared], Posting],
) -> PreparedService:
    """`posting_of` gives the terms that the network would take, or raises why it would not."""
    written = _write(model, settings, vault)
    service = _service_notice(written, settings, _usual_gflops(staff))
    written = dataclasses.replace(written, notice=replace(written.notice, service=service))
    with warnings.catch_warnings(action="ignore", category=JobWarning):  # submit gives them
        seconds, posting = _affordable(written, settings, posting_of)
    spec = _lasting(written, settings, seconds).spec
    snapshot = Snapshot.read(written.model_digest, vault(MODELS))
    prepared = write_spec(spec, written.notice, snapshot, written.pipelines, vault)
    return PreparedService(prepared, service, seconds, _staffed_replicas(posting, settings))


def _write(model: ServedModel, settings: ServiceSettings, vault: Vaults) -> Prepared:
    """Find any reason why the model cannot be served, or else write its blobs."""
    job, model = settings.job, model.giving(settings.outputs)
    program, tensors = model.program, model.tensors
    config = ServiceConfig(model.checked_outputs())
    check_portability(job.arithmetic, program, tensors, model.rows)
    sample = Sample.flat(model.rows, keywords=True)
    program = with_fillers(program, runner_of(program, tensors), sample)
    recipe = Recipe(
        optimizer="SGD",
        groups=(),
        batch_size=int(job.batch_size),
        rounds=_windows(settings, settings.duration or _DURATIONS[0]),
        steps_per_round=1,
        segments=1,
        seed=job.seed,
        arithmetic=portable_name(job),
    )
    layout, target = Layout(0, settings.max_replicas, config), Target(settings.replicas)
    prepared = write_job(job, target, vault, MODE, layout, program, tensors, recipe, ())
    size_bytes = batch_bytes(prepared.spec, prepared.notice.stages or MAX_TRAINERS)
    if size_bytes > MAX_BATCH_BYTES:
        raise JobError(
            f"A batch of {recipe.batch_size} rows takes {format_bytes(size_bytes)} on its way, "
            f"and the limit is {format_bytes(MAX_BATCH_BYTES)}. Lower batch_size, or name fewer "
            "outputs. Nothing was paid."
        )
    return prepared


def _service_notice(prepared: Prepared, settings: ServiceSettings, gflops: float) -> ServiceNotice:
    window, stages = math.ceil(settings.window), prepared.notice.stages or 1
    rate = settings.rows_per_second or rows_per_second(prepared.spec, stages, gflops)
    return ServiceNotice(
        window_seconds=window,
        rows_per_window=max(prepared.spec.recipe.batch_size, math.ceil(rate * window)),
        replicas=settings.replicas,
    )


def _usual_gflops(staff: Staff) -> float:
    listings = filter(None, map(listing_of, staff.trainers))
    return median_high([credible_gflops(each.hardware) for each in listings] or [CORE_GFLOPS])


def _windows(settings: ServiceSettings, seconds: float) -> int:
    if (windows := windows_for(seconds, math.ceil(settings.window))) > MAX_ROUNDS:
        raise JobError(
            f"The service needs {windows:,} windows, and can have {MAX_ROUNDS:,}. Lower duration, "
            "or raise window."
        )
    return windows


def _lasting(prepared: Prepared, settings: ServiceSettings, seconds: float) -> Prepared:
    """Only for pricing: its spec is not the one that was written."""
    recipe = replace(prepared.spec.recipe, rounds=_windows(settings, seconds))
    return dataclasses.replace(prepared, spec=replace(prepared.spec, recipe=recipe))


def _affordable(
    prepared: Prepared, settings: ServiceSettings, posting_of: Callable[[Prepared], Posting]
) -> tuple[float, Posting]:
    *longer, shortest = (settings.duration,) if settings.duration else _DURATIONS
    for seconds in longer:
        try:
            posting = posting_of(_lasting(prepared, settings, seconds))
        except JobError:  # whatever is not a matter of time is raised for the shortest too
            continue
        if posting.backed:
            return seconds, posting
    try:
        return shortest, posting_of(_lasting(prepared, settings, shortest))
    except BudgetError as error:
        raise BudgetError(
            f"{error} That is for {settings.max_replicas} replicas at full load for "
            f"{shortest:,.0f} s: a lower duration, max_replicas or rows_per_second needs less."
        ) from None


def _staffed_replicas(posting: Posting, settings: ServiceSettings) -> int:
    servers, trainers = posting.takers[Role.SERVER], posting.takers[Role.TRAINER]
    stages = posting.notice.stages or 1
    able = min(servers, trainers // stages, settings.replicas)
    shortage = (
        f"A replica needs a server and {stages} trainer(s), and this network has {servers} "
        f"server(s) and {trainers} trainer(s) that would take the service."
    )
    if not able:
        raise JobError(" ".join(filter(None, [shortage, posting.shut_out, "Nothing was paid."])))
    if able < settings.replicas:
        warn(f"{shortage} It starts with {able} of its {settings.replicas} replicas.")
    return able
