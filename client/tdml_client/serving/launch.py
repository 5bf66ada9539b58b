"""Starting a service: check the model, take a port, upload, pay, and wait for replicas."""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from tdml.core import JobError
from tdml.protocol.metadata import notice_of
from tdml.receipts.receipt import good_rounds, model_of
from tdml.serving.signature import Signature
from tdml_client.data.rows import Data
from tdml_client.job import Job
from tdml_client.preparation import Prepared, Target, Vaults
from tdml_client.run import Run
from tdml_client.serving.gateway import Gateway
from tdml_client.serving.preparation import MODE, PreparedService, prepare_service
from tdml_client.serving.served_model import ServedModel
from tdml_client.serving.service import Service
from tdml_client.serving.settings import ServiceSettings
from tdml_client.session import Session
from tdml_client.submission import checked_posting, choose_target, submit
from tdml_client.terms import request_of
from tdml_client.torch_lock import TORCH_LOCK


def launch(
    session: Session, source: nn.Module | Run, example: Data, replicas: int, given: dict[str, Any]
) -> Service:
    """The caller starts it."""
    if given.get("name") is None:
        given = given | {"name": _default_name(source)}
    module = nn.Module() if isinstance(source, Run) else source
    settings = ServiceSettings.of(module, replicas, given)
    if isinstance(source, Run):
        model = _trained_by(source, example)
    else:
        with TORCH_LOCK:
            model = ServedModel.of_module(source, example)
    made: list[tuple[PreparedService, Gateway]] = []

    def prepare(job: Job, _: Target, vault: Vaults) -> Prepared:
        staff, _ = choose_target(session, job, MODE)
        request = request_of(job, session.contracts.currency)
        posting_of = partial(checked_posting, session, job, request, staff)
        service = prepare_service(model, settings, staff, vault, posting_of)
        gateway = _gateway(settings, Signature.of(service.prepared.spec))
        on_failure.callback(gateway.close)
        made.append((service, gateway))
        return service.prepared

    with ExitStack() as on_failure:
        posted = submit(session, settings.job, MODE, prepare)
        posted.vaults.store.delete_prefix("")  # only the keys are needed from here on
        service = Service(session, posted, *made[0], settings.timeout)
        on_failure.pop_all()
    return service


def _default_name(source: nn.Module | Run) -> str:
    name = type(source).__name__
    if isinstance(source, Run):
        name = notice.name if (notice := notice_of(source._job)) else ""
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:100] or "model"


def _trained_by(run: Run, example: Data) -> ServedModel:
    """The model that `fetch` would write."""
    job = run._job
    if example is not None:
        raise JobError(f"Job {job.id} knows the shape of its rows. Leave example out.")
    if run._is_service:
        raise JobError(f"Job {job.id} is a service. Name a job that trained a model.")
    if not run._is_own:
        raise JobError(f"Job {job.id} belongs to {job.client}, who alone can read its model.")
    if not good_rounds(job):
        raise JobError(f"Job {job.id} has completed no round, so it has no model to serve.")
    return ServedModel.of_job(run._downloads, model_of(job, run._choose(job, None)))


def _gateway(settings: ServiceSettings, signature: Signature) -> Gateway:
    return Gateway(
        settings.job.name or "",
        signature,
        host=settings.host,
        port=settings.port,
        token=settings.token,
        timeout_seconds=settings.timeout,
        max_request_bytes=settings.max_request_bytes,
    )
