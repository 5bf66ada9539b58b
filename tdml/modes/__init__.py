"""The kinds of job. Each is a package with a `Mode`, and no code outside it asks which it is."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from tdml.core import FormatError
from tdml.core.versions import EXECUTION_VERSIONS

if TYPE_CHECKING:
    from tdml.modes.base import Mode
    from tdml.training.spec import JobSpec, Task
    from tdml.training.work import Work

# Named as text, because a mode builds on the layers that look it up.
MODES = {
    "local-steps": "tdml.modes.local_sgd.mode:LocalSgd",
    "gradient": "tdml.modes.parameter_server.mode:ParameterServer",
    "federated": "tdml.modes.federated.mode:Federated",
    "predict": "tdml.modes.batch_inference.mode:Predict",
    "evaluate": "tdml.modes.batch_inference.mode:Evaluate",
    "serve": "tdml.modes.serving.mode:Serve",
}


def mode_named(name: str) -> "type[Mode]":
    if name not in MODES:
        raise FormatError(f"The job's mode, {name[:40]!r}, is unknown here. Upgrade TDML.")
    return cast("type[Mode]", resolve_name(MODES[name]))


def mode_of(spec: "JobSpec") -> "Mode":
    """Raises `FormatError` for a job that this release cannot run, and so cannot judge."""
    if (version := spec.execution_version) not in EXECUTION_VERSIONS:
        raise FormatError(f"The job has execution version {version}. Upgrade TDML to run it.")
    return mode_named(spec.mode)(spec)


def work_for(task: "Task", device: str) -> "Work":
    return mode_of(task.spec).work(task, device)
