"""Reading a job file: the user's own Python, which sets `job`."""

import contextlib
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import click

from tdml.core import JobError

if TYPE_CHECKING:
    from tdml_client.job import Job

argument = click.argument("job_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))


def run(path: Path) -> ModuleType:
    """Run the file as `python` would, but not as `__main__`. Its errors keep their tracebacks."""
    module = sys.modules["tdml_job"] = ModuleType("tdml_job")
    module.__file__ = str(path.resolve())
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]  # a file that parses arguments must not be handed this command's
    with contextlib.redirect_stdout(sys.stderr):  # what it prints would spoil --json
        SourceFileLoader(module.__name__, module.__file__).exec_module(module)
    return module


def load(path: Path) -> "Job":
    from tdml_client.job import Job

    if not isinstance(job := getattr(run(path), "job", None), Job):
        found = "no `job`" if job is None else f"`job` to a {type(job).__name__}"
        raise JobError(f"{path} sets {found}. Write `job = Job(model, ...)` at its top level.")
    return job
