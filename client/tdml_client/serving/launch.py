"""Starting a service: check the model, take a port, upload, pay, and wait for replicas."""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from tdml.core import JobError
from tdml.serving.signature import Signature
from tdml_client.data.rows import Data
from tdml_client.job import Job
from tdml_client.preparation import Prepared, Target, Vaults
from tdml_client.run import Run, model_to_serve, name_of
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
        if example is not None:
            raise JobError(f"Job {source.id} knows the shape of its rows. Leave example out.")
        model = ServedModel.of_job(*model_to_serve(source))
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
    name = name_of(source) if isinstance(source, Run) else type(source).__name__
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:100] or "model"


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
