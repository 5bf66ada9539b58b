"""The TDML SDK: describe a `Job`, and have a `Client` submit it to a network."""

import importlib
from typing import TYPE_CHECKING

from tdml.core import JobError, JobWarning, TdmlError

if TYPE_CHECKING:
    from tdml_client.client import Client
    from tdml_client.job import Job
    from tdml_client.local import LocalNetwork
    from tdml_client.quotes import Quote
    from tdml_client.results import Evaluation, Result, Round, SeatResult
    from tdml_client.run import Run
    from tdml_client.serving.service import Service
    from tdml_client.verification import verify

__all__ = [
    "Client",
    "Evaluation",
    "Job",
    "JobError",
    "JobWarning",
    "LocalNetwork",
    "Quote",
    "Result",
    "Round",
    "Run",
    "SeatResult",
    "Service",
    "TdmlError",
    "verify",
]

# Imported on first use, so that `tdml --help` does not wait for PyTorch.
_MODULES = {
    "Client": "client",
    "Evaluation": "results",
    "Job": "job",
    "LocalNetwork": "local",
    "Quote": "quotes",
    "Result": "results",
    "Round": "results",
    "Run": "run",
    "SeatResult": "results",
    "Service": "serving.service",
    "verify": "verification",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
